"""What an MJCF file does not say about a humanoid."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat

from protomotions_eval.config import Config, OneOrMoreNames
from protomotions_eval.robot.per_joint import NonNegativePerJoint

_Bodies = Annotated[tuple[str, ...], OneOrMoreNames]


class RobotDescription(Config):
    model: Path | None = None
    """The MJCF, relative to the description. None: the `.xml` file of the description's name."""
    anchor: str
    """The body whose height and tilt say whether the robot has fallen."""
    imu_site: str | None = None
    """The site on the root at which `base_lin_vel` is measured. None: the root's origin."""
    tracked_bodies: _Bodies = Field(min_length=1)
    feet: _Bodies = Field(min_length=1)
    hands: _Bodies = ()
    extra_bodies: _Bodies = ()
    """Sites that ProtoMotions' metrics count as bodies."""
    stiffness: NonNegativePerJoint | None = None
    """N m / rad. None: that of the model's position servos."""
    damping: NonNegativePerJoint | None = None
    """N m s / rad. None: that of the model's position servos."""
    effort_limit: NonNegativePerJoint | None = None
    """N m. None: the model's."""
    timestep: PositiveFloat | None = None
    """Of the physics, in seconds. None: the model's."""
