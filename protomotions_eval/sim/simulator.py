"""The base class of physics engines, with the state tensors, fault detection and action delay that all share."""

import copy
from abc import abstractmethod
from typing import ClassVar, NamedTuple, Self

import mujoco
import torch
import warp as wp

from motion_lib.skeleton import ROOT_QPOS
from protomotions_eval.model.state import NON_FINITE
from protomotions_eval.runtime.compiling import compile_together, own_variants
from protomotions_eval.runtime.kernels import bind, floats
from protomotions_eval.runtime.state import State, Stateful
from protomotions_eval.sim import Room

wp.set_module_options({"enable_backward": False})


PHYSICS = {
    "friction": 1.0,
    "motor_strength": 1.0,
    "payload": 0.0,
    "com_x": 0.0,
    "com_y": 0.0,
    "com_z": 0.0,
    "mass": 1.0,
    "action_delay": 0.0,
}
"""The columns of `Simulator.physics`, with their nominal values. `Ranges` has the meanings and units."""
FRICTION, MOTOR_STRENGTH, PAYLOAD, COM_X, COM_Y, COM_Z, MASS, DELAY = range(len(PHYSICS))

_MAX_INPUT = 1e10  # MuJoCo's mjMAXVAL.
_MAX_STATE = 1e6  # From about 1e7 rad/s MuJoCo Warp's solver stands still, and such a world would never reach NaN.


class Variability(NamedTuple):
    """The ways in which worlds may differ. Each costs time, so a column of `physics` acts only if enabled here."""

    payload_body: int | None = None
    """The model's body that takes the payload. None: all worlds share the model as it is."""
    max_delay: float = 0.0
    """The longest action delay, in seconds."""


class Simulator(Stateful):
    """`num_envs` independent worlds, each one robot on a floor. Tensors are float32, in MuJoCo's layout.

    An engine subclasses this and implements `load_model`, `advance` and, if it has buffers of its own, `allocate`.

    Attributes:
        qpos: [envs, 7 + joints], root position, root quaternion (wxyz) and joint angles.
        qvel: [envs, 6 + joints], root linear (world frame) and angular (root frame) velocity, and joint speeds.
        targets: [envs, joints], the servos' target angles.
        servo_targets: [substeps, envs, joints], what the engine reads: `targets`, after each world's delay.
        warmstart: [envs, 6 + joints], the solver's initial guess, which is a world's only contact state between steps.
        physics: [envs, len(PHYSICS)], each world's changes to the model.
        prop_pos, prop_quat: [envs, props, 3 and 4], the poses of the model's mocap bodies, which physics never moves.
        faults: int32 [envs], bits that stay set until the env is reset.
    """

    name: str
    resizable: ClassVar[bool] = True
    """Whether `resized` works. It does not where the worlds share one scene."""
    repeatable: bool = True
    """Whether a world's trajectory depends, bit for bit, only on its own state and targets."""

    def __init__(
        self,
        model: mujoco.MjModel,
        substeps: int,
        num_envs: int,
        device: torch.device,
        room: Room,
        threads: int,
        variability: Variability,
    ) -> None:
        self.model = model
        self.payload_body, self.max_delay = variability
        self.substeps = substeps
        self.device = device
        self.threads = threads
        compile_together(own_variants(), device, threads)
        self.load_model()
        self._allocate_batch(num_envs, room)

    def resized(self, num_envs: int, room: Room) -> Self:
        """Returns a new batch of worlds with the same model."""
        other = copy.copy(self)
        other._allocate_batch(num_envs, room)
        return other

    def step(self) -> None:
        """Runs one control step. A world that is not finite is flagged and reset, so that it cannot affect others."""
        self._quarantine()
        if self._delay is not None:
            self._delay.advance()
        self.advance()
        self._quarantine()

    def reset(self, mask: torch.Tensor, qpos: torch.Tensor, qvel: torch.Tensor) -> None:
        """Sets the envs in `mask` [envs] to their rows of `qpos` and `qvel`, with nominal physics and no history."""
        rows = mask[:, None]
        torch.where(rows, qpos, self.qpos, out=self.qpos)
        torch.where(rows, qvel, self.qvel, out=self.qvel)
        self.warmstart.masked_fill_(rows, 0)
        self.faults.masked_fill_(mask, 0)
        torch.where(rows, self._nominal_physics, self.physics, out=self.physics)
        if self._delay is not None:
            torch.where(rows[:, None], qpos[:, None, ROOT_QPOS:], self._delay.past, out=self._delay.past)

    def flush_contact_cache(self) -> None:
        """Clears every world's contact state, so that the next step depends only on pose, velocity and targets."""
        self.warmstart.zero_()

    def live_state(self) -> State:
        state = {name: getattr(self, name) for name in ("qpos", "qvel", "targets", "warmstart", "physics", "faults")}
        if self.model.nmocap:
            state |= {"prop_pos": self.prop_pos, "prop_quat": self.prop_quat}
        return state if self._delay is None else state | {"past_targets": self._delay.past}

    @abstractmethod
    def advance(self) -> None:
        """Runs `substeps` physics steps on the tensors, in place, and sets bits of `faults`."""

    @abstractmethod
    def load_model(self) -> None:
        """Prepares the engine's form of `model`, which batches of every size share. It is called once, first."""

    def allocate(self) -> None:
        """Creates the engine's own buffers for `num_envs` and `room`. It is called once for each batch's tensors."""

    def _payload_ancestors(self) -> list[int]:
        """Returns the payload's body and its ancestors, the world included, whose subtree masses it adds to."""
        bodies = [self.payload_body or 0]
        while bodies[-1]:
            bodies.append(int(self.model.body_parentid[bodies[-1]]))
        return bodies

    def _allocate_batch(self, num_envs: int, room: Room) -> None:
        self.num_envs, self.room = num_envs, room
        rest_qpos = floats(self.model.qpos0, self.device)
        self.qpos = rest_qpos.repeat(num_envs, 1)
        self.qvel = rest_qpos.new_zeros(num_envs, self.model.nv)
        self.targets = rest_qpos.new_zeros(num_envs, self.model.nu)
        self.warmstart = torch.zeros_like(self.qvel)
        props = self.model.body_mocapid >= 0
        self.prop_pos = floats(self.model.body_pos[props], self.device).repeat(num_envs, 1, 1)
        self.prop_quat = floats(self.model.body_quat[props], self.device).repeat(num_envs, 1, 1)
        self._nominal_physics = floats(list(PHYSICS.values()), self.device)
        self.physics = self._nominal_physics.repeat(num_envs, 1)
        self.faults = torch.zeros(num_envs, dtype=torch.int32, device=self.device)
        self._delay, self.servo_targets = None, self.targets.expand(self.substeps, -1, -1)
        if self.max_delay:
            timing = self.max_delay, self.model.opt.timestep, self.substeps
            self._delay = DelayLine(self.targets, self.physics[:, DELAY], *timing)
            self.servo_targets = self._delay.output
        state = self.qpos, self.qvel, self.targets, self.warmstart, self.faults
        self._quarantine = bind(_quarantine, num_envs, self.device, rest_qpos, *state)
        self.allocate()


