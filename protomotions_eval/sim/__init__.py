"""Physics engines behind one protocol."""

import pkgutil
from functools import partial
from typing import Any, Literal, Self

import mujoco
import torch
from pydantic import Field, PositiveInt, model_validator

from motion_lib.errors import InputError
from protomotions_eval.runtime.kernels import open_device
from protomotions_eval.sim.simulator import Room, Simulator, Variability
from protomotions_eval.utils.config import Config

MAX_ENVS = 262_144

# Engines are imported on use, because importing MuJoCo Warp alone takes seconds.
_ENGINES = {
    "mujoco": "protomotions_eval.sim.mujoco:MujocoSimulator",
    "warp": "protomotions_eval.sim.warp:WarpSimulator",
    "isaaclab": "protomotions_eval.sim.isaaclab:open_simulator",
}


class SimConfig(Config):
    """The choice of physics engine, device and batch size."""

    sim: Literal["mujoco", "warp", "isaaclab"] | None = None
    """The engine. None: `warp` on a GPU, `mujoco` on a CPU, `isaaclab` if there is an `isaac_scene`."""
    device: str | None = Field(None, pattern=r"^(cpu|cuda(:\d+)?)$")
    """The torch device. None: the GPU, if there is one and the simulator can use it."""
    num_envs: int | None = Field(None, gt=0, le=MAX_ENVS)
    """The number of parallel envs. None: 8,192 on a GPU, 256 a thread on a CPU."""
    threads: PositiveInt | None = None
    """CPU threads for MuJoCo and the policy. None: as many as torch uses."""
    room: Room = Room()
    """The initial sizes of MuJoCo Warp's buffers. An episode that overflows them is redone with larger ones."""
    isaac_physics: Literal["newton", "physx"] = "newton"
    """The back end of the scene that `isaaclab` builds. PhysX needs Isaac Sim."""
    isaac_scene: Any = Field(None, exclude=True)
    """A running `InteractiveScene` to evaluate in, with its device and its envs. None: `isaaclab` builds its own."""
    isaac_robot: str = "robot"
    """The robot's key in `isaac_scene`."""

    @model_validator(mode="after")
    def _check_isaac_keys(self) -> Self:
        scene = self.isaac_scene
        if scene is None:
            if self.isaac_physics != "newton" and self.sim != "isaaclab":
                raise ValueError("isaac_physics is for another simulator; set sim to isaaclab")
        elif not hasattr(scene, "articulations"):
            raise ValueError("isaac_scene must be an InteractiveScene, such as env.unwrapped.scene")
        elif self.sim not in (None, "isaaclab"):
            raise ValueError(f"isaac_scene cannot run on {self.sim}; remove one of the two")
        elif self.device is not None and not scene.device.startswith(self.device):
            raise ValueError(f"isaac_scene is on {scene.device}; remove device")
        elif (self.num_envs or 0) > scene.num_envs:
            raise ValueError(f"isaac_scene has only {scene.num_envs} envs; remove num_envs")
        return self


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
