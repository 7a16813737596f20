"""What a camera task consists of: its modes, scene, goal and embodiment."""

import hashlib
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import metadata
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from motion_lib.errors import InputError
from protomotions_eval.model.mjcf import PerJoint, per_joint
from protomotions_eval.model.robot import Robot, g1
from protomotions_eval.model.state import TrackingState
from protomotions_eval.tasks.config import TaskMode
from protomotions_eval.tasks.protocol import FPS

Vector = tuple[float, float, float]

PARKED = (0.0, 0.0, -3.0)
"""The position, under the floor, of a prop that an episode does not use."""

MAX_SECONDS = 120.0


_G1_STANCE = {
    ".*_hip_pitch_joint": -0.3,
    ".*_knee_joint": 0.64,
    ".*_ankle_pitch_joint": -0.34,
    ".*_shoulder_pitch_joint": 0.2,
    "left_shoulder_roll_joint": 0.25,
    "right_shoulder_roll_joint": -0.25,
    ".*_elbow_joint": 0.9,
}

ENTRY_POINTS = "protomotions_eval.tasks"
_BUILT_IN = {"touch": "protomotions_eval.tasks.touch:TOUCH", "navigate": "protomotions_eval.tasks.navigate:NAVIGATE"}


class Look(NamedTuple):
    """The shape and colour of a prop."""

    shape: Literal["sphere", "box", "capsule", "cylinder", "ellipsoid"]
    size: tuple[float, ...]
    """MuJoCo's radii and half lengths, in metres."""
    colour: Vector


class Prop(NamedTuple):
    """An object in the scene, which stays where it is put."""

    looks: dict[str, Look]
    """Its looks by name. The first is the usual one, and a restyled episode draws one of the others."""
    solid: bool = False
    """Whether the robot collides with it, always in its first look."""


class Floor(NamedTuple):
    """A tiled floor."""

    colour: Vector
    tile: float
    """The width of a tile, in metres."""


_FLOORS = {
    "grey": Floor((0.62, 0.62, 0.64), 0.5),
    "wood": Floor((0.66, 0.5, 0.34), 0.2),
    "slate": Floor((0.4, 0.47, 0.58), 1.0),
}


@dataclass(frozen=True)
class Scene:
    """The props and floors of a task, and how an episode places them."""

    props: dict[str, Prop]
    arrange: Callable[["Stage"], None]
    """Places the props of one episode."""
    floors: dict[str, Floor] = field(default_factory=_FLOORS.copy)
    """The floors by name. The first is the usual one, and a restyled episode draws one of the others."""


def prop_index(names: Sequence[str], name: str) -> int:
    if name not in names:
        raise InputError(f"the scene has no prop {name!r}; choose from {', '.join(names)}")
    return names.index(name)


class Stage:
    """One episode's scene, in which `Scene.arrange` places the props.

    A draw follows from the episode's seed and the draw's name alone, so it is the same quantile in every mode.

    Attributes:
        draws: What is logged as the episode's conditions.
        places, headings, looks: Those of each prop, in the scene's order.
        floor: An index of the scene's floors.
    """

    def __init__(self, scene: Scene, mode: TaskMode, seed: int) -> None:
        self.mode = mode
        self._scene, self._seed = scene, seed
        self.draws: dict[str, float | str] = {}
        self.places: list[Sequence[float]] = [PARKED] * len(scene.props)
        self.headings, self.looks = [0.0] * len(scene.props), [0] * len(scene.props)
        self.floor = self._style("floor", list(scene.floors))
        scene.arrange(self)

    def quantile(self, name: str) -> float:
        """Returns the draw of this name, from 0 to 1, without logging it."""
        return int.from_bytes(hashlib.sha256(f"{self._seed}|{name}".encode()).digest()[:6]) / 2**48

    def uniform(self, name: str, low: float, high: float) -> float:
        """Draws from a placement range, which the mode may widen, and logs the draw."""
        self.draws[name] = value = (low + high) / 2 + (self.quantile(name) - 0.5) * (high - low) * self.mode.spread
        return value

    def put(self, prop: str, position: Sequence[float], heading: float = 0.0) -> None:
        """Puts a prop's centre at x, y and z, turned about z."""
        index = prop_index(list(self._scene.props), prop)
        if len(position) != 3:
            raise InputError(f"the scene puts {prop} at {len(position)} coordinates; give x, y and z")
        self.places[index], self.headings[index] = position, heading
        self.looks[index] = self._style(prop, list(self._scene.props[prop].looks))

    def _style(self, thing: str, looks: list[str]) -> int:
        if not self.mode.restyle or len(looks) == 1:
            return 0
        index = 1 + int(self.quantile(f"{thing}_look") * (len(looks) - 1))
        self.draws[f"{thing}_look"] = looks[index]
        return index


