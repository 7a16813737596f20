"""A sweep of camera policies over a task's episodes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from motion_lib.errors import InputError
from protomotions_eval.evaluator.jobs import MAX_JOBS
from protomotions_eval.integrations.loading import load_chunk_policy
from protomotions_eval.results.result import Result
from protomotions_eval.sim.engines import choose_device
from protomotions_eval.tasks.config import TaskConfig, TaskMode, TaskTrial
from protomotions_eval.tasks.policy import ChunkPolicy
from protomotions_eval.tasks.protocol import FPS
from protomotions_eval.tasks.task import load_task
from protomotions_eval.utils.config import CommaSeparated
from protomotions_eval.utils.files import is_url
from protomotions_eval.workflows.config import SweepKeys
from protomotions_eval.workflows.sweep.checkpoints import find_checkpoints, locate, locate_contract
from protomotions_eval.workflows.sweep.folder import SweepFolder
from protomotions_eval.workflows.sweep.target import Identity, Inputs, SweepTarget, contract_digest
from protomotions_eval.workflows.task import TaskScorer

_FULL_BATCH = 1024  # The default number of envs with cameras.


class TaskSweepConfig(SweepKeys, TaskConfig):
    """Every key of `sweep --task`."""

    modes: Annotated[tuple[TaskMode, ...] | None, CommaSeparated] = Field(None, min_length=1)
    """The task's modes that each policy is scored in, as names or YAML files. None: only `mode`."""


class CameraPolicies(SweepTarget):
    config: TaskSweepConfig
    max_episodes = MAX_JOBS // 10

    def __init__(self, config: TaskSweepConfig, folder: SweepFolder) -> None:
        self.checkpoints = find_checkpoints(config, folder.labels, names=["expert"])
        modes, seeds = config.modes or [config.mode], config.seeds or [config.seed]
        self.trials = [TaskTrial(mode=mode, seed=seed) for mode in modes for seed in seeds]
        files = {key: type(file)(locate(file)) for key in ("tracker", "decoder") if (file := getattr(config, key))}
        self.config = config.model_copy(update=files | {"contract": locate_contract(config.contract)})
        # This scorer only identifies the tracker and robot, so it stays off the GPU.
        self._tracker_identity = _tracker_identity(TaskScorer(self.config.model_copy(update={"device": "cpu"})))

    def settings(self) -> dict[str, Any]:
        return self.config.result_settings(exclude={"tracker", "decoder", "media"}) | self._tracker_identity

    def read_inputs(self, control_fps: float) -> Inputs:
        return Inputs(None, "", self.config.episodes)

    def open(self, label: str) -> tuple[ChunkPolicy, Identity]:
        config, place = self.config, self.checkpoints[label]
        source = place.split(",") if is_url(place) else place
        policy = load_chunk_policy(
            source, load_task(config.task), choose_device(config), config.stateless, config.image_size
        )
        if is_url(place) and not policy.digest and not any(it.startswith(f"{label}=") for it in config.checkpoints):
            raise InputError(f"{place}: the server does not say which model it hosts; name that with LABEL=URL")
        # Policies with the same image size can share a simulator.
        identity = Identity(policy.digest or place, str(policy.image_size), FPS)
        return policy, identity._replace(max_envs=policy.max_envs or config.num_envs or _FULL_BATCH)

    def server_of(self, label: str) -> str | None:
        return self.checkpoints[label] if is_url(self.checkpoints[label]) else None

    def make_scorer(self, content: None, trials: Sequence[TaskTrial], on_progress: Any) -> TaskScorer:
        scorer = TaskScorer(self.config, trials, on_progress)
        if _tracker_identity(scorer) != self._tracker_identity:
            raise InputError(f"{scorer.tracker.source}: it changed during the sweep; use a copy of it")
        return scorer

    def add_media(self, scorer: TaskScorer, policy: ChunkPolicy, result: Result, folder: Path) -> None:
        if self.config.media:
            scorer.save(result, folder)


def _tracker_identity(scorer: TaskScorer) -> dict[str, Any]:
    return {
        "tracker": f"{scorer.tracker.digest()} {contract_digest(scorer.tracker.contract)}",
        "robot": scorer.task.embodiment.robot.identity,
    }
