"""The contract: what a policy expects of the env. The env is built from it, so other checkpoints need no new code."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from motion_lib import JointOrder
from motion_lib.errors import InputError
from protomotions_eval.model.mjcf import NonNegativePerJoint, PerJoint, per_joint
from protomotions_eval.model.robot import Robot
from protomotions_eval.utils.config import Config, StateFunction


class Term(Config):
    """One block of the observation. A plain string stands for the built-in term of that name."""

    name: str
    elements: tuple[NonNegativeInt, ...] | None = Field(None, min_length=1)
    """The elements to keep, in this order. None: all."""
    scale: float | tuple[float, ...] = 1.0
    clip: tuple[float, float] | None = None
    """Bounds on the value, before scaling."""
    history: int = Field(1, ge=1, le=1000)
    """The number of values, the current one included."""
    history_order: Literal["oldest_first", "current_first"] = "oldest_first"
    """`current_first`: the current value, then the earlier ones from the oldest on."""
    history_start: Literal["copies", "zeros"] = "copies"
    """The values that fill the history when an episode starts: copies of the first value, or zeros."""
    lookahead: int = Field(0, ge=0, le=1000)
    """The reference is read this many frames ahead. Past its end a clip holds its last frame."""
    function: StateFunction | None = None
    """A function that computes a custom term [envs, width] from a `TrackingState`."""
    terms: tuple["Term", ...] = ()
    """Makes this a group: these terms, side by side, share one history that is laid out step by step."""

    @property
    def members(self) -> tuple["Term", ...]:
        return self.terms or (self,)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if self.clip is not None and self.clip[0] > self.clip[1]:
            raise ValueError("clip must be [low, high]")
        if any(term.terms or term.history > 1 for term in self.terms):
            raise ValueError("a term in a group can have no history or terms of its own; set history on the group")
        if self.terms and (self.elements or self.clip or self.lookahead or self.function or self.scale != 1):
            raise ValueError("a group takes only the history settings; set the others on its terms")
        return self


class Contract(Config):
    """A policy's observations, joint order, action mapping, servo gains and control rate.

    A per-joint value is one number, a list in the order of `joint_names`, or a mapping from regular expressions on
    joint names to numbers, in which the first match counts.
    """

    observations: tuple[Term, ...] = Field(min_length=1)
    joint_names: tuple[str, ...] | JointOrder | None = None
    """The order of joints in observations and actions: their names, `mujoco` or `isaac`. None: the robot's."""
    default_joint_pos: PerJoint = 0.0
    action_mode: Literal["default_offset", "reference_residual"] = "default_offset"
    """A servo's target is scale x action, added to the default pose or to the reference's joint angle."""
    action_scale: PerJoint = 1.0
    action_clip: PositiveFloat | None = None
    """A bound on the action's size, before scaling."""
    stiffness: NonNegativePerJoint | None = None
    """The servos' stiffness in N m / rad. None: the robot's."""
    damping: NonNegativePerJoint | None = None
    """The servos' damping in N m s / rad. None: the robot's."""
    anchor: str | None = None
    """The body that the anchor and `ref_base` terms describe. None: the robot's anchor."""
    control_fps: float = Field(50.0, ge=10, le=1000)
    activation: str | None = None
    """The activation function between the layers of an rsl_rl checkpoint, which does not store it."""

    @property
    def terms(self) -> list[Term]:
        """The observation's terms in order, with each group replaced by its members."""
        return [term for block in self.observations for term in block.members]

    def with_changes(self, **changes: Any) -> Self:
        return self.load(overrides=dict(self) | changes)


class JointMap:
    """A contract's per-joint values for a robot. Arrays are in the policy's joint order, but gains in the robot's."""

    def __init__(self, contract: Contract, robot: Robot) -> None:
        order = contract.joint_names or "mujoco"
        names = robot.joints_in(order) if isinstance(order, str) else order
        if sorted(names) != sorted(robot.joint_names):
            unknown = [name for name in names if name not in robot.joint_names]
            missing = [name for name in robot.joint_names if name not in names]
            raise InputError(
                f"the policy does not fit the robot: it drives {len(names)} joints and the robot has "
                f"{len(robot.joint_names)} (unknown: {', '.join(unknown) or 'none'}; "
                f"missing: {', '.join(missing) or 'none'}); use a policy trained for this robot"
            )
        self.robot_joints = np.array([robot.joint_names.index(name) for name in names])
        self.default_pos = per_joint("default_joint_pos", contract.default_joint_pos, names, 0)
        self.action_scale = per_joint("action_scale", contract.action_scale, names, 1)
        own_gains = {"stiffness": robot.model.actuator_gainprm[:, 0], "damping": -robot.model.actuator_biasprm[:, 2]}
        self.robot_stiffness, self.robot_damping = (
            per_joint(gain, getattr(contract, gain), names, own[self.robot_joints])[np.argsort(self.robot_joints)]
            for gain, own in own_gains.items()
        )
