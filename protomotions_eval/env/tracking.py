"""The motion tracking env, which training, evaluation and benchmarks all use."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import warp as wp

from motion_lib.errors import InputError
from motion_lib.library import MotionLib
from motion_lib.skeleton import ROOT_QPOS
from protomotions_eval.env import reference
from protomotions_eval.env.kinematics import height_gap, tilt_gap
from protomotions_eval.env.motion_manager import MimicMotionManager
from protomotions_eval.env.protocol import NO_JOB, Measures, Starts
from protomotions_eval.env.robot_env import RobotEnv, check_contract
from protomotions_eval.model.conditions import FALL_HEIGHT_ERROR, FALL_TILT_ERROR, Mode, Variations
from protomotions_eval.model.contract import Contract
from protomotions_eval.model.robot import Robot, g1
from protomotions_eval.model.state import NON_FINITE, StateArrays
from protomotions_eval.runtime.kernels import bind
from protomotions_eval.runtime.state import State, makes_state, nested
from protomotions_eval.sim import MAX_ENVS, SimConfig
from protomotions_eval.utils.config import StateFunction

wp.set_module_options({"enable_backward": False})


class TrackingEnv(RobotEnv):
    """Robots that each follow a clip. Nothing resets by itself: the caller reads `done`, and calls `reset`.

    `step` and `reset` work in place and never wait for the device, so a CUDA graph can record them.

    Args:
        variations: The ranges from which training episodes draw their conditions.
        modes: The modes in which the env is to be evaluated.

    Attributes:
        state: The robots and their references.
        observation: [envs, width], the policy's input for that state.
        failed: bool [envs], set after a step on which the robot fell or its world was not finite.
        done: bool [envs], set where `failed` is, where the clip or the time has ended, and after an overflow.
        motion_manager: Chooses the clip and the first frame of each training episode.
    """

    motion_manager: MimicMotionManager

    @makes_state
    def __init__(
        self,
        motion_lib: MotionLib,
        contract: Contract,
        config: SimConfig | None = None,
        *,
        robot: Robot | None = None,
        variations: Variations | None = None,
        modes: Sequence[Mode | str] = (),
        seed: int = 0,
        max_envs: int = MAX_ENVS,
    ) -> None:
        robot, self.variations = robot or g1(), variations or Variations()
        _check_inputs(motion_lib, contract, robot, self.variations)
        ranges = [self.variations, *map(Mode.model_validate, modes)]
        super().__init__(contract, robot, ranges, config or SimConfig(), max_envs)
        self.motion_lib, self.clips, self.clip_steps = motion_lib, motion_lib.clips, motion_lib.steps
        self._library = reference.upload(motion_lib, self.device)
        self._training_ranges = self.mode_index(self.variations)
        self.motion_manager = MimicMotionManager(motion_lib, self.sim.num_envs, self.device, seed)
        self.allocate()

    def allocate(self) -> None:
        self.motion_manager = manager = self.motion_manager.resized(self.sim.num_envs)
        cursor = reference.Cursor(self._library, manager.motion_ids, manager.frames)
        self.allocate_robots(cursor, manager.episode_keys)
        self.varied.fill_(self._training_ranges)
        self.done = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        self.failed = torch.zeros_like(self.done)
        anchor = self.robot.body_index(self.robot.description.anchor)
        max_age = (self.variations.episode_seconds or np.inf) * self.contract.control_fps
        ends = anchor, max_age, self.arrays, self.sim.faults, self.failed, self.done
        self._check_done = bind(_check_done, self.num_envs, self.device, *cursor, *ends)

        all_envs = torch.ones_like(self.done)
        manager.sample(all_envs)
        self.reset(all_envs)

    def step(self, action: torch.Tensor) -> None:
        """Holds `action` [envs, joints] for one control step, while every reference moves on by a frame."""
        self.simulate(action)
        self.motion_manager.frames.add_(1)
        self.update_poses()
        self._check_done()
        self.observer.update()

    def reset(self, mask: torch.Tensor, lift: float = 0.0) -> None:
        """Puts the envs where `mask` [envs] is set on the frame that the motion manager gives them, `lift` m up."""
        self.reset_robots(mask, lift)
        self._check_done()
        self.observer.update()

    def start(self, starts: Starts) -> None:
        """Background envs get training episodes."""
        manager = self.motion_manager
        manager.sample(starts.mask)
        outputs = manager.motion_ids, manager.frames, self.episode_keys, self.varied, self.start_nudges
        bind(_apply_starts, self.num_envs, self.device, *starts[:-1], self._training_ranges, *outputs)()
        self.reset(starts.mask, starts.lift)

    def make_measures(
        self, names: Sequence[str], custom: Mapping[str, StateFunction], located: Sequence[str]
    ) -> Measures:
        return self.make_metric_manager().measures(names, custom, located, self.done)

    def live_state(self) -> State:
        ends = {"failed": self.failed, "done": self.done}
        return super().live_state() | nested(motion_manager=self.motion_manager) | ends

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"skipped_files": list(self.motion_lib.skipped)}


def _check_inputs(library: MotionLib, contract: Contract, robot: Robot, variations: Variations) -> None:
    check_contract(contract, robot)
    if library.fps != contract.control_fps:
        raise InputError(f"the library is at {library.fps:g} Hz; build it at the policy's {contract.control_fps:g}")
    if (joints := library.qpos.shape[1] - ROOT_QPOS) != len(robot.joint_names):
        raise InputError(f"the clips have {joints} joints; the robot has {len(robot.joint_names)}")
    if unknown := variations.sensor_noise.keys() - {term.name for term in contract.terms}:
        raise InputError(f"sensor_noise names {min(unknown)!r}, which the policy does not observe; remove it")


@wp.kernel
def _apply_starts(
    mask: wp.array[bool],
    jobs: wp.array[int],
    clips: wp.array[int],
    keys: wp.array[int],
    modes: wp.array[int],
    nudges: wp.array[float],
    training_ranges: int,
    motion_ids: wp.array[int],
    frames: wp.array[int],
    episode_keys: wp.array[int],
    varied: wp.array[int],
    start_nudges: wp.array[float],
) -> None:
    """In each starting env that has a job, replaces the training episode that was just sampled with the job's."""
    env = wp.tid()
    if mask[env]:
        varied[env] = wp.where(jobs[env] == NO_JOB, training_ranges, modes[env])
        if jobs[env] != NO_JOB:
            motion_ids[env] = clips[env]
            frames[env] = 0
            episode_keys[env] = keys[env]
            start_nudges[env] = nudges[env]


@wp.kernel
def _check_done(
    library: reference.Library,
    motion_ids: wp.array[int],
    frames: wp.array[int],
    anchor: int,
    max_age: float,
    state: StateArrays,
    faults: wp.array[int],
    failed: wp.array[bool],
    done: wp.array[bool],
) -> None:
    env = wp.tid()
    pose, ref_pose = state.body_pose[env, anchor], state.ref_body_pose[env, anchor]
    fell = height_gap(pose, ref_pose) > FALL_HEIGHT_ERROR or tilt_gap(pose, ref_pose) > FALL_TILT_ERROR
    failed[env] = fell or (faults[env] & NON_FINITE) != 0
    ran_out = frames[env] >= library.steps[motion_ids[env]] or float(state.age[env]) >= max_age
    done[env] = fell or faults[env] != 0 or ran_out
