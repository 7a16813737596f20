"""A task's episodes as a dataset in HumanoidArena's layout."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from protomotions_eval.config import read_yaml
from protomotions_eval.lerobot.dataset import G1, Recorded, Take, drafting, numbers, pictures
from protomotions_eval.lerobot.extra import ACTION, IMAGE, STATE
from protomotions_eval.policies.chunks import ChunkPolicy
from protomotions_eval.remote.arena import ROBOT_TYPE
from protomotions_eval.tasks import protocol
from protomotions_eval.tasks.episode import Episode
from protomotions_eval.tasks.loading import PolicySource
from protomotions_eval.tasks.scoring import score_task
from protomotions_eval.tasks.task import Task

DEMONSTRATION_SEED = 1_000_000
"""Far from the seeds that are scored with, so that a policy is not scored on its own demonstrations."""

_NO_ROWS = np.empty(0, np.float32)


def record_task(
    task: str | Task,
    policy: PolicySource | ChunkPolicy = "expert",
    *,
    out: str | Path,
    keep_failures: bool = False,
    video: bool = False,
    **settings: Any,
) -> Recorded:
    """Plays a task as `score_task` does, and writes its successful episodes as a LeRobotDataset.

    Args:
        out: A folder that is new or empty.
        video: Whether pictures are stored as video, which is smaller and lossy, instead of as PNG.
        settings: The other arguments of `score_task`.
    """
    if settings.get("config") is None or "seed" not in read_yaml(settings["config"]):
        settings.setdefault("seed", DEMONSTRATION_SEED)
    ended: list[Episode] = []  # Without their rows.
    with drafting(out) as draft:

        def hold(episode: Episode) -> None:
            draft.hold(episode.job, np.hstack([episode.qpos, episode.qvel, episode.actions]))
            ended.append(replace(episode, qpos=_NO_ROWS, qvel=_NO_ROWS, actions=_NO_ROWS))

        result = score_task(task, policy, on_episode=hold, **settings)
        pilot, robot = ended[0].pilot, ended[0].task.embodiment.robot

        def takes() -> Iterator[Take]:
            for bare in sorted(ended, key=lambda episode: episode.job):
                if bare.success or keep_failures:
                    qpos, qvel, actions = draft.release(bare.job, [robot.model.nq, robot.model.nv, pilot.width])
                    whole = replace(bare, qpos=qpos, qvel=qvel)
                    yield Take(
                        bare.task.instruction, bare.success, actions, {IMAGE: whole.images(), STATE: whole.states}
                    )

        action_names, robot_type = protocol.action_names(robot), ROBOT_TYPE
        if pilot.latent:
            robot_type = G1  # HumanoidArena's name stands for its layout of actions too.
            hands = action_names[-len(protocol.HANDS) :]
            action_names = [*(f"action.latent64.{i}" for i in range(protocol.LATENT_SIZE)), *hands][: pilot.width]
        features = {
            IMAGE: pictures(pilot.image_size, video),
            STATE: numbers(protocol.state_names(robot)),
            ACTION: numbers(action_names),
        }
        return draft.publish(takes(), features, int(protocol.FPS), robot_type, result)
