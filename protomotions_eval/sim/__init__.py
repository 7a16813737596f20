"""Physics engines behind one protocol."""

import pkgutil
from typing import Literal

import mujoco
import torch
from pydantic import Field, PositiveInt

from motion_lib.errors import InputError
from protomotions_eval.config import Config
from protomotions_eval.runtime.kernels import open_device
from protomotions_eval.sim.simulator import Room, Simulator, Variability

MAX_ENVS = 262_144

# Imported on use: MuJoCo Warp alone takes seconds.
_ENGINES = {
    "mujoco": "protomotions_eval.sim.mujoco:MujocoSimulator",
    "warp": "protomotions_eval.sim.warp:WarpSimulator",
}


class SimConfig(Config):
    sim: Literal["mujoco", "warp"] | None = None
    """None: `warp` on a GPU, `mujoco` on a CPU."""
    device: str | None = Field(None, pattern=r"^(cpu|cuda(:\d+)?)$")
    """None: the GPU, if there is one and the simulator can use it."""
    num_envs: int | None = Field(None, gt=0, le=MAX_ENVS)
    """None: 8,192 on a GPU, 256 a thread on a CPU."""
    threads: PositiveInt | None = None
    """CPU threads for MuJoCo and the policy. None: as many as torch uses."""
    room: Room = Room()
    """Where MuJoCo Warp's buffers start. An episode that overflows them is redone in larger ones."""


def make_simulator(
    model: mujoco.MjModel,
    substeps: int,
    config: SimConfig,
    max_envs: int = MAX_ENVS,
    variability: Variability = Variability(),  # noqa: B008
) -> Simulator:
    device = choose_device(config)
    engine = pkgutil.resolve_name(_ENGINES[config.sim or ("warp" if device.type == "cuda" else "mujoco")])
    return engine(
        model, substeps, min(batch_size(config), max_envs), device, config.room, _threads(config), variability
    )


def batch_size(config: SimConfig) -> int:
    return config.num_envs or (8192 if choose_device(config).type == "cuda" else 256 * _threads(config))


def choose_device(config: SimConfig) -> torch.device:
    if config.sim == "mujoco" and config.device not in (None, "cpu"):
        raise InputError(f"the mujoco simulator runs on the CPU, not on {config.device}; use --sim warp")
    return open_device("cpu" if config.sim == "mujoco" else config.device)


def _threads(config: SimConfig) -> int:
    return config.threads or torch.get_num_threads()
