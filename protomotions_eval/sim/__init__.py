"""Physics engines behind one protocol, and the settings that choose among them."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from protomotions_eval.utils.config import Config

MAX_ENVS = 262_144


class Room(Config):
    """The sizes of MuJoCo Warp's contact and constraint buffers."""

    contacts: int = Field(35, gt=0, le=2048)
    """The mean number of contacts and candidate pairs per env. All envs share one pool of them."""
    constraints: int = Field(384, gt=0, le=8192)
    """The number of constraint rows per env. A standing G1 has 112, and one that lies on the floor can exceed 256."""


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
