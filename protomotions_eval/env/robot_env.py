"""What the tracking env and the camera tasks share: simulated robots that each follow a reference."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import mujoco
import numpy as np
import torch
import warp as wp

from motion_lib.errors import InputError
from motion_lib.skeleton import ROOT_QPOS
from protomotions_eval.env import kinematics, reference
from protomotions_eval.env.conditions import NOMINAL_RANGES, drawn, make_randomizer, push, vary_start
from protomotions_eval.env.history import BodyHistory
from protomotions_eval.env.metric_manager import MetricManager, metric_infos
from protomotions_eval.env.observations import Observer
from protomotions_eval.env.protocol import EvalEnv
from protomotions_eval.env.terms import TERMS, Layout
from protomotions_eval.model.conditions import Ranges
from protomotions_eval.model.contract import Contract, JointMap
from protomotions_eval.model.robot import Robot
from protomotions_eval.model.state import CONTACT_OVERFLOW, StateArrays, TrackingState
from protomotions_eval.runtime.kernels import bind, floats, ints, pack
from protomotions_eval.runtime.state import Rows, State, Stateful, nested
from protomotions_eval.sim import Room, SimConfig
from protomotions_eval.sim.engines import make_simulator
from protomotions_eval.sim.simulator import Variability

wp.set_module_options({"enable_backward": False})

# With more constraint rows than this, MuJoCo Warp takes another GPU solver, which rounds differently.
_ROWS_OF_ONE_SOLVER = 512


class RobotEnv(Stateful, EvalEnv):
    """Runs the simulator, kinematics, observations and metrics. A subclass supplies the references.

    Every method that runs during a step works in place and never waits for the device.

    Args:
        ranges: The sets of ranges from which episodes can draw their conditions, besides the nominal one.
        edit_model: Turns the robot's model, with the contract's gains, into the one to simulate.

    Attributes:
        state: The robots and their references, as views of the simulator's tensors. `arrays` is the same for Warp.
        varied: int32 [envs], each env's index in `ranges`. Change an env's entry only just before its reset.
        start_nudges: [envs], rad. An env's next reset moves each joint by up to this much, and sets the entry to 0.
    """

    capturable = True
    room: Room

    def __init__(
        self,
        contract: Contract,
        robot: Robot,
        ranges: Sequence[Ranges],
        config: SimConfig,
        max_envs: int,
        edit_model: Callable[[mujoco.MjModel], mujoco.MjModel] = lambda model: model,
    ) -> None:
        self.contract, self.robot, self.ranges = contract, robot, [Ranges(), *ranges]
        self._joints = joints = check_contract(contract, robot)
        model = edit_model(robot.with_gains(joints.robot_stiffness, joints.robot_damping))
        self.sim = make_simulator(model, _substeps(contract, robot), config, max_envs, self._variability())
        self.device, self.threads, self.resizable = self.sim.device, self.sim.threads, self.sim.resizable
        self.action_size, self.body_names = len(robot.joint_names), robot.body_names
        self.metrics = metric_infos(contract.control_fps)
        self.layout = pack(
            Layout,
            tree=kinematics.make_tree(robot, self.device),
            robot_joints=ints(joints.robot_joints, self.device),
            default_pos=floats(joints.default_pos, self.device),
            anchor=robot.body_index(contract.anchor or robot.description.anchor),
            tracked=ints(robot.body_indices(robot.description.tracked_bodies), self.device),
            feet=ints(robot.body_indices(robot.description.feet), self.device),
            imu_offset=wp.vec3(robot.imu_offset),
        )
        self._history: BodyHistory | None = None

    @abstractmethod
    def allocate(self) -> None:
        """Makes everything that has a row for each of `sim`'s envs. It must call `allocate_robots`."""

    def allocate_robots(self, cursor: reference.Cursor, episode_keys: torch.Tensor) -> None:
        """Makes the state, and binds the kernels to it and to the references that `cursor` points at."""
        sim, device, tree = self.sim, self.device, self.layout.tree
        self.num_envs, self.room, self.episode_keys = sim.num_envs, sim.room, episode_keys
        envs = sim.num_envs
        body_pose = torch.zeros(envs, len(self.body_names), 7, device=device)
        # The robot's coordinates come first. Those of any other body in the world start from the model's rest pose.
        nq, nv = self.robot.model.nq, self.robot.model.nv
        self._start_qpos, self._start_qvel = floats(sim.model.qpos0, device).repeat(envs, 1), torch.zeros_like(sim.qvel)
        self.state = state = TrackingState(
            qpos=sim.qpos[:, :nq],
            qvel=sim.qvel[:, :nv],
            body_pose=body_pose,
            ref_qpos=self._start_qpos[:, :nq],
            ref_qvel=self._start_qvel[:, :nv],
            ref_body_pose=torch.zeros_like(body_pose),
            action=torch.zeros_like(sim.targets),
            previous_action=torch.zeros_like(sim.targets),
            target=sim.targets,
            age=torch.zeros_like(sim.faults),
        )
        self.arrays = arrays = pack(StateArrays, **state._asdict())
        self.varied, self.start_nudges = torch.zeros_like(sim.faults), torch.zeros(envs, device=device)
        # The envs whose references, body poses and observations are to be updated.
        self._selected = selected = torch.ones(envs, dtype=torch.bool, device=device)

        rates = self.contract.control_fps, sim.model.opt.timestep
        self._randomizer = randomizer = make_randomizer(self.ranges, *rates, self.varied, episode_keys)
        self._push = bind(push, envs, device, randomizer, state.age, state.qvel)
        varied_at_start = state.qpos, state.qvel, sim.physics
        self._vary_start = bind(vary_start, envs, device, randomizer, selected, self.start_nudges, *varied_at_start)
        self._look_up = bind(reference.look_up, envs, device, *cursor, 0, selected, arrays)
        self._pose_bodies = bind(kinematics.pose_reference_and_robot, (2, envs), device, tree, selected, arrays)
        scale, bound = floats(self._joints.action_scale, device), self.contract.action_clip or np.inf
        is_residual = self.contract.action_mode == "reference_residual"
        layout = self.layout
        self._set_targets = bind(_set_targets, sim.targets.shape, device, layout, scale, bound, is_residual, arrays)
        self.observer = Observer(self.contract, self.robot, self.ranges, state, layout, randomizer, cursor, selected)
        self.observation, self.observation_terms = self.observer.values, self.observer.widths

    def apply_action(self, action: torch.Tensor) -> None:
        """Sets the servos' targets from `action` [envs, joints]."""
        self.state.previous_action.copy_(self.state.action)
        self.state.action.copy_(action)
        self._set_targets()

    def simulate(self, action: torch.Tensor) -> None:
        """Holds the action for one control step. Call `update_poses` once the references have moved on."""
        self.apply_action(action)
        self._push()
        self.sim.step()
        self.state.age.add_(1)

    def update_poses(self) -> None:
        """Looks up every env's reference, and computes the body poses of robots and references."""
        self._selected.fill_(True)
        self._look_up()
        self._pose_bodies()

    def reset_robots(self, mask: torch.Tensor, lift: float) -> None:
        """Puts the robots in `mask` [envs] on their references, `lift` metres up, under newly drawn conditions."""
        self._selected.copy_(mask)
        self._look_up()
        qpos = self._start_qpos.clone()
        qpos[:, 2] += lift
        self.sim.reset(mask, qpos, self._start_qvel)
        self._vary_start()
        self.state.action.masked_fill_(mask[:, None], 0)
        self.state.previous_action.masked_fill_(mask[:, None], 0)
        torch.where(mask[:, None], self.state.ref_joint_pos, self.state.target, out=self.state.target)
        self.state.age.masked_fill_(mask, 0)
        self._pose_bodies()

    def make_metric_manager(self) -> MetricManager:
        # The history is two thirds of a batch's state. Batches play one at a time, so smaller ones borrow its rows.
        self._history = BodyHistory(self.state, self.contract.control_fps, within=self._history)
        return MetricManager(self.robot, self.sim, self.state, self.layout.tree, self._history)

    def live_state(self) -> State:
        own = {name: tensor for name, tensor in self.state._asdict().items() if name not in ("qpos", "qvel", "target")}
        return nested(sim=self.sim) | own | {"observation": self.observation, "varied": self.varied}

    def restore_state(self, saved: State, rows: Rows = slice(None)) -> None:
        """A restore of all envs first clears the simulator's contact memory."""
        if isinstance(rows, slice) and rows == slice(None):
            self.sim.flush_contact_cache()
        super().restore_state(saved, rows)

    @property
    def repeatable(self) -> bool:
        return self.sim.repeatable and all(call.repeatable for call in self.observer.calls)

    def resized(self, num_envs: int, room: Room) -> Self:
        other = copy.copy(self)
        other.sim = self.sim.resized(num_envs, room)
        other.allocate()
        return other

    def more_room(self, overflow: int) -> Room:
        # A full contact pool voids other envs' episodes too. Those must keep their number of constraint rows, which
        # can decide the solver, so contacts grow first and alone.
        resource = "contacts" if overflow & CONTACT_OVERFLOW else "constraints"
        size = 2 * getattr(self.room, resource)
        if resource == "constraints" and self.room.constraints < _ROWS_OF_ONE_SOLVER:
            size = min(size, _ROWS_OF_ONE_SOLVER)
        try:
            room = Room.model_validate(dict(self.room) | {resource: size})
        except ValueError:
            raise RuntimeError(f"episodes overflow even {self.room}, which is as much as a robot can need") from None
        if not self.resizable:
            raise InputError(
                "episodes lost contacts or constraints, and this simulator cannot grow; "
                f"give it room.contacts={room.contacts} and room.constraints={room.constraints}"
            )
        return room

    def mode_index(self, mode: Ranges) -> int:
        if not mode.varies:
            return NOMINAL_RANGES
        if mode not in self.ranges:
            raise InputError("the env was not built for this mode; list it in the `modes` of TrackingEnv")
        return self.ranges.index(mode)

    def conditions(self, mode: Ranges, keys: torch.Tensor) -> dict[str, np.ndarray]:
        return drawn(self._randomizer, self.mode_index(mode), keys) if mode.varies else {}

    def describe(self) -> dict[str, Any]:
        return {
            "skipped_files": [],
            "engine": self.sim.name,
            "cpu_threads": self.threads,
            "robot": self.robot.identity,
            "room": self.room.model_dump(),
            "physics_timestep": self.sim.model.opt.timestep,
        }

    def _variability(self) -> Variability:
        anchor = self.robot.model.body(self.robot.description.anchor)
        changing = [ranges for ranges in self.ranges if ranges.changes_model]
        if any(anchor.mass[0] * ranges.mass[0] + ranges.payload[0] <= 0 for ranges in changing):
            raise InputError(f"the payload takes more from {anchor.name} than its {anchor.mass[0]:.3g} kg; raise it")
        return Variability(
            payload_body=anchor.id if changing else None,
            max_delay=max(ranges.action_delay[1] for ranges in self.ranges),
        )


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
    if wp.isfinite(action):  # A non-finite action must reach the simulator, which reports it as a fault.
        action = wp.clamp(action, -bound, bound)
    origin = wp.where(residual, state.ref_qpos[env, ROOT_QPOS + joint], layout.default_pos[i])
    state.target[env, joint] = origin + scale[i] * action
