"""The env that training, evaluation and benchmarks all step."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import mujoco
import numpy as np
import torch
import warp as wp

from motion_lib.errors import InputError
from motion_lib.library import MotionLib
from motion_lib.skeleton import ROOT_QPOS
from protomotions_eval.env import kinematics, reference
from protomotions_eval.env.conditions import NOMINAL_RANGES, make_randomizer, push, vary_start
from protomotions_eval.env.kinematics import height_gap, tilt_gap
from protomotions_eval.env.motion_manager import MimicMotionManager
from protomotions_eval.env.observations import Observer
from protomotions_eval.env.terms import TERMS, Layout
from protomotions_eval.model.conditions import Mode, Ranges, Variations
from protomotions_eval.model.contract import Contract, JointMap
from protomotions_eval.model.robot import Robot, g1
from protomotions_eval.model.state import FALL_HEIGHT_ERROR, FALL_TILT_ERROR, NON_FINITE, StateArrays, TrackingState
from protomotions_eval.runtime.kernels import bind, floats, ints, pack
from protomotions_eval.runtime.state import Rows, State, Stateful, makes_state, nested
from protomotions_eval.sim import MAX_ENVS, SimConfig, make_simulator
from protomotions_eval.sim.simulator import Room, Simulator, Variability

wp.set_module_options({"enable_backward": False})


class TrackingEnv(Stateful):
    """Robots that each follow a clip. Nothing resets by itself: the caller reads `done`, and calls `reset`.

    `step` and `reset` work in place and never wait for the device, so a CUDA graph can hold them.

    Attributes:
        state: The robots and their references.
        observation: [envs, width], the policy's input for that state.
        failed: bool [envs], set after a step on which the robot fell or its world was not finite.
        done: bool [envs], set where `failed` is, and where clip, time or the simulator's room ran out.
        ranges: What episodes can draw their conditions from: nothing, the training variations, and each mode.
        varied: int32 [envs], each env's index in `ranges`. Change an env's entry only just before its reset.
        start_nudges: [envs], rad. An env's next reset moves each joint by up to this much, and sets it back to 0.
    """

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
        """`variations` are those of training. `modes` are those in which the env is to be evaluated."""
        self.motion_lib, self.contract, self.robot = motion_lib, contract, robot or g1()
        self._joints = check_contract(contract, self.robot)
        self._check_library()
        self.variations = variations or Variations()
        self.ranges: list[Ranges] = [Ranges(), self.variations, *map(Mode.model_validate, modes)]
        sim = make_simulator(
            self._make_model(), _substeps(contract, self.robot), config or SimConfig(), max_envs, self._variability()
        )
        self.device = sim.device
        self.library = reference.upload(motion_lib, self.device)
        self.tree = kinematics.make_tree(self.robot, self.device)
        self.layout = pack(
            Layout,
            tree=self.tree,
            robot_joints=ints(self._joints.robot_joints, self.device),
            default_pos=floats(self._joints.default_pos, self.device),
            anchor=self.robot.body_index(contract.anchor or self.robot.description.anchor),
            tracked=ints(self.robot.body_indices(self.robot.description.tracked_bodies), self.device),
            feet=ints(self.robot.body_indices(self.robot.description.feet), self.device),
            imu_offset=wp.vec3(self.robot.imu_offset),
        )
        self._allocate(sim, MimicMotionManager(motion_lib, sim.num_envs, self.device, seed))

    def resized(self, num_envs: int, room: Room) -> Self:
        """Another batch of the same env. It shares the library and the sampling weights."""
        other = copy.copy(self)
        other._allocate(self.sim.resized(num_envs, room), self.motion_manager.resized(num_envs))
        return other

    def ranges_index(self, ranges: Ranges) -> int:
        """The entry of `varied` with which an env draws from the training variations, or from this mode."""
        if not ranges.varies:
            return NOMINAL_RANGES
        if ranges not in self.ranges:
            raise InputError("the env was not built for this mode; list it in the `modes` of TrackingEnv")
        return self.ranges.index(ranges)

    def step(self, action: torch.Tensor) -> None:
        """Holds `action` [envs, joints] for one control step, while every reference moves on by a frame."""
        self.apply_action(action)
        self._push()
        self.sim.step()
        self.state.age.add_(1)
        self.motion_manager.frames.add_(1)
        self.selected.fill_(True)
        self._look_up_reference()
        self._refresh()

    def apply_action(self, action: torch.Tensor) -> None:
        """The first part of `step`: sets the servos' targets."""
        self.state.previous_action.copy_(self.state.action)
        self.state.action.copy_(action)
        self._set_targets()

    def reset(self, mask: torch.Tensor, lift: float = 0.0) -> None:
        """Puts the envs where `mask` [envs] is set on the frame that the motion manager gives them, `lift` m up."""
        self.selected.copy_(mask)
        self._look_up_reference()
        qpos = self.state.ref_qpos.clone()
        qpos[:, 2] += lift
        self.sim.reset(mask, qpos, self.state.ref_qvel)
        self._vary_start()
        self.state.action.masked_fill_(mask[:, None], 0)
        self.state.previous_action.masked_fill_(mask[:, None], 0)
        torch.where(mask[:, None], self.state.ref_joint_pos, self.state.target, out=self.state.target)
        self.state.age.masked_fill_(mask, 0)
        self._refresh()

    def live_state(self) -> State:
        own = {name: tensor for name, tensor in self.state._asdict().items() if name not in ("qpos", "qvel", "target")}
        parts = nested(sim=self.sim, motion_manager=self.motion_manager)
        return parts | own | {name: getattr(self, name) for name in ("observation", "failed", "done", "varied")}

    def restore_state(self, saved: State, rows: Rows = slice(None)) -> None:
        """A restore of all envs first clears the simulator's contact memory."""
        if isinstance(rows, slice) and rows == slice(None):
            self.sim.flush_contact_cache()
        super().restore_state(saved, rows)

    def _refresh(self) -> None:
        self._pose_bodies()
        self._check_done()
        self.observer.update()

    def _allocate(self, sim: Simulator, manager: MimicMotionManager) -> None:
        self.sim, self.motion_manager = sim, manager
        self.num_envs = envs = sim.num_envs
        body_pose = torch.zeros(envs, len(self.robot.body_names), 7, device=self.device)
        self.state = TrackingState(
            qpos=sim.qpos,
            qvel=sim.qvel,
            body_pose=body_pose,
            ref_qpos=torch.zeros_like(sim.qpos),
            ref_qvel=torch.zeros_like(sim.qvel),
            ref_body_pose=torch.zeros_like(body_pose),
            action=torch.zeros_like(sim.targets),
            previous_action=torch.zeros_like(sim.targets),
            target=sim.targets,
            age=torch.zeros_like(sim.faults),
        )
        self.arrays = pack(StateArrays, **self.state._asdict())
        self.done = torch.zeros(envs, dtype=torch.bool, device=self.device)
        self.failed = torch.zeros_like(self.done)
        self.varied = torch.full_like(sim.faults, self.ranges_index(self.variations))
        self.start_nudges = torch.zeros(envs, device=self.device)
        self.selected = torch.ones_like(self.done)  # The envs that the kernels of a refresh work on.

        self.cursor = cursor = self._make_cursor()
        rates = self.contract.control_fps, sim.model.opt.timestep
        self.randomizer = make_randomizer(self.ranges, *rates, self.varied, manager.episode_keys)
        self._push = bind(push, envs, self.device, self.randomizer, self.state.age, sim.qvel)
        varied_at_start = sim.qpos, sim.qvel, sim.physics
        self._vary_start = bind(
            vary_start, envs, self.device, self.randomizer, self.selected, self.start_nudges, *varied_at_start
        )
        self._look_up_reference = bind(reference.look_up, envs, self.device, *cursor, 0, self.selected, self.arrays)
        self._pose_bodies = bind(
            kinematics.pose_reference_and_robot, (2, envs), self.device, self.tree, self.selected, self.arrays
        )
        anchor = self.robot.body_index(self.robot.description.anchor)
        max_age = (self.variations.episode_seconds or np.inf) * self.contract.control_fps
        ends = (anchor, max_age, self.arrays, sim.faults, self.failed, self.done)
        self._check_done = bind(_check_done, envs, self.device, self.library, manager.motion_ids, manager.frames, *ends)
        self._set_targets = bind(
            _set_targets,
            sim.targets.shape,
            self.device,
            self.layout,
            floats(self._joints.action_scale, self.device),
            self.contract.action_clip or np.inf,
            self.contract.action_mode == "reference_residual",
            self.arrays,
        )
        self.observer = Observer(self)
        self.observation = self.observer.values

        everyone = torch.ones_like(self.done)
        manager.sample(everyone)
        self.reset(everyone)

    def _make_model(self) -> mujoco.MjModel:
        return self.robot.with_gains(self._joints.robot_stiffness, self._joints.robot_damping)

    def _make_cursor(self) -> tuple[Any, torch.Tensor, torch.Tensor]:
        """Where references are looked up: a `Library`, and each env's clip and frame in it."""
        return self.library, self.motion_manager.motion_ids, self.motion_manager.frames

    def _variability(self) -> Variability:
        anchor = self.robot.model.body(self.robot.description.anchor)
        changing = [ranges for ranges in self.ranges if ranges.changes_model]
        if any(anchor.mass[0] * ranges.mass[0] + ranges.payload[0] <= 0 for ranges in changing):
            raise InputError(f"the payload takes more from {anchor.name} than its {anchor.mass[0]:.3g} kg; raise it")
        return Variability(
            payload_body=anchor.id if changing else None,
            max_delay=max(ranges.action_delay[1] for ranges in self.ranges),
        )

    def _check_library(self) -> None:
        library, joints = self.motion_lib, len(self.robot.joint_names)
        if library.fps != self.contract.control_fps:
            raise InputError(
                f"the library is at {library.fps:g} Hz; build it at the policy's {self.contract.control_fps:g}"
            )
        if library.qpos.shape[1] != ROOT_QPOS + joints:
            raise InputError(f"the clips have {library.qpos.shape[1] - ROOT_QPOS} joints; the robot has {joints}")


