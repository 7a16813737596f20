"""Scoring a camera policy on a task."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from motion_lib.errors import InputError, error_context
from protomotions_eval.env.robot_env import check_contract
from protomotions_eval.evaluator.config import EpisodeConfig, Rule
from protomotions_eval.evaluator.jobs import MAX_JOBS
from protomotions_eval.evaluator.mimic import FrozenAgent, MimicEvaluator
from protomotions_eval.evaluator.provenance import digest_of_clips
from protomotions_eval.evaluator.scheduler import Progress
from protomotions_eval.integrations.loading import PolicySource, load_chunk_policy
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER
from protomotions_eval.policies.loading import load_policy_file
from protomotions_eval.policies.policy import Policy
from protomotions_eval.reporting.publishing import claim_folder, publish
from protomotions_eval.reporting.terminal import progress_bar
from protomotions_eval.results.result import Result
from protomotions_eval.runtime.state import makes_state
from protomotions_eval.sim.engines import batch_size, choose_device
from protomotions_eval.tasks.config import DEFAULT_IMAGE_SIZE, TaskConfig, TaskTrial
from protomotions_eval.tasks.decoder import load_decoder
from protomotions_eval.tasks.env import APPROACH, DISTANCE, FALL, GOAL_METRICS, TaskEnv
from protomotions_eval.tasks.layouts import EpisodeLayouts
from protomotions_eval.tasks.media import TaskMedia
from protomotions_eval.tasks.policy import ChunkPolicy
from protomotions_eval.tasks.protocol import FPS
from protomotions_eval.tasks.runner import ChunkPolicyRunner, Episode
from protomotions_eval.tasks.task import Task, load_task

_DEFAULT_ENVS = 1024  # Fewer than for a tracker, since every env has an image and the policy's activations for it.
_METRICS_WITHOUT_REFERENCE = ("normalized_jerk", "high_jerk", "action_delta", "torque", "power", "foot_slip")
_MAX_EPISODES_IN_ALL = MAX_JOBS // 10

OnEpisode = Callable[[Episode], None]


def score_task(
    task: str | Task,
    policy: PolicySource | ChunkPolicy,
    *,
    out: str | Path | None = None,
    config: str | Path | None = None,
    progress: bool = False,
    on_episode: OnEpisode | None = None,
    **settings: Any,
) -> Result:
    """Scores a camera policy on a task's episodes.

    Args:
        policy: `expert`, a LeRobot checkpoint's folder, one or more URLs, or a `ChunkPolicy`.
        out: A folder for the result files, pictures and videos.
        config: A YAML file of `TaskConfig` keys.
        progress: Whether to show a progress bar on a terminal.
        on_episode: Called with each episode when it has ended.
        settings: `TaskConfig` keys, which override the file's.
    """
    task = task if isinstance(task, Task) else load_task(task)
    options = TaskConfig.load(config, settings | {"task": task.name})
    with progress_bar(progress) as update:
        scorer = TaskScorer(options, on_progress=update, task=task)
        policy = policy if isinstance(policy, ChunkPolicy) else scorer.load(policy)
        out = None if out is None else claim_folder(out)
        result = scorer.score(policy, on_episode)
    if out is not None:
        scorer.save(result, out)
    return result


class TaskScorer:
    """Scores one camera policy after another on one task. The simulator is kept between them.

    Args:
        trials: The modes and seeds that will be asked for. By default, the config's own.
        task: A task to use instead of the one that the config names.
    """

    @makes_state
    def __init__(
        self,
        config: TaskConfig,
        trials: Sequence[TaskTrial] = (),
        on_progress: Callable[[Progress], None] = lambda progress: None,
        task: Task | None = None,
    ) -> None:
        self.config, self.trials, self.task = config, list(trials) or [config.trial], task or load_task(config.task)
        if (episodes := len(self.trials) * config.episodes) > _MAX_EPISODES_IN_ALL:
            raise InputError(f"that is {episodes:,} episodes and the limit is {_MAX_EPISODES_IN_ALL:,}; ask for fewer")
        self.device, self.tracker = choose_device(config), self._load_tracker()
        self._layouts = EpisodeLayouts(self.task, self.trials, config.episodes, self.device)
        self._on_progress = on_progress
        self._built: tuple[MimicEvaluator, ChunkPolicyRunner] | None = None
        self._latest: list[tuple[Result, TaskMedia]] = []

    def load(self, source: PolicySource) -> ChunkPolicy:
        """Opens `expert`, a LeRobot checkpoint's folder, or one or more URLs."""
        return load_chunk_policy(source, self.task, self.device, self.config.stateless, self.config.image_size)

    def score(self, policy: ChunkPolicy, on_episode: OnEpisode | None = None) -> Result:
        """Scores the policy in the first trial."""
        return self.score_trials(policy, self.trials[:1], on_episode)[0]

    def score_trials(
        self, policy: ChunkPolicy, trials: Sequence[TaskTrial], on_episode: OnEpisode | None = None
    ) -> list[Result]:
        """Scores the policy in several of the scorer's trials. They share one batch, whose effort each one reports."""
        evaluator, runner = self._evaluator_for(policy)
        indices, episodes, self._latest = [self.trials.index(trial) for trial in trials], self.config.episodes, []
        media = {index: TaskMedia(self.trials[index].mode) for index in indices}

        def on_ended(job: int, failure: str, steps: int, fetch: Callable[[], Episode]) -> None:
            media[job // episodes].offer(job % episodes, failure, steps, fetch)
            if on_episode is not None:
                on_episode(fetch())

        runner.use(policy, on_ended)
        jobs = {index: evaluator.table.jobs_of(np.zeros(1, int), index) for index in media}
        played = evaluator.evaluate_jobs(np.concatenate(list(jobs.values())))
        results = {index: self._completed(result, jobs[index], runner) for index, result in played.items()}
        self._latest = [(result, media[index]) for index, result in results.items()]
        return [results[index] for index in indices]

    def save(self, result: Result, folder: str | Path) -> None:
        """Writes one of the latest results, with its pictures, videos and report."""
        media = next((media for latest, media in self._latest if latest is result), None)
        if media is None:
            raise InputError("only the latest policy's episodes are kept; save a result before scoring the next")
        folder = claim_folder(folder)
        publish(result, folder, partial(media.write, folder) if self.config.media else None)

    @makes_state
    def _evaluator_for(self, policy: ChunkPolicy) -> tuple[MimicEvaluator, ChunkPolicyRunner]:
        """Builds the evaluator, or reuses the last one if the image size and the number of envs are the same."""
        config, image_size = self.config, self._image_size(policy)
        wanted = config.num_envs or min(batch_size(config), _DEFAULT_ENVS)
        envs = min(wanted, len(self._layouts.seeds), policy.max_envs or wanted)
        if self._built is None or (self._built[0].env.num_envs, self._built[1].image_size) != (envs, image_size):
            self._built = None  # This frees its memory for the next.
            runner = ChunkPolicyRunner(self._layouts, config, image_size)
            env = TaskEnv(self._layouts, self.tracker.contract, config, max(runner.widths), envs)
            shared = {key: getattr(config, key) for key in ("mode", "seed", "max_steps", "extra_metrics", "shrink")}
            rule = Rule(name=self.task.name, limits={FALL: 0.5})
            settings = EpisodeConfig(criteria=(rule,), repeats=config.episodes, start_nudge=0, **shared)
            self._built = (
                MimicEvaluator(FrozenAgent(self.tracker, env), None, settings, self.trials, runner.hooks),
                runner,
            )
            self._built[0].on_progress = self._on_progress
        return self._built

    def _load_tracker(self) -> Policy:
        config, robot = self.config, self.task.embodiment.robot
        if config.decoder is None:
            tracker = load_policy_file(config.tracker or SHIPPED_TRACKER, config.contract)
        else:
            tracker = load_decoder(config.decoder, config.contract, robot)
        with error_context(tracker.source):
            check_contract(tracker.contract, robot)
            if tracker.contract.control_fps != FPS:
                raise InputError(f"it runs at {tracker.contract.control_fps:g} Hz; actions need a tracker at {FPS:g}")
        return tracker

    def _image_size(self, policy: ChunkPolicy) -> tuple[int, int]:
        own, asked = policy.image_size, self.config.image_size
        if own and asked and tuple(own) != asked:
            raise InputError(
                f"{policy.source or 'the policy'}: it takes images of {own[0]} x {own[1]}; drop image_size"
            )
        height, width = asked or own or DEFAULT_IMAGE_SIZE
        return height, width

    def _completed(self, result: Result, jobs: np.ndarray, runner: ChunkPolicyRunner) -> Result:
        """Lists each episode as a clip of its own, and records the camera policy as the one that was scored."""
        played, policy, origin, layouts = result.episodes, runner.policy, result.provenance, self._layouts
        metrics = {DISTANCE: played.metrics[DISTANCE]}
        for name, column in played.metrics.items():
            if name not in GOAL_METRICS:
                has_meaning = not runner.latent or name.startswith(_METRICS_WITHOUT_REFERENCE)
                metrics[name] = column if has_meaning else replace(column, counts=np.zeros_like(column.counts))
        approach = played.metrics[APPROACH].maxima.astype(float).clip(0, 1)
        episodes = replace(
            played,
            clips=[layouts.clip(job) for job in jobs.tolist()],
            motion_ids=played.repeats,
            repeats=np.zeros_like(played.repeats),
            metrics=metrics,
            conditions=layouts.conditions(jobs) | played.conditions,
            goal_progress=np.where(played.primary.success, 1, approach),
        )
        origin["task"] = {
            "name": self.task.name,
            "instruction": self.task.instruction,
            "policy": policy.source,
            "privileged": policy.privileged,
            "action_format": "latent64" if runner.latent else "semantic_v3",
            "tracker": origin["checkpoint"],
            "tracker_sha256": origin["checkpoint_sha256"],
            "image_size": list(runner.image_size),
            "camera": self.task.embodiment.camera._asdict(),
            "lookahead": self.config.lookahead,
            "chunk_steps": self.config.chunk_steps,
            "blind": self.config.blind,
        }
        origin["checkpoint"], origin["checkpoint_sha256"] = policy.source or None, policy.digest
        origin["library_sha256"], origin["evaluator"]["repeats"] = digest_of_clips(episodes.clips), 1
        origin["repeatable"] &= policy.repeatable
        effort = replace(result.effort, seconds=result.effort.seconds - runner.seconds, policy_seconds=runner.seconds)
        return Result(episodes, effort, origin)
