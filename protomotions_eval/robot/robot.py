"""A humanoid that can be simulated and scored."""

import copy
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import mujoco
import numpy as np

from motion_lib.errors import InputError
from motion_lib.skeleton import Skeleton
from protomotions_eval.config import Config


class RobotDescription(Config):
    model: Path
    """The MJCF, relative to the description: a floor, a free root, and hinges with one position servo each."""
    anchor: str
    """The body whose height and tilt say whether the robot has fallen."""
    imu_site: str
    """The site on the root at which `base_lin_vel` is measured."""
    tracked_bodies: tuple[str, ...]
    feet: tuple[str, ...]
    hands: tuple[str, ...]
    extra_bodies: tuple[str, ...] = ()
    """Sites that ProtoMotions' metrics count as bodies."""


class Robot(Skeleton):
    """`body_names` are the links, in the model's order, followed by the description's extra bodies."""

    def __init__(self, description_file: Path) -> None:
        self.description = RobotDescription.load(description_file)
        super().__init__(mujoco.MjModel.from_xml_path(str(description_file.parent / self.description.model)))
        self.body_names = self.link_names + self.description.extra_bodies

    def body_index(self, name: str) -> int:
        if name not in self.body_names:
            raise InputError(f"the robot has no body {name!r}; choose from {', '.join(self.body_names)}")
        return self.body_names.index(name)

    def body_indices(self, names: Sequence[str]) -> list[int]:
        return [self.body_index(name) for name in names]

    def with_gains(self, stiffness: np.ndarray | None, damping: np.ndarray | None) -> mujoco.MjModel:
        """A copy of the model with these servo gains, in the robot's joint order. None keeps the model's."""
        model = copy.copy(self.model)
        if stiffness is not None:
            model.actuator_gainprm[:, 0] = stiffness
            model.actuator_biasprm[:, 1] = -stiffness
        if damping is not None:
            model.actuator_biasprm[:, 2] = -damping
        return model


@cache
def g1() -> Robot:
    """The 29-dof Unitree G1 that ships in the package."""
    return Robot(Path(__file__).with_name("g1.yaml"))
