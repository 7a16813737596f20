"""A task is a scene, a robot and a goal, each of which can be swapped. The policy is no part of it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from motion_lib.errors import InputError
from protomotions_eval.env.state import TrackingState
from protomotions_eval.policies.chunks import ChunkPolicy
from protomotions_eval.robot.per_joint import PerJoint, per_joint
from protomotions_eval.robot.robot import Robot, g1
from protomotions_eval.tasks.protocol import FPS
from protomotions_eval.tasks.scene import Scene, Vector, prop_index

MAX_SECONDS = 120.0


class World(NamedTuple):
    """The true state of some envs, for goals and scripted experts. Positions are [envs, 3], in the world's frame."""

    state: TrackingState
    """Its reference is the frame that the robot followed last."""
    prop_pos: torch.Tensor
    """[envs, props, 3]"""
    robot: Robot
    prop_names: Sequence[str]

    def body(self, name: str) -> torch.Tensor:
        return self.state.body_pos[:, self.robot.body_index(name)]

    def ref_body(self, name: str) -> torch.Tensor:
        return self.state.ref_body_pos[:, self.robot.body_index(name)]

    def prop(self, name: str) -> torch.Tensor:
        return self.prop_pos[:, prop_index(self.prop_names, name)]


class Goal(NamedTuple):
    """The success rule. It holds only while the robot is upright."""

    distance: Callable[[World], torch.Tensor]
    """[envs], the metres that are left to go: zero or less at the goal. It must treat each env on its own."""
    hold_seconds: float = 0.0
    """How long the robot must stay there without a break."""


class HeadCamera(NamedTuple):
    body: str = "torso_link"
    position: Vector = (0.07, 0.0, 0.43)
    """In the body's frame. The camera looks along the body's x axis."""
    pitch: float = 48.0
    """Degrees downwards."""
    fovy: float = 96.0
    """The vertical field of view, in degrees."""


_G1_STANCE = {
    ".*_hip_pitch_joint": -0.3,
    ".*_knee_joint": 0.64,
    ".*_ankle_pitch_joint": -0.34,
    ".*_shoulder_pitch_joint": 0.2,
    "left_shoulder_roll_joint": 0.25,
    "right_shoulder_roll_joint": -0.25,
    ".*_elbow_joint": 0.9,
}


@dataclass(frozen=True)
class Embodiment:
    """The robot, its camera and its first pose. The defaults are the G1's."""

    robot: Robot = field(default_factory=g1)
    camera: HeadCamera = field(default_factory=HeadCamera)
    root_height: float = 0.76
    joint_pos: PerJoint = field(default_factory=_G1_STANCE.copy)
    upright_height: float = 0.45
    """Metres. The root must be this high for a success."""
    fallen_height: float = 0.3
    """Metres. A root below this has fallen."""

    @cached_property
    def start_qpos(self) -> np.ndarray:
        angles = per_joint("joint_pos", self.joint_pos, self.robot.joint_names, 0)
        return np.concatenate([[0, 0, self.root_height, 1, 0, 0, 0], angles])


@dataclass(frozen=True)
class Task:
    name: str
    """Part of every episode's seed."""
    instruction: str
    scene: Scene
    goal: Goal
    seconds: float
    """An episode times out after this long."""
    embodiment: Embodiment = field(default_factory=Embodiment)
    expert: Callable[["Task"], ChunkPolicy] | None = None
    """Makes a scripted policy that solves the task."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise InputError(f"a task cannot be called {self.name!r}; use letters, digits, dots and dashes")
        if not 1 / FPS <= self.seconds <= MAX_SECONDS:
            raise InputError(f"task {self.name} lasts {self.seconds:g} s; give it {1 / FPS:g} to {MAX_SECONDS:g}")

    @property
    def steps(self) -> int:
        return round(self.seconds * FPS)
