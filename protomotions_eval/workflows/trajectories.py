"""Plays scored episodes again, and checks that each one matches its row."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from motion_lib.library import MotionLib
from protomotions_eval.evaluator.recorder import Recorder
from protomotions_eval.evaluator.rollout import Rollout
from protomotions_eval.policies.policy import Policy
from protomotions_eval.results.provenance import Provenance
from protomotions_eval.tasks.config import TrackingConfig
from protomotions_eval.tasks.tracking import build_evaluator

Columns = Mapping[str, np.ndarray]

# Two episodes that succeed end on the same step whatever they did, so their mean errors are compared too. The
# tolerance lets through a row that a spreadsheet has shortened, and a policy that rounds by its place in the batch.
_COMPARED_METRICS = ("global_pos_error", "local_pos_error", "joint_error")
_TOLERANCE = 1e-3

SECONDS_AFTER_FAILURE = 1.2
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
        """Says how a replay differs from this row. Returns None if it is the same episode."""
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
    frames go on for `SECONDS_AFTER_FAILURE`, as far as the clip lasts and the world is finite."""
    ref_qpos: np.ndarray
    """The reference frames of the whole clip."""
    provenance: Provenance


def play_again(policy: Policy, motion_lib: MotionLib, config: TrackingConfig, rows: Sequence[Row]) -> list[Trajectory]:
    """Plays the rows' episodes in one batch, with the config's mode and seed. The library may hold more clips."""
    wanted = {row.clip_sha256 for row in rows}
    stored = [motion_lib.stored(i) for i, clip in enumerate(motion_lib.clips) if clip.digest in wanted]
    clips = MotionLib(stored, motion_lib.fps)
    motion_ids = {clip.digest: i for i, clip in enumerate(clips.clips)}
    poses: dict[int, dict[int, np.ndarray]] = defaultdict(dict)  # By job and frame.

    def keep_poses(recorder: Recorder, rollout: Rollout) -> None:
        """An episode that is redone after an overflow overwrites its first attempt."""
        for job, frame, qpos in zip(*recorder.drain(), strict=True):
            poses[job][frame] = qpos

    def make_recorder(rollout: Any) -> Recorder:
        return Recorder(rollout, keep_poses, after=[rollout.env.state.qpos])

    settings = {key: getattr(config, key) for key in TrackingConfig.model_fields}
    settings |= {"criteria": config.criteria[:1], "repeats": max(row.repeat for row in rows) + 1}
    extra_steps = round(SECONDS_AFTER_FAILURE * clips.fps)
    evaluator = build_evaluator(
        policy,
        clips,
        TrackingConfig.model_construct(**settings),
        hooks=[make_recorder],
        max_envs=len(rows),
        steps_after_failure=extra_steps,
    )
    jobs = [int(evaluator.table.job(motion_ids[row.clip_sha256], 0, row.repeat)) for row in rows]
    result = evaluator.evaluate_jobs(np.unique(jobs))[0]

    columns, played, trajectories = result.episodes.columns(), sorted(set(jobs)), []
    for job, wanted_row in zip(jobs, rows, strict=True):
        row, reference = Row.at(columns, played.index(job)), clips.stored(motion_ids[wanted_row.clip_sha256]).qpos
        frames = range(1, min(len(poses[job]), row.last_step + extra_steps) + 1)
        qpos = np.array([reference[0], *(poses[job][frame] for frame in frames)])
        trajectories.append(Trajectory(row, qpos, reference, result.provenance))
    return trajectories
