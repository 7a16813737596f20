"""Chooses and builds the physics engine that a `SimConfig` asks for."""

import pkgutil
from functools import partial

import mujoco
import torch

from motion_lib.errors import InputError
from protomotions_eval.runtime.kernels import open_device
from protomotions_eval.sim import MAX_ENVS, SimConfig
from protomotions_eval.sim.simulator import Simulator, Variability

# Engines are imported on use, because importing MuJoCo Warp alone takes seconds.
_ENGINES = {
    "mujoco": "protomotions_eval.sim.mujoco:MujocoSimulator",
    "warp": "protomotions_eval.sim.warp:WarpSimulator",
    "isaaclab": "protomotions_eval.sim.isaaclab:open_simulator",
}


def make_simulator(
    model: mujoco.MjModel,
    substeps: int,
    config: SimConfig,
    max_envs: int = MAX_ENVS,
    variability: Variability = Variability(),  # noqa: B008
) -> Simulator:
    device, name = choose_device(config), choose_engine(config)
    engine = pkgutil.resolve_name(_ENGINES[name])
    if name == "isaaclab":
        engine = partial(engine, physics=config.isaac_physics, scene=config.isaac_scene, robot=config.isaac_robot)
    batch = {"num_envs": min(batch_size(config), max_envs), "room": config.room, "threads": _threads(config)}
    return engine(model=model, substeps=substeps, device=device, variability=variability, **batch)


def batch_size(config: SimConfig) -> int:
    if config.isaac_scene is not None:
        return config.num_envs or config.isaac_scene.num_envs
    return config.num_envs or (8192 if choose_device(config).type == "cuda" else 256 * _threads(config))


def choose_engine(config: SimConfig) -> str:
    if config.isaac_scene is not None:
        return "isaaclab"
    return config.sim or ("warp" if choose_device(config).type == "cuda" else "mujoco")


def choose_device(config: SimConfig) -> torch.device:
    if config.isaac_scene is not None:
        return open_device(config.isaac_scene.device)
    if config.sim == "mujoco" and config.device not in (None, "cpu"):
        raise InputError(f"the mujoco simulator runs on the CPU, not on {config.device}; use --sim warp")
    return open_device("cpu" if config.sim == "mujoco" else config.device)


def _threads(config: SimConfig) -> int:
    return config.threads or torch.get_num_threads()
