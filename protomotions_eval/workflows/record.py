"""Records a tracker's or a task's episodes as a LeRobot dataset."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from motion_lib.errors import InputError
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.config import EvaluatorConfig
from protomotions_eval.evaluator.jobs import NO_JOB
from protomotions_eval.evaluator.mimic import Agent, MimicEvaluator
from protomotions_eval.evaluator.rollout import STEPS_PER_READ, Rollout
from protomotions_eval.integrations.lerobot import ACTION, IMAGE, STATE
from protomotions_eval.integrations.lerobot.dataset import (
    G1,
    DatasetDraft,
    DatasetEpisode,
    Recorded,
    drafting,
    numbers,
    pictures,
)
from protomotions_eval.integrations.loading import PolicySource, open_inputs
from protomotions_eval.integrations.remote.arena import ROBOT_TYPE
from protomotions_eval.model.contract import JointMap
from protomotions_eval.model.motions import Motions
from protomotions_eval.policies.policy import Policy
from protomotions_eval.reporting.terminal import progress_bar
from protomotions_eval.tasks import protocol
from protomotions_eval.tasks.policy import ChunkPolicy
from protomotions_eval.tasks.runner import Episode
from protomotions_eval.tasks.task import Task
from protomotions_eval.tasks.tracking import ScoreConfig
from protomotions_eval.utils.config import read_yaml
from protomotions_eval.workflows.score import Scorer
from protomotions_eval.workflows.task import score_task

_OBSERVATION, _POSE = "observation.environment_state", "qpos"
_ROOT_NAMES = "root_x", "root_y", "root_z", "root_qw", "root_qx", "root_qy", "root_qz"

DEMONSTRATION_SEED = 1_000_000
"""Far from the seeds that are scored with, so that a policy is not scored on its own demonstrations."""

_NO_ROWS = np.empty(0, np.float32)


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

        def takes() -> Iterator[DatasetEpisode]:
            jobs = evaluator.table.job(played.motion_ids, 0, played.repeats).tolist()
            for job, clip, success in zip(jobs, played.clips, played.primary.success.tolist(), strict=True):
                qpos, qvel, observations, actions = draft.release(job, [it.shape[1] for it in _logged(env)])
                if len(qpos) and (success or keep_failures):
                    states = protocol.encode_states(env.robot, qpos, qvel, float(protocol.heading_of(qpos[0])))
                    name = clip.name.encode(errors="replace").decode()
                    yield DatasetEpisode(
                        name, success, actions, {STATE: states, _OBSERVATION: observations, _POSE: qpos}
                    )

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

    draft: DatasetDraft

    def _allocate(self, *parts: Any) -> None:
        super()._allocate(*parts)
        steps, self._row = STEPS_PER_READ[self.env.device.type], torch.hstack(_logged(self.env))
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
    def __init__(self, agent: Agent, config: EvaluatorConfig, draft: DatasetDraft) -> None:
        super().__init__(agent, None, config)
        self._draft = draft

    def _make_rollout(self) -> Rollout:
        rollout = _RecordingRollout(self.env, self.agent.policy, self.agent.policy_context, self.table, self.config)
        rollout.draft = self._draft
        return rollout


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

        def takes() -> Iterator[DatasetEpisode]:
            for bare in sorted(ended, key=lambda episode: episode.job):
                if bare.success or keep_failures:
                    qpos, qvel, actions = draft.release(bare.job, [robot.model.nq, robot.model.nv, pilot.width])
                    whole = replace(bare, qpos=qpos, qvel=qvel)
                    yield DatasetEpisode(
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
