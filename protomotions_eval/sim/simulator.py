"""What the env asks of a physics engine."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, Self

import mujoco
import torch
import warp as wp
from pydantic import Field

from protomotions_eval.config import Config
from protomotions_eval.runtime.kernels import bind, floats
from protomotions_eval.runtime.state import State, Stateful

wp.set_module_options({"enable_backward": False})

# The bits of `Simulator.faults`.
NON_FINITE = 1
"""The world met NaN or blew up."""
CONSTRAINT_OVERFLOW = 2
"""The world had more constraints than room, and lost some."""
CONTACT_OVERFLOW = 4
"""The pool of contacts that all worlds share was full, so any of them may have lost some."""
OVERFLOW = CONSTRAINT_OVERFLOW | CONTACT_OVERFLOW

_MAX_INPUT = 1e10  # MuJoCo's mjMAXVAL.
_MAX_STATE = 1e6  # From about 1e7 rad/s MuJoCo Warp's solver stands still, and such a world would never reach NaN.


class Room(Config):
    contacts: int = Field(35, gt=0, le=2048)
    """Contacts and candidate pairs per env, on average: the pool is shared."""
    constraints: int = Field(256, gt=0, le=8192)
    """Constraint rows of each env."""


class Simulator(Stateful):
    """`num_envs` independent worlds, each one robot on a floor. Tensors are float32, in MuJoCo's layout.

    Attributes:
        qpos: [envs, 7 + joints], root position, root quaternion (wxyz) and joint angles.
        qvel: [envs, 6 + joints], root linear (world frame) and angular (root frame) velocity, and joint speeds.
        targets: [envs, joints], the servos' target angles.
        warmstart: [envs, 6 + joints], the solver's first guess: all that a world remembers of its contacts.
        faults: int32 [envs], bits that stay set until the env is reset.
    """

    name: ClassVar[str]
    repeatable: bool = True
    """Whether a world's trajectory depends, to the bit, on nothing but its own state and targets."""

    def __init__(
        self, model: mujoco.MjModel, substeps: int, num_envs: int, device: torch.device, room: Room, threads: int
    ) -> None:
        self.model = model
        self.substeps = substeps
        self.device = device
        self.threads = threads
        self._load_model()
        self._allocate(num_envs, room)

    def resized(self, num_envs: int, room: Room) -> Self:
        """Another batch of worlds with the same model."""
        other = copy.copy(self)
        other._allocate(num_envs, room)
        return other

    def step(self) -> None:
        """One control step. A world that is not finite is flagged and stood up, so that it cannot spoil others."""
        self._quarantine()
        self.advance()
        self._quarantine()

    def reset(self, mask: torch.Tensor, qpos: torch.Tensor, qvel: torch.Tensor) -> None:
        """Moves the envs where `mask` [envs] is set to their rows of `qpos` and `qvel`, with no memory of the past."""
        rows = mask[:, None]
        torch.where(rows, qpos, self.qpos, out=self.qpos)
        torch.where(rows, qvel, self.qvel, out=self.qvel)
        self.warmstart.masked_fill_(rows, 0)
        self.faults.masked_fill_(mask, 0)

    def flush_contact_cache(self) -> None:
        """Forgets every world's contacts, so that the next step depends on pose, velocity and targets alone."""
        self.warmstart.zero_()

    def live_state(self) -> State:
        return {name: getattr(self, name) for name in ("qpos", "qvel", "targets", "warmstart", "faults")}

    @abstractmethod
    def advance(self) -> None:
        """The engine's own work: `substeps` physics steps on the tensors, in place, adding to `faults`."""

    @abstractmethod
    def _load_model(self) -> None:
        """Prepares what batches of every size share."""

    def _allocate(self, num_envs: int, room: Room) -> None:
        self.num_envs, self.room = num_envs, room
        rest_qpos = floats(self.model.qpos0, self.device)
        self.qpos = rest_qpos.repeat(num_envs, 1)
        self.qvel = rest_qpos.new_zeros(num_envs, self.model.nv)
        self.targets = rest_qpos.new_zeros(num_envs, self.model.nu)
        self.warmstart = torch.zeros_like(self.qvel)
        self.faults = torch.zeros(num_envs, dtype=torch.int32, device=self.device)
        self._quarantine: Callable[[], None] = bind(
            _quarantine,
            num_envs,
            self.device,
            rest_qpos,
            self.qpos,
            self.qvel,
            self.targets,
            self.warmstart,
            self.faults,
        )


@wp.func
def _is_below(values: wp.array2d[float], env: int, bound: float) -> bool:
    total = float(0.0)
    for i in range(values.shape[1]):
        total += wp.abs(values[env, i])
    return total < bound  # False for NaN too.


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
    sound_state = _is_below(qpos, env, _MAX_STATE) and _is_below(qvel, env, _MAX_STATE)
    if sound_state and _is_below(targets, env, _MAX_INPUT) and _is_below(warmstart, env, _MAX_INPUT):
        return
    faults[env] = faults[env] | NON_FINITE
    for i in range(rest_qpos.shape[0]):
        qpos[env, i] = rest_qpos[i]
    _clear_row(qvel, env)
    _clear_row(targets, env)
    _clear_row(warmstart, env)