class World(NamedTuple):
    """The true state of some envs, for goals and scripted experts. Positions are [envs, 3], in the world's frame."""

    state: TrackingState
    """The robots. Each one's reference is the frame that it followed last."""
    prop_pos: torch.Tensor
    """[envs, props, 3], the props' positions."""
    robot: Robot
    prop_names: Sequence[str]

    def body(self, name: str) -> torch.Tensor:
        return self.state.body_pos[:, self.robot.body_index(name)]

    def ref_body(self, name: str) -> torch.Tensor:
        return self.state.ref_body_pos[:, self.robot.body_index(name)]

    def prop(self, name: str) -> torch.Tensor:
        return self.prop_pos[:, prop_index(self.prop_names, name)]


class Goal(NamedTuple):
    """A task's success condition. It can be met only while the robot is upright."""

    distance: Callable[[World], torch.Tensor]
    """[envs], the metres that are left to go: zero or less at the goal. It must treat each env on its own."""
    hold_seconds: float = 0.0
    """How long the robot must stay there without a break."""


class HeadCamera(NamedTuple):
    """The camera through which a policy sees, fixed to one of the robot's bodies."""

    body: str = "torso_link"
    position: Vector = (0.07, 0.0, 0.43)
    """The position in the body's frame. The camera looks along the body's x axis."""
    pitch: float = 48.0
    """The tilt downwards, in degrees."""
    fovy: float = 96.0
    """The vertical field of view, in degrees."""


@dataclass(frozen=True)
class Embodiment:
    """The robot, its camera and its first pose. The defaults are the G1's."""

    robot: Robot = field(default_factory=g1)
    camera: HeadCamera = field(default_factory=HeadCamera)
    root_height: float = 0.76
    joint_pos: PerJoint = field(default_factory=_G1_STANCE.copy)
    upright_height: float = 0.45
    """The least height of the root for a success, in metres."""
    fallen_height: float = 0.3
    """The height of the root below which the robot has fallen, in metres."""

    @cached_property
    def start_qpos(self) -> np.ndarray:
        angles = per_joint("joint_pos", self.joint_pos, self.robot.joint_names, 0)
        return np.concatenate([[0, 0, self.root_height, 1, 0, 0, 0], angles])


@dataclass(frozen=True)
class Task:
    """A camera task: a scene, a goal and an embodiment."""

    name: str
    """The task's name, which is part of every episode's seed."""
    instruction: str
    scene: Scene
    goal: Goal
    seconds: float
    """An episode times out after this long."""
    embodiment: Embodiment = field(default_factory=Embodiment)
    expert: Callable[["Task"], Any] | None = None
    """Makes a scripted `ChunkPolicy` that solves the task."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise InputError(f"a task cannot be called {self.name!r}; use letters, digits, dots and dashes")
        if not 1 / FPS <= self.seconds <= MAX_SECONDS:
            raise InputError(f"task {self.name} lasts {self.seconds:g} s; give it {1 / FPS:g} to {MAX_SECONDS:g}")

    @property
    def steps(self) -> int:
        return round(self.seconds * FPS)


def load_task(name: str) -> Task:
    """Returns a built-in task, or one that a package lists under the entry point group `protomotions_eval.tasks`."""
    known = {point.name: point.value for point in metadata.entry_points(group=ENTRY_POINTS)} | _BUILT_IN
    if name not in known:
        raise InputError(f"unknown task {name!r}; choose from {', '.join(sorted(known))}")
    task = pkgutil.resolve_name(known[name])
    if not isinstance(task, Task):
        raise InputError(f"the entry point of task {name!r} must name a Task, and {known[name]} is none")
    return task
