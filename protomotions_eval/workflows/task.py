"""Scoring a camera policy on a task."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from motion_lib.errors import InputError, error_context
from protomotions_eval.env.tracking import check_contract
from protomotions_eval.evaluator.jobs import MAX_JOBS
from protomotions_eval.evaluator.scheduler import Progress
from protomotions_eval.integrations.loading import PolicySource, load_chunk_policy
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER
from protomotions_eval.policies.loading import load_policy_file
from protomotions_eval.policies.policy import Policy
from protomotions_eval.reporting.publishing import claim_folder, publish
from protomotions_eval.reporting.terminal import progress_bar
from protomotions_eval.results.result import Result, Verdicts
from protomotions_eval.runtime.state import makes_state
from protomotions_eval.sim import batch_size, choose_device
from protomotions_eval.tasks.config import DEFAULT_IMAGE_SIZE, TaskConfig
from protomotions_eval.tasks.decoder import load_decoder
from protomotions_eval.tasks.env import TaskEnv
from protomotions_eval.tasks.layouts import EpisodeLayouts
from protomotions_eval.tasks.media import TaskMedia
from protomotions_eval.tasks.policy import ChunkPolicy
from protomotions_eval.tasks.protocol import FPS
from protomotions_eval.tasks.runner import ChunkPolicyRunner, Episode, TaskEvaluator
from protomotions_eval.tasks.task import Task, TaskTrial, load_task

_DEFAULT_ENVS = 1024  # At most. Every env has an image, and the policy's activations for it.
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


class _Audience:
    """Those who are told of each episode that ends. `galleries` are by trial."""

    def __init__(self, episodes: int) -> None:
        self._episodes = episodes
        self.galleries: dict[int, TaskMedia] = {}
        self.on_episode: OnEpisode | None = None

    def take(self, jobs: np.ndarray, verdicts: Verdicts, fetch: Callable[[int], Episode]) -> None:
        for i, (job, success) in enumerate(zip(jobs.tolist(), verdicts.success.tolist(), strict=True)):
            trial, repeat = divmod(job, self._episodes)
            self.galleries[trial].offer(repeat, success, fetch, i)
            if self.on_episode is not None:
                self.on_episode(fetch(i))


class TaskScorer:
    """Scores one camera policy after another on one task. The simulator lives on between them.

    Args:
        trials: The modes and seeds that will be asked for. By default, the config's own.
        task: Takes the place of the one that the config names.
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
        self._staging = EpisodeLayouts(self.task, self.trials, config.episodes, self.device)
        self._on_progress = on_progress
        self._audience = _Audience(config.episodes)
        self._evaluator: TaskEvaluator | None = None
        self._results: dict[int, Result] = {}

    def load(self, source: PolicySource) -> ChunkPolicy:
        """Opens `expert`, a LeRobot checkpoint's folder, or one or more URLs."""
        return load_chunk_policy(source, self.task, self.device, self.config.stateless, self.config.image_size)

    def score(self, policy: ChunkPolicy, on_episode: OnEpisode | None = None) -> Result:
        """In the first trial."""
        return self.score_trials(policy, self.trials[:1], on_episode)[0]

    def score_trials(
        self, policy: ChunkPolicy, trials: Sequence[TaskTrial], on_episode: OnEpisode | None = None
    ) -> list[Result]:
        """A result for each of these of the scorer's trials. They share one batch, whose effort each one reports."""
        evaluator, indices = self.evaluator(policy), [self.trials.index(trial) for trial in trials]
        galleries = {index: TaskMedia(self.trials[index].mode) for index in indices}
        self._audience.galleries, self._audience.on_episode, self._results = galleries, on_episode, {}
        jobs = [evaluator.table.jobs_of(np.zeros(1, int), index) for index in galleries]
        results = evaluator.evaluate_jobs(np.concatenate(jobs))
        self._results = {index: self._completed(result, evaluator.pilot) for index, result in results.items()}
        return [self._results[index] for index in indices]

    def save(self, result: Result, folder: str | Path) -> None:
        """Writes one of the latest results, with its pictures, videos and report."""
        index = next((index for index, latest in self._results.items() if latest is result), None)
        if index is None:
            raise InputError("only the latest policy's episodes are kept; save a result before scoring the next")
        folder = claim_folder(folder)
        publish(result, folder, partial(self._audience.galleries[index].write, folder) if self.config.media else None)

    @makes_state
    def evaluator(self, policy: ChunkPolicy) -> TaskEvaluator:
        """The evaluator, set to ask this policy. It is built again for another image size or number of envs."""
        config, image_size = self.config, self._image_size(policy)
        wanted = config.num_envs or min(batch_size(config), _DEFAULT_ENVS)
        envs = min(wanted, len(self._staging.seeds), policy.max_envs or wanted)
        built = self._evaluator
        if built is None or (built.pilot.image_size, built.env.num_envs) != (image_size, envs):
            self._evaluator = built = None  # Frees its memory for the next.
            pilot, modes = ChunkPolicyRunner(self._staging, config, image_size), [trial.mode for trial in self.trials]
            env = TaskEnv(self.task, self.tracker.contract, config, modes, config.lookahead, max(pilot.widths), envs)
            self._evaluator = built = TaskEvaluator(self.tracker, env, config, pilot, self._audience.take)
            built.on_progress = self._on_progress
        built.pilot.engage(policy)
        return built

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

    def _completed(self, result: Result, pilot: ChunkPolicyRunner) -> Result:
        """Makes the camera policy the result's subject, and keeps its seconds apart from ours."""
        config, policy, origin = self.config, pilot.policy, result.provenance
        digests = "".join(sorted(clip.digest for clip in result.episodes.clips))
        origin = origin | {
            "checkpoint": policy.source or None,
            "checkpoint_sha256": policy.digest,
            "library_sha256": hashlib.sha256(digests.encode()).hexdigest(),
            "repeatable": origin["repeatable"] and policy.repeatable,
            "evaluator": origin["evaluator"] | {"repeats": 1},
            "task": {
                "name": self.task.name,
                "instruction": self.task.instruction,
                "policy": policy.source,
                "privileged": policy.privileged,
                "action_format": "latent64" if pilot.latent else "semantic_v3",
                "tracker": origin["checkpoint"],
                "tracker_sha256": origin["checkpoint_sha256"],
                "image_size": list(pilot.image_size),
                "camera": self.task.embodiment.camera._asdict(),
                **config.model_dump(include={"lookahead", "chunk_steps", "blind"}),
            },
        }
        effort = replace(result.effort, seconds=result.effort.seconds - pilot.seconds, policy_seconds=pilot.seconds)
        return Result(result.episodes, effort, origin)
