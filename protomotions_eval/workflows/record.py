"""Records a tracker's or a task's episodes as a LeRobot dataset."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from motion_lib.errors import InputError
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.recorder import Recorder
from protomotions_eval.evaluator.rollout import Rollout
from protomotions_eval.integrations.lerobot import ACTION, IMAGE, STATE
from protomotions_eval.integrations.lerobot.dataset import (
    G1,
    DatasetEpisode,
    Recorded,
    image_feature,
    open_dataset_writer,
    vector_feature,
)
from protomotions_eval.integrations.loading import PolicySource, open_inputs
from protomotions_eval.integrations.remote.arena import ROBOT_TYPE
from protomotions_eval.model.contract import JointMap
from protomotions_eval.model.motions import Motions
from protomotions_eval.policies.policy import Policy
from protomotions_eval.reporting.terminal import progress_bar
from protomotions_eval.tasks import protocol
from protomotions_eval.tasks.config import ScoreConfig
from protomotions_eval.tasks.policy import ChunkPolicy
from protomotions_eval.tasks.runner import Episode
from protomotions_eval.tasks.task import Task
from protomotions_eval.tasks.tracking import build_evaluator
from protomotions_eval.utils.config import read_yaml
from protomotions_eval.workflows.task import score_task

_OBSERVATION, _POSE = "observation.environment_state", "qpos"
_ROOT_NAMES = "root_x", "root_y", "root_z", "root_qw", "root_qx", "root_qy", "root_qz"

DEMONSTRATION_SEED = 1_000_000
"""This is far from the usual seeds of scoring, so that a policy is not scored on its own demonstrations."""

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
    with open_dataset_writer(out) as writer:
        policy, motion_lib, options = open_inputs(ScoreConfig, policy, motions, config, settings)
        options = options.model_copy(update={"repeats": options.repeats or 1})
        if (fps := policy.contract.control_fps) % 1:
            raise InputError(f"the policy runs at {fps:g} Hz, and LeRobot takes only a whole number of frames a second")

        def store_rows(recorder: Recorder, rollout: Rollout) -> None:
            jobs, steps, rows = recorder.drain(faultless=False)
            for own in np.split(np.arange(len(jobs)), np.flatnonzero(np.diff(jobs)) + 1) if len(jobs) else ():
                writer.append_steps(jobs[own[0]], rows[own], is_start=steps[own[0]] == 1)

        def make_recorder(rollout: Any) -> Recorder:
            state, observation = rollout.env.state, rollout.env.observation
            return Recorder(rollout, store_rows, before=[state.qpos, state.qvel, observation], after=[state.action])

        evaluator = build_evaluator(policy, motion_lib, options, hooks=[make_recorder])
        with progress_bar(progress) as evaluator.on_progress:
            result = evaluator.evaluate()
        env, played = cast(TrackingEnv, evaluator.env), result.episodes
        widths = [env.robot.model.nq, env.robot.model.nv, env.observation.shape[1], env.action_size]

        def episodes() -> Iterator[DatasetEpisode]:
            jobs = evaluator.table.job(played.motion_ids, 0, played.repeats).tolist()
            for job, clip, success in zip(jobs, played.clips, played.primary.success.tolist(), strict=True):
                qpos, qvel, observations, actions = writer.pop_episode(job, widths)
                if len(qpos) and (success or keep_failures):
                    states = protocol.encode_states(env.robot, qpos, qvel, float(protocol.heading_of(qpos[0])))
                    name = clip.name.encode(errors="replace").decode()
                    yield DatasetEpisode(
                        name, success, actions, {STATE: states, _OBSERVATION: observations, _POSE: qpos}
                    )

        joints = [env.robot.joint_names[joint] for joint in JointMap(policy.contract, env.robot).robot_joints]
        features = {
            STATE: vector_feature(protocol.state_names(env.robot)),
            _OBSERVATION: vector_feature([f"{term}.{i}" for term, width in env.observer.widths for i in range(width)]),
            ACTION: vector_feature([f"action.{joint}" for joint in joints]),
            _POSE: vector_feature([*_ROOT_NAMES, *env.robot.joint_names]),
        }
        robot_type = G1 if options.robot is None else options.robot.stem
        return writer.write(episodes(), features, int(fps), robot_type, result)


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
    ended: list[Episode] = []  # Their rows wait on disk, so memory does not grow with them.
    with open_dataset_writer(out) as writer:

        def keep(episode: Episode) -> None:
            writer.append_steps(episode.job, np.hstack([episode.qpos, episode.qvel, episode.actions]))
            ended.append(replace(episode, qpos=_NO_ROWS, qvel=_NO_ROWS, actions=_NO_ROWS))

        result = score_task(task, policy, on_episode=keep, **settings)
        runner, robot = ended[0].runner, ended[0].task.embodiment.robot

        def episodes() -> Iterator[DatasetEpisode]:
            for bare in sorted(ended, key=lambda episode: episode.job):
                if bare.success or keep_failures:
                    qpos, qvel, actions = writer.pop_episode(bare.job, [robot.model.nq, robot.model.nv, runner.width])
                    whole = replace(bare, qpos=qpos, qvel=qvel)
                    yield DatasetEpisode(
                        bare.task.instruction, bare.success, actions, {IMAGE: whole.images(), STATE: whole.states}
                    )

        action_names, robot_type = protocol.action_names(robot), ROBOT_TYPE
        if runner.latent:
            robot_type = G1  # HumanoidArena's name stands for its layout of actions too.
            hands = action_names[-len(protocol.HANDS) :]
            action_names = [*(f"action.latent64.{i}" for i in range(protocol.LATENT_SIZE)), *hands][: runner.width]
        features = {
            IMAGE: image_feature(runner.image_size, video),
            STATE: vector_feature(protocol.state_names(robot)),
            ACTION: vector_feature(action_names),
        }
        return writer.write(episodes(), features, int(protocol.FPS), robot_type, result)
