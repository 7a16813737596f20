"""A tracker's episodes as a dataset: what it observed, what it did, and the robot's poses."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from motion_lib.errors import InputError
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.base import Agent
from protomotions_eval.evaluator.config import EvaluatorConfig
from protomotions_eval.evaluator.jobs import NO_JOB
from protomotions_eval.evaluator.mimic import MimicEvaluator
from protomotions_eval.evaluator.rollout import STEPS_PER_LOOK, Rollout
from protomotions_eval.lerobot.dataset import G1, Draft, Recorded, Take, drafting, numbers
from protomotions_eval.lerobot.extra import ACTION, STATE
from protomotions_eval.motions import Motions
from protomotions_eval.policies.contract import JointMap
from protomotions_eval.policies.policy import Policy
from protomotions_eval.results.terminal import progress_bar
from protomotions_eval.scoring import ScoreConfig, Scorer, open_inputs
from protomotions_eval.tasks import protocol

_OBSERVATION, _POSE = "observation.environment_state", "qpos"
_ROOT_NAMES = "root_x", "root_y", "root_z", "root_qw", "root_qx", "root_qy", "root_qz"


def record_tracker(
    policy: str | Path | Policy,
    motions: Motions | None = None,
    *,
    out: str | Path,
    keep_failures: bool = False,
    config: str | Path | None = None,
    progress: bool = False,
    **settings: Any,
) -> Recorded:
    """Plays clips as `score` does, and writes the successful episodes as a LeRobotDataset in the new folder `out`.

    `repeats` defaults to 1, since a score's further repeats would fill the dataset with near copies.
    """
    with drafting(out) as draft:
        policy, motion_lib, options = open_inputs(ScoreConfig, policy, motions, config, settings)
        options = options.model_copy(update={"repeats": options.repeats or 1})
        if (fps := policy.contract.control_fps) % 1:
            raise InputError(f"the policy runs at {fps:g} Hz, and LeRobot takes only a whole number of frames a second")
        evaluator = _RecordingEvaluator(Scorer(motion_lib, options).evaluator(policy).agent, options, draft)
        with progress_bar(progress) as evaluator.on_progress:
            result = evaluator.evaluate()
        env, played = evaluator.env, result.episodes

        def takes() -> Iterator[Take]:
            jobs = evaluator.table.job(played.motion_ids, 0, played.repeats).tolist()
            for job, clip, success in zip(jobs, played.clips, played.primary.success.tolist(), strict=True):
                qpos, qvel, observations, actions = draft.release(job, [it.shape[1] for it in _logged(env)])
                if len(qpos) and (success or keep_failures):
                    states = protocol.encode_states(env.robot, qpos, qvel, float(protocol.heading_of(qpos[0])))
                    name = clip.name.encode(errors="replace").decode()
                    yield Take(name, success, actions, {STATE: states, _OBSERVATION: observations, _POSE: qpos})

        joints = [env.robot.joint_names[joint] for joint in JointMap(policy.contract, env.robot).robot_joints]
        features = {
            STATE: numbers(protocol.state_names(env.robot)),
            _OBSERVATION: numbers([f"{term}.{i}" for term, width in env.observer.widths for i in range(width)]),
            ACTION: numbers([f"action.{joint}" for joint in joints]),
            _POSE: numbers([*_ROOT_NAMES, *env.robot.joint_names]),
        }
        robot_type = G1 if options.robot is None else options.robot.stem
        return draft.publish(takes(), features, int(fps), robot_type, result)


def _logged(env: TrackingEnv) -> list[torch.Tensor]:
    """A step's row: the robot and its observation before the step, and then the action that the step took."""
    return [env.state.qpos, env.state.qvel, env.observation, env.state.action]


class _RecordingRollout(Rollout):
    """Logs each step on the device, inside the captured step, and hands the rows on at each of the host's looks."""

    draft: Draft

    def _allocate(self, *parts: Any) -> None:
        super()._allocate(*parts)
        steps, self._row = STEPS_PER_LOOK[self.env.device.type], torch.hstack(_logged(self.env))
        self._cursor = torch.zeros(1, dtype=torch.long, device=self.env.device)
        self._rows, self._places = self._row.repeat(steps, 1, 1), self.jobs.repeat(steps, 2, 1)

    def advance(self) -> int:
        self._cursor.zero_()
        steps = super().advance()
        rows, (jobs, ages) = self._rows.cpu().numpy(), self._places.cpu().numpy().swapaxes(0, 1)
        for env in np.flatnonzero((jobs != NO_JOB).any(axis=0)):
            for own in np.split(np.arange(steps), np.flatnonzero(np.diff(jobs[:, env])) + 1):
                if (job := jobs[own[0], env]) != NO_JOB:
                    self.draft.hold(job, rows[own, env], is_start=ages[own[0], env] == 0)
        return steps

    def _step(self) -> None:
        torch.cat(_logged(self.env), dim=1, out=self._row)
        self._places.index_copy_(0, self._cursor, torch.stack([self.jobs, self.env.state.age])[None])
        super()._step()
        self._rows.index_copy_(0, self._cursor, self._row[None])
        self._cursor.add_(1)

    def _measure(self) -> None:
        super()._measure()
        action = self.env.state.action  # The env has taken it, and no reset has cleared it yet.
        self._row[:, -action.shape[1] :] = action


class _RecordingEvaluator(MimicEvaluator):
    def __init__(self, agent: Agent, config: EvaluatorConfig, draft: Draft) -> None:
        super().__init__(agent, None, config)
        self._draft = draft

    def _make_rollout(self) -> Rollout:
        rollout = _RecordingRollout(self.env, self.agent.policy, self.agent.policy_context, self.table, self.config)
        rollout.draft = self._draft
        return rollout
