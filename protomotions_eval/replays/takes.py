"""Plays chosen episodes again, all in one batch, and keeps their poses."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from motion_lib.library import MotionLib
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.base import FrozenAgent
from protomotions_eval.evaluator.jobs import NO_JOB, NOT_FAILED
from protomotions_eval.evaluator.mimic import MimicEvaluator
from protomotions_eval.evaluator.rules import Rule
from protomotions_eval.evaluator.scheduler import Progress
from protomotions_eval.policies.policy import Policy
from protomotions_eval.replays.rows import Row
from protomotions_eval.robot.robot import Robot

if TYPE_CHECKING:
    from protomotions_eval.scoring import ScoreConfig

AFTERMATH = 1.2
"""Seconds for which an episode goes on after its failure."""


class Take(NamedTuple):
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
) -> list[Take]:
    """A take for each row, in the config's mode and with its seed. The library may hold any other clips."""
    wanted = {row.clip_sha256 for row in rows}
    clips = MotionLib(
        [motion_lib.stored(i) for i, clip in enumerate(motion_lib.clips) if clip.digest in wanted], motion_lib.fps
    )
    motion_ids = {clip.digest: i for i, clip in enumerate(clips.clips)}
    episodes = [(motion_ids[row.clip_sha256], row.repeat) for row in rows]

    primary = config.criteria[0]
    # An episode ends when all its rules have failed. This one never does, and the row stays that of the primary.
    lasting = Rule(name=f"after-{primary.name}", limits={"joint_error": 1e30})
    changes = {
        "criteria": (primary, lasting),
        "repeats": max(row.repeat for row in rows) + 1,
        "save_rollouts": Path("unwritten.motionlib"),  # It gives each batch a tape.
    }
    config = config.model_copy(update=changes)
    env = TrackingEnv(
        clips, policy.contract, config, robot=robot, modes=[config.mode], seed=config.seed, max_envs=len(rows)
    )
    return _Replayer(FrozenAgent(policy, env), None, config).takes(episodes)


class _Replayer(MimicEvaluator):
    def takes(self, episodes: list[tuple[int, int]]) -> list[Take]:
        """Episodes are (motion id, repeat)."""
        jobs = [int(self.table.job(motion_id, 0, repeat)) for motion_id, repeat in episodes]
        references = [self.motion_lib.stored(motion_id).qpos for motion_id, _ in episodes]
        self._poses = {job: np.array(reference) for job, reference in zip(jobs, references, strict=True)}
        self._last_frames = dict.fromkeys(jobs, 0)
        self._aftermath = round(AFTERMATH * self.motion_lib.fps)
        self.on_progress = self._watch
        result = self.evaluate_jobs(np.unique(jobs))[0]

        columns, takes = result.episodes.columns(), []
        order = self.table.job(result.episodes.motion_ids, 0, result.episodes.repeats).tolist()
        for job, reference in zip(jobs, references, strict=True):
            row = Row.at(columns, order.index(job))
            last = min(self._last_frames[job], row.last_step + self._aftermath)
            takes.append(Take(row, self._poses[job][: last + 1], reference, result.provenance))
        return takes

    def _start_recording(self) -> None:
        """`_watch` reads the tapes instead."""

    def _watch(self, progress: Progress) -> None:
        rollout, tape = progress.rollout, progress.rollout.tape
        assert tape is not None
        kept = tape.jobs != NO_JOB
        for job, frame, qpos in zip(
            tape.jobs[kept].tolist(), tape.frames[kept].tolist(), tape.qpos[kept].cpu().numpy(), strict=True
        ):
            self._poses[job][frame] = qpos
            self._last_frames[job] = max(self._last_frames[job], frame)

        if self.config.stop_at_failure:  # Otherwise the row's means are those of the whole clip.
            envs = torch.nonzero(rollout.jobs != NO_JOB).flatten()
            running, limits = rollout.jobs[envs].cpu().numpy(), rollout.episode.frame_limits
            ends = torch.as_tensor(self.table.read("survived", running)[:, 0] + 1 + self._aftermath).to(limits)
            failed = torch.as_tensor(self.table.read("failure", running)[:, 0] != NOT_FAILED, device=envs.device)
            limits[envs[failed]] = torch.minimum(limits[envs], ends)[failed]
