"""What training does to an episode besides the policy: start noise, pushes, sensor noise and other physics.

All of it is drawn from the episode's key and age, so it needs no generator and no state of its own.
"""

from typing import Annotated, Any

import torch
import warp as wp
from pydantic import AfterValidator, NonNegativeFloat, PositiveFloat

from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL
from protomotions_eval.config import Config
from protomotions_eval.runtime.kernels import pack
from protomotions_eval.sim.simulator import COM_SHIFT, FRICTION, MOTOR_STRENGTH, PAYLOAD

wp.set_module_options({"enable_backward": False})

# Each use of an episode's key has its own stream. The policy's noise takes the key as it is.
_START, _PUSH, SENSOR = 1, 2, 3


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower bound first")
    return bounds


_Range = Annotated[tuple[float, float], AfterValidator(_ordered)]
_Factor = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_ordered)]


class Variations(Config):
    """Draws are uniform. A single number x stands for -x to x. The defaults vary nothing."""

    start_joint_pos: NonNegativeFloat = 0.0
    """rad"""
    start_velocity: NonNegativeFloat = 0.0
    """m/s and rad/s on each axis of the root."""
    push_velocity: NonNegativeFloat = 0.0
    """m/s added to the root's x and y velocity by one push."""
    push_interval: PositiveFloat = 3.0
    """Mean seconds between pushes."""
    sensor_noise: dict[str, NonNegativeFloat] = {}  # noqa: RUF012
    """By observation term, in the term's unit."""
    friction: _Factor = (1.0, 1.0)
    """A factor on every surface's sliding friction."""
    payload: _Range = (0.0, 0.0)
    """kg added to the anchor body."""
    com_shift: NonNegativeFloat = 0.0
    """m on each axis of the anchor body's centre of mass."""
    motor_strength: _Factor = (1.0, 1.0)
    """A factor on every servo's stiffness and damping."""
    episode_seconds: PositiveFloat | None = None
    """An episode ends after this long. None: only with its clip or a fall."""

    @property
    def changes_physics(self) -> bool:
        fields = ("friction", "payload", "com_shift", "motor_strength")
        return any(getattr(self, field) != Variations.model_fields[field].default for field in fields)


@wp.struct
class Varier:
    varied: wp.array[bool]  # [envs]. The others are nominal.
    episode_keys: wp.array[int]
    start_joint_pos: float
    start_velocity: float
    push_velocity: float
    push_chance: float  # On each step.
    friction: wp.vec2
    payload: wp.vec2
    com_shift: float
    motor_strength: wp.vec2


def make_varier(variations: Variations, control_fps: float, varied: torch.Tensor, episode_keys: torch.Tensor) -> Any:
    numbers = {name: wp.vec2(value) if isinstance(value, tuple) else value for name, value in variations}
    push_chance = 1 / (variations.push_interval * control_fps)
    return pack(Varier, varied=varied, episode_keys=episode_keys, push_chance=push_chance, **numbers)


@wp.func
def stream(varier: Varier, env: int, use: int, counter: int) -> wp.uint32:
    return wp.rand_init(int(wp.rand_init(varier.episode_keys[env], use)), counter)


@wp.kernel
def vary_start(
    varier: Varier,
    selected: wp.array[bool],
    qpos: wp.array2d[float],
    qvel: wp.array2d[float],
    physics: wp.array2d[float],
) -> None:
    env = wp.tid()
    if not (selected[env] and varier.varied[env]):
        return
    rng = stream(varier, env, _START, 0)
    for i in range(ROOT_QPOS, qpos.shape[1]):
        qpos[env, i] = qpos[env, i] + varier.start_joint_pos * wp.randf(rng, -1.0, 1.0)
    for i in range(ROOT_QVEL):
        qvel[env, i] = qvel[env, i] + varier.start_velocity * wp.randf(rng, -1.0, 1.0)
    physics[env, FRICTION] = wp.randf(rng, varier.friction[0], varier.friction[1])
    physics[env, PAYLOAD] = wp.randf(rng, varier.payload[0], varier.payload[1])
    physics[env, MOTOR_STRENGTH] = wp.randf(rng, varier.motor_strength[0], varier.motor_strength[1])
    for axis in range(3):
        physics[env, COM_SHIFT + axis] = varier.com_shift * wp.randf(rng, -1.0, 1.0)


@wp.kernel
def push(varier: Varier, age: wp.array[int], qvel: wp.array2d[float]) -> None:
    env = wp.tid()
    rng = stream(varier, env, _PUSH, age[env])
    if varier.varied[env] and wp.randf(rng) < varier.push_chance:
        for axis in range(2):
            qvel[env, axis] = qvel[env, axis] + varier.push_velocity * wp.randf(rng, -1.0, 1.0)
