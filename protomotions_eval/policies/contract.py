"""What a policy expects of the env. The env is built from it, so a foreign checkpoint needs data, not code."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PlainSerializer, PositiveFloat, model_validator

from motion_lib.errors import InputError
from protomotions_eval.config import Config
from protomotions_eval.robot.robot import Robot

StateFunction = Annotated[
    Callable[[Any], torch.Tensor],
    PlainSerializer(lambda function: getattr(function, "__qualname__", type(function).__name__), when_used="json"),
]
"""A user's torch function of a `TrackingState`. Results record its name."""


class Term(Config):
    """One block of the observation. A plain string stands for the built-in term of that name."""

    name: str
    scale: float | tuple[float, ...] = 1.0
    clip: tuple[float, float] | None = None
    """Bounds on the value, before scaling."""
    history: int = Field(1, ge=1, le=1000)
    """This many values, oldest first. A new episode starts with copies of its first."""
    lookahead: int = Field(0, ge=0, le=1000)
    """The reference is read this many frames ahead. Past its end a clip holds its last frame."""
    function: StateFunction | None = None
    """Computes a term of your own: [envs, width]."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Contract(Config):
    """Per-joint values are in the order of `joint_names`. One number stands for all joints."""

    observations: tuple[Term, ...] = Field(min_length=1)
    joint_names: tuple[str, ...] | None = None
    """The order of joints in observations and actions. None: the robot's."""
    default_joint_pos: float | tuple[float, ...] = 0.0
    action_mode: Literal["default_offset", "reference_residual"] = "default_offset"
    """A servo's target is scale x action, added to the default pose or to the reference's joint angle."""
    action_scale: float | tuple[float, ...] = 1.0
    action_clip: PositiveFloat | None = None
    """A bound on the action's size, before scaling."""
    stiffness: NonNegativeFloat | tuple[NonNegativeFloat, ...] | None = None
    """N m / rad. None: the robot's."""
    damping: NonNegativeFloat | tuple[NonNegativeFloat, ...] | None = None
    """N m s / rad. None: the robot's."""
    anchor: str | None = None
    """The body that the anchor and `ref_base` terms describe. None: the robot's anchor."""
    control_fps: float = Field(50.0, ge=10, le=1000)

    def with_changes(self, **changes: Any) -> Self:
        return self.load(overrides=dict(self) | changes)


class JointMap:
    """A contract fitted to a robot. Arrays are [joints], in the policy's order unless named otherwise."""

    def __init__(self, contract: Contract, robot: Robot) -> None:
        names = contract.joint_names or robot.joint_names
        if sorted(names) != sorted(robot.joint_names):
            unknown = [name for name in names if name not in robot.joint_names]
            missing = [name for name in robot.joint_names if name not in names]
            raise InputError(
                f"the policy does not fit the robot: it drives {len(names)} joints and the robot has "
                f"{len(robot.joint_names)} (unknown: {', '.join(unknown) or 'none'}; "
                f"missing: {', '.join(missing) or 'none'}); use a policy trained for this robot"
            )
        self._contract = contract
        self.robot_joints = np.array([robot.joint_names.index(name) for name in names])
        self.default_pos = self._per_joint("default_joint_pos")
        self.action_scale = self._per_joint("action_scale")
        self.robot_stiffness, self.robot_damping = (
            None if getattr(contract, gain) is None else self._per_joint(gain)[np.argsort(self.robot_joints)]
            for gain in ("stiffness", "damping")
        )

    def _per_joint(self, field: str) -> np.ndarray:
        values, joints = np.array(getattr(self._contract, field)), len(self.robot_joints)
        if values.ndim and len(values) != joints:
            raise InputError(f"the policy's {field} has {len(values)} entries; give one for each of {joints} joints")
        return np.full(joints, values)
