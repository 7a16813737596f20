"""Plays scored episodes again, and checks that each one matches its row."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch

from motion_lib.library import MotionLib
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.config import Rule
from protomotions_eval.evaluator.jobs import NO_JOB, NOT_FAILED, JobTable
from protomotions_eval.evaluator.mimic import FrozenAgent, MimicEvaluator
from protomotions_eval.evaluator.recorder import TrajectoryBuffer
from protomotions_eval.evaluator.rollout import STEPS_PER_READ, Rollout
from protomotions_eval.evaluator.scheduler import Progress
from protomotions_eval.model.robot import Robot
from protomotions_eval.policies.policy import Policy

if TYPE_CHECKING:
    from protomotions_eval.tasks.tracking import ScoreConfig


Columns = Mapping[str, np.ndarray]

# Two episodes that succeed end on the same step whatever they did, so their mean errors are compared too. The
# tolerance lets through a row that a spreadsheet has shortened, and a policy that rounds by its place in the batch.
_COMPARED_METRICS = ("global_pos_error", "local_pos_error", "joint_error")
_TOLERANCE = 1e-3

AFTERMATH = 1.2
"""Seconds for which an episode goes on after its failure."""


class Row(NamedTuple):
    """The columns of `episodes.csv` that a video needs."""

    clip: str
    clip_sha256: str
    repeat: int
    failure: str
    failure_body: str
    steps: int
    capped: bool
    errors: tuple[float, ...]

    @classmethod
    def at(cls, columns: Columns, index: int) -> Self:
        errors = tuple(columns[name][index].item() for name in _COMPARED_METRICS)
        return cls(**{name: columns[name][index].item() for name in cls._fields if name != "errors"}, errors=errors)

    @property
    def last_step(self) -> int:
        """The step on which the primary rule failed, or else the last one."""
        return self.steps + bool(self.failure)

    @property
    def ending(self) -> str:
        return f"fails on step {self.last_step} ({self.failure})" if self.failure else f"lasts all {self.steps} steps"

    def difference(self, replayed: Self) -> str | None:
        """How a replay departs from this row. None: it is the same episode."""
        if (self.failure, self.steps) != (replayed.failure, replayed.steps):
            return f"the scored episode {self.ending}, but the replay {replayed.ending}"
        for name, own, other in zip(_COMPARED_METRICS, self.errors, replayed.errors, strict=True):
            if self.steps and not math.isclose(own, other, rel_tol=_TOLERANCE):
                return f"the scored episode has a mean {name} of {own:.5g}, but the replay has {other:.5g}"
        return None


class Trajectory(NamedTuple):
    """An episode as it went when it was played again."""

    row: Row
    qpos: np.ndarray
    """[frames, 7 + joints], frame t being the pose after step t. Frame 0 is the reference's. After a failure the
    frames go on for the `AFTERMATH`, as far as the clip lasts and the world is finite."""
    ref_qpos: np.ndarray
    """The whole clip."""
    provenance: dict[str, Any]


def play_again(
    policy: Policy, motion_lib: MotionLib, robot: Robot, config: "ScoreConfig", rows: Sequence[Row]
) -> list[Trajectory]:
    """A take for each row, in the config's mode and with its seed. The library may hold any other clips."""
    wanted = {row.clip_sha256 for row in rows}
    clips = MotionLib(
        [motion_lib.stored(i) for i, clip in enumerate(motion_lib.clips) if clip.digest in wanted], motion_lib.fps
    )
    motion_ids = {clip.digest: i for i, clip in enumerate(clips.clips)}

    primary = config.criteria[0]
    # An episode ends when all its rules have failed. This one never does, and the row stays that of the primary.
    lasting = Rule(name=f"after-{primary.name}", limits={"joint_error": 1e30})
    repeats = max(row.repeat for row in rows) + 1
    config = config.model_copy(update={"criteria": (primary, lasting), "repeats": repeats, "save_rollouts": None})
    env = TrackingEnv(
        clips, policy.contract, config, robot=robot, modes=[config.mode], seed=config.seed, max_envs=len(rows)
    )
    evaluator = _TapedEvaluator(FrozenAgent(policy, env), None, config)
    table, aftermath = evaluator.table, round(AFTERMATH * clips.fps)

    jobs = [int(table.job(motion_ids[row.clip_sha256], 0, row.repeat)) for row in rows]
    references = [clips.stored(motion_ids[row.clip_sha256]).qpos for row in rows]
    poses = {job: {0: reference[0]} for job, reference in zip(jobs, references, strict=True)}

    def watch(progress: Progress) -> None:
        _read_tape(progress.rollout, poses)
        if config.stop_at_failure:  # Otherwise the row's means are those of the whole clip.
            _end_after_failures(progress.rollout, table, aftermath)

    evaluator.on_progress = watch
    result = evaluator.evaluate_jobs(np.unique(jobs))[0]

    columns, takes = result.episodes.columns(), []
    played = table.job(result.episodes.motion_ids, 0, result.episodes.repeats).tolist()
    for job, reference in zip(jobs, references, strict=True):
        row = Row.at(columns, played.index(job))
        frames = range(min(len(poses[job]), row.last_step + aftermath + 1))
        takes.append(Trajectory(row, np.array([poses[job][frame] for frame in frames]), reference, result.provenance))
    return takes


class _TapedRollout(Rollout):
    def _allocate(self, *parts: Any) -> None:
        super()._allocate(*parts)
        self.tape = TrajectoryBuffer(self.env, self.jobs, STEPS_PER_READ[self.env.device.type])


class _TapedEvaluator(MimicEvaluator):
    def _make_rollout(self) -> Rollout:
        return _TapedRollout(self.env, self.agent.policy, self.agent.policy_context, self.table, self.config)


def _read_tape(rollout: Rollout, poses: dict[int, dict[int, np.ndarray]]) -> None:
    """Into `poses`, by job and frame. An episode that is redone in more room overwrites its first attempt."""
    tape = rollout.tape
    assert tape is not None
    kept = tape.jobs != NO_JOB
    taped = tape.jobs[kept].tolist(), tape.frames[kept].tolist(), tape.qpos[kept].cpu().numpy()
    for job, frame, qpos in zip(*taped, strict=True):
        poses[job][frame] = qpos


def _end_after_failures(rollout: Rollout, table: JobTable, steps: int) -> None:
    envs, limits = torch.nonzero(rollout.jobs != NO_JOB).flatten(), rollout.episode.frame_limits
    jobs = rollout.jobs[envs].cpu().numpy()
    has_failed, survived = table.read("failure", jobs)[:, 0] != NOT_FAILED, table.read("survived", jobs)[:, 0]
    ends = np.where(has_failed, survived + 1 + steps, table.limits_of(jobs))
    limits[envs] = torch.minimum(limits[envs], torch.as_tensor(ends).to(limits))