def check_contract(contract: Contract, robot: Robot) -> JointMap:
    """Refuses a contract that this robot cannot serve, before any clip is read or kernel compiled."""
    joints = JointMap(contract, robot)
    for term in contract.terms:
        if term.function is None and term.name not in TERMS:
            raise InputError(f"it observes {term.name!r}, which is unknown; known terms are {', '.join(TERMS)}")
    robot.body_index(contract.anchor or robot.description.anchor)
    _substeps(contract, robot)
    return joints


def _substeps(contract: Contract, robot: Robot) -> int:
    physics_fps = 1 / robot.model.opt.timestep
    substeps = physics_fps / contract.control_fps
    if abs(substeps - round(substeps)) > 1e-6:
        raise InputError(f"its control rate of {contract.control_fps:g} Hz must divide the physics' {physics_fps:g} Hz")
    return round(substeps)


@wp.kernel
def _set_targets(layout: Layout, scale: wp.array[float], bound: float, residual: bool, state: StateArrays) -> None:
    env, i = wp.tid()
    joint = layout.robot_joints[i]
    action = state.action[env, i]
    if wp.isfinite(action):  # Anything else must reach the simulator, which flags it.
        action = wp.clamp(action, -bound, bound)
    origin = wp.where(residual, state.ref_qpos[env, ROOT_QPOS + joint], layout.default_pos[i])
    state.target[env, joint] = origin + scale[i] * action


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
