"""Camera tasks: their speed, the experts' success, and whether images and rows depend on the env count."""

import argparse
import hashlib
import time
from typing import Any

import numpy as np
import torch

from protomotions_eval.evaluator.scheduler import Progress
from protomotions_eval.tasks.camera import brightness
from protomotions_eval.tasks.config import TaskConfig, TaskMode, TaskTrial
from protomotions_eval.tasks.policy import ChunkPolicy, Sight
from protomotions_eval.tasks.runner import Episode
from protomotions_eval.workflows.task import TaskScorer

TASKS = ("touch", "navigate")


class Watching(ChunkPolicy):
    """An expert for which the camera draws. Every pixel moves its wrist a little, so any change shows in the rows."""

    privileged = repeatable = True

    def __init__(self, expert: ChunkPolicy) -> None:
        self._expert, self.seconds = expert, 0.0

    def predict(self, sight: Sight) -> torch.Tensor:
        started = time.perf_counter()
        chunk = self._expert.predict(sight)
        chunk[..., 37] += (sight.images.sum(dim=(1, 2, 3)).cpu()[:, None] % 1000) * 1e-5
        self.seconds += time.perf_counter() - started
        return chunk


def speed(task: str, num_envs: int, image_size: int) -> str:
    """The second of two runs. The first compiles kernels and records graphs."""
    marks: list[tuple[float, int]] = []  # Our seconds and the scored steps, while episodes still wait for an env.

    def mark(now: Progress) -> None:
        if now.episodes - now.episodes_ended >= num_envs:
            marks.append((time.perf_counter() - policy.seconds, now.scored_steps))

    config = TaskConfig(task=task, episodes=4 * num_envs, num_envs=num_envs, image_size=(image_size, image_size))
    scorer = TaskScorer(config, on_progress=mark)
    policy = Watching(scorer.load("expert"))
    for _ in range(2):
        marks.clear()
        effort = scorer.score(policy).effort
    seconds, steps = np.subtract(marks[-1], marks[0])
    rates = [steps / seconds, *(count / effort.seconds for count in (effort.scored_steps, effort.simulated_steps))]
    times = f"{effort.seconds:.2f} | {effort.policy_seconds:.2f}"
    return f"| {task} | {' | '.join(f'{rate:,.0f}' for rate in rates)} | {times} |"


def expert(task: str, episodes: int, tracker: dict[str, Any]) -> str:
    """The other two modes change only what the camera sees, and an expert does not look."""
    trials = [TaskTrial.model_validate({"mode": mode}) for mode in ("base_test", "execution")]
    scorer = TaskScorer(TaskConfig(task=task, episodes=episodes, image_size=(8, 8), shrink=False, **tracker), trials)
    rates = [f"{result.success_rate:.1%}" for result in scorer.score_trials(scorer.load("expert"), trials)]
    return f"| {task} | {tracker.get('tracker', 'shipped')} | {' | '.join(rates)} |"


def digest(task: str, episodes: int, num_envs: int) -> str:
    mode = TaskMode(name="all", spread=1.25, lighting=("dim", "tinted", "side"), restyle=True, distractors=True)
    config = TaskConfig(task=task, mode=mode, episodes=episodes, num_envs=num_envs, image_size=(96, 96), max_steps=200)
    scorer = TaskScorer(config)
    columns = scorer.score(Watching(scorer.load("expert"))).episodes.columns()
    return hashlib.sha256(b"".join(column.tobytes() for column in columns.values())).hexdigest()[:16]


def side_light(task: str, episodes: int) -> str:
    """Each episode under both lights, on the pictures that a policy with chunks of 20 steps is given."""
    trials = [TaskTrial(), TaskTrial(mode=TaskMode(name="side", lighting=("side",)))]
    scorer, played = TaskScorer(TaskConfig(task=task, episodes=episodes, shrink=False), trials), list[Episode]()
    scorer.score_trials(scorer.load("expert"), trials, played.append)
    played.sort(key=lambda episode: episode.job)
    levels = [brightness(torch.from_numpy(np.stack([*episode.images(every=20)]))) for episode in played]
    pairs = list(zip(levels[:episodes], levels[episodes:], strict=True))
    of_episodes = max(abs(side.mean() / usual.mean() - 1) for usual, side in pairs)
    of_pictures = max(np.abs(side / usual - 1).max() for usual, side in pairs)
    return f"| {task} | {of_episodes:.1%} | {of_pictures:.1%} |"


def heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def main() -> None:
    parts = ["speed", "env-count", "experts", "side-light"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--num-envs", type=int, default=1024)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--tracker", nargs="+", action="append", default=[], metavar="FILE [CONTRACT]")
    arguments = parser.parse_args()
    many = arguments.num_envs

    if "speed" in arguments.only:
        heading("Task", "Scored env-steps/s, full batch", "Whole run", "With waiting envs", "Our s", "Policy's s")
        for task in TASKS:
            print(speed(task, many, arguments.image_size))
    if "experts" in arguments.only:
        heading("Task", "Tracker", "base_test", "execution")
        for given in [[], *arguments.tracker]:
            for task in TASKS:
                print(expert(task, many // 2, dict(zip(("tracker", "contract"), given, strict=False))))
    if "side-light" in arguments.only:
        heading("Task", "Largest change of an episode's mean brightness", "Of one picture's")
        for task in TASKS:
            print(side_light(task, max(many // 16, 1)))
    if "env-count" in arguments.only:
        counts = many // 2, many // 5
        heading("Task", *(f"SHA-256 of the rows, {count} envs" for count in counts))
        for task in TASKS:
            digests = [digest(task, many // 2, count) for count in counts]
            print(f"| {task} | {' | '.join(digests)} |")
            if len(set(digests)) > 1:
                raise SystemExit("the runs differ")


if __name__ == "__main__":
    main()
