"""Draws each episode's conditions and applies them.

Every draw is a hash of the episode's key and age, so there is no generator state. One key draws the same
quantile of each range in every mode, which pairs episodes across modes as well as across policies.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import warp as wp

from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL
from protomotions_eval.model.conditions import Ranges
from protomotions_eval.runtime.kernels import bind, floats, ints, pack
from protomotions_eval.sim.simulator import DELAY, PHYSICS

wp.set_module_options({"enable_backward": False})

FACTORS = (*PHYSICS, "start_joint_pos", "start_velocity", "push_velocity", "noise_scale")
"""The conditions that an episode draws. The list begins with the columns of `Simulator.physics`."""
_START_JOINT_POS, _START_VELOCITY, _PUSH_VELOCITY, _NOISE_SCALE = range(len(PHYSICS), len(FACTORS))

FACTOR_IDS = {
    "friction": 0,
    "motor_strength": 1,
    "payload": 2,
    "com_x": 3,
    "com_y": 4,
    "com_z": 5,
    "mass": 6,
    "action_delay": 7,
    "start_joint_pos": 8,
    "start_velocity": 9,
    "push_velocity": 10,
    "noise_scale": 11,
}
"""These key each factor's draw. A new factor takes the next unused id; renumbering would change stored scores."""

NOMINAL_RANGES = 0
"""The index of the set of ranges that varies nothing."""

# Each use of an episode's key has its own stream. The policy's noise takes the key as it is. Never renumber these.
_START, _PUSH, _SENSOR, _FACTOR, _NUDGE = 1, 2, 3, 4, 5


@wp.struct
class Randomizer:
    varied: wp.array[int]  # [envs], the row of the tables below that each env draws from.
    episode_keys: wp.array[int]  # [envs]
    factor_ids: wp.array[int]  # [factors]
    bounds: wp.array2d[wp.vec2]  # [ranges, factors]
    push_chances: wp.array[float]  # [ranges], the chance of a push on each control step.
    timestep: float  # Seconds of one physics step.


def make_randomizer(
    ranges: Sequence[Ranges], control_fps: float, timestep: float, varied: torch.Tensor, episode_keys: torch.Tensor
) -> Any:
    def bounds(row: Ranges, factor: str) -> tuple[float, float]:
        return (-row.com_shift, row.com_shift) if factor.startswith("com_") else getattr(row, factor)

    return pack(
        Randomizer,
        varied=varied,
        episode_keys=episode_keys,
        factor_ids=ints([FACTOR_IDS[factor] for factor in FACTORS], varied.device),
        bounds=floats([[bounds(row, factor) for factor in FACTORS] for row in ranges], varied.device),
        push_chances=floats([1 / (row.push_interval * control_fps) for row in ranges], varied.device),
        timestep=timestep,
    )


def drawn(randomizer: Any, row: int, episode_keys: torch.Tensor) -> dict[str, np.ndarray]:
    """Returns what the episodes with these keys draw from one set of ranges: an array [episodes] for each factor."""
    values = torch.empty(len(episode_keys), len(FACTORS), device=episode_keys.device)
    bind(_draw_all, values.shape, values.device, randomizer, row, episode_keys, values)()
    return dict(zip(FACTORS, values.cpu().numpy().T, strict=True))


@wp.func
def _stream(key: int, use: int, counter: int) -> wp.uint32:
    return wp.rand_init(int(wp.rand_init(key, use)), counter)


@wp.func
def _draw(randomizer: Randomizer, row: int, key: int, factor: int) -> float:
    rng = _stream(key, _FACTOR, randomizer.factor_ids[factor])
    bounds = randomizer.bounds[row, factor]
    value = wp.randf(rng, bounds[0], bounds[1])
    return wp.where(factor == DELAY, wp.round(value / randomizer.timestep) * randomizer.timestep, value)


@wp.func
def _condition(randomizer: Randomizer, env: int, factor: int) -> float:
    return _draw(randomizer, randomizer.varied[env], randomizer.episode_keys[env], factor)


@wp.func
def sensor_error(randomizer: Randomizer, env: int, age: int, sensor: int, size: float) -> float:
    rng = wp.rand_init(int(_stream(randomizer.episode_keys[env], _SENSOR, age)), sensor)
    return size * _condition(randomizer, env, _NOISE_SCALE) * wp.randf(rng, -1.0, 1.0)


@wp.kernel
def _draw_all(randomizer: Randomizer, row: int, episode_keys: wp.array[int], values: wp.array2d[float]) -> None:
    episode, factor = wp.tid()
    values[episode, factor] = _draw(randomizer, row, episode_keys[episode], factor)


@wp.kernel
def vary_start(
    randomizer: Randomizer,
    selected: wp.array[bool],
    nudges: wp.array[float],
    qpos: wp.array2d[float],
    qvel: wp.array2d[float],
    physics: wp.array2d[float],
) -> None:
    env = wp.tid()
    if not selected[env]:
        return
    if nudges[env] > 0.0:
        nudge_rng = _stream(randomizer.episode_keys[env], _NUDGE, 0)
        for i in range(ROOT_QPOS, qpos.shape[1]):
            qpos[env, i] = qpos[env, i] + nudges[env] * wp.randf(nudge_rng, -1.0, 1.0)
        nudges[env] = 0.0
    if randomizer.varied[env] == NOMINAL_RANGES:
        return
    rng = _stream(randomizer.episode_keys[env], _START, 0)
    angle, velocity = _condition(randomizer, env, _START_JOINT_POS), _condition(randomizer, env, _START_VELOCITY)
    for i in range(ROOT_QPOS, qpos.shape[1]):
        qpos[env, i] = qpos[env, i] + angle * wp.randf(rng, -1.0, 1.0)
    for i in range(ROOT_QVEL):
        qvel[env, i] = qvel[env, i] + velocity * wp.randf(rng, -1.0, 1.0)
    for factor in range(physics.shape[1]):
        physics[env, factor] = _condition(randomizer, env, factor)


@wp.kernel
def push(randomizer: Randomizer, age: wp.array[int], qvel: wp.array2d[float]) -> None:
    env = wp.tid()
    rng = _stream(randomizer.episode_keys[env], _PUSH, age[env])
    if randomizer.varied[env] != NOMINAL_RANGES and wp.randf(rng) < randomizer.push_chances[randomizer.varied[env]]:
        for axis in range(2):
            qvel[env, axis] = qvel[env, axis] + _condition(randomizer, env, _PUSH_VELOCITY) * wp.randf(rng, -1.0, 1.0)