@wp.func
def _is_below(values: wp.array2d[float], env: int, bound: float) -> bool:
    total = float(0.0)
    for i in range(values.shape[1]):
        total += wp.abs(values[env, i])
    return total < bound  # The comparison is also false for NaN.


@wp.func
def _clear_row(values: wp.array2d[float], env: int) -> None:
    for i in range(values.shape[1]):
        values[env, i] = 0.0


@wp.kernel
def _quarantine(
    rest_qpos: wp.array[float],
    qpos: wp.array2d[float],
    qvel: wp.array2d[float],
    targets: wp.array2d[float],
    warmstart: wp.array2d[float],
    faults: wp.array[int],
) -> None:
    env = wp.tid()
    valid_state = _is_below(qpos, env, _MAX_STATE) and _is_below(qvel, env, _MAX_STATE)
    if valid_state and _is_below(targets, env, _MAX_INPUT) and _is_below(warmstart, env, _MAX_INPUT):
        return
    faults[env] = faults[env] | NON_FINITE
    for i in range(rest_qpos.shape[0]):
        qpos[env, i] = rest_qpos[i]
    _clear_row(qvel, env)
    _clear_row(targets, env)
    _clear_row(warmstart, env)


class DelayLine:
    """Delays `targets` [envs, joints] by each env's `seconds` [envs], up to `max_delay`.

    Attributes:
        past: [envs, control steps back, joints], the earlier targets, newest first.
        output: [substeps, envs, joints], what the servos hold on each physics step. `advance` fills it.
    """

    def __init__(
        self, targets: torch.Tensor, seconds: torch.Tensor, max_delay: float, timestep: float, substeps: int
    ) -> None:
        depth = int(max_delay / timestep) // substeps + 1
        self.past = targets[:, None].repeat(1, depth, 1)
        self.output = targets.repeat(substeps, 1, 1)
        self.advance = bind(_advance, targets.shape, targets.device, targets, seconds, timestep, self.past, self.output)


@wp.kernel
def _advance(
    targets: wp.array2d[float],
    seconds: wp.array[float],
    timestep: float,
    past: wp.array3d[float],
    output: wp.array3d[float],
) -> None:
    env, joint = wp.tid()
    delay, substeps = int(wp.round(seconds[env] / timestep)), output.shape[0]
    for substep in range(substeps):
        output[substep, env, joint] = targets[env, joint]
        if substep < delay:
            output[substep, env, joint] = past[env, (delay - substep - 1) // substeps, joint]
    for back in range(past.shape[1] - 1, 0, -1):
        past[env, back, joint] = past[env, back - 1, joint]
    past[env, 0, joint] = targets[env, joint]
