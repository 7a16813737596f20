"""Builds the simulated model from a robot's description and its MJCF."""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated

import mujoco
import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, NonNegativeFloat, PositiveFloat

from motion_lib.errors import InputError
from motion_lib.skeleton import ROOT_QPOS, Skeleton
from protomotions_eval.utils.config import Config, OneOrMoreNames

PerJoint = float | tuple[float, ...] | dict[str, float]
"""One number for all joints, a list, or regular expressions on joint names, of which the first match counts."""
NonNegativePerJoint = NonNegativeFloat | tuple[NonNegativeFloat, ...] | dict[str, NonNegativeFloat]

_Bodies = Annotated[tuple[str, ...], OneOrMoreNames]

_ROUND = (mujoco.mjtGeom.mjGEOM_SPHERE, mujoco.mjtGeom.mjGEOM_CAPSULE)


def per_joint(setting: str, value: PerJoint | None, joint_names: Sequence[str], default: ArrayLike) -> np.ndarray:
    """Expands a `PerJoint` setting to an array [joints]. A joint that gets no value keeps `default`."""
    joints = len(joint_names)
    if isinstance(value, tuple) and len(value) != joints:
        raise InputError(f"{setting} has {len(value)} entries; give one for each of {joints} joints")
    if not isinstance(value, dict):
        return np.full(joints, default if value is None else value, float)
    values = np.full(joints, default, float)
    for pattern, number in reversed(value.items()):
        try:
            matched = [re.fullmatch(pattern, name) is not None for name in joint_names]
        except re.error as error:
            raise InputError(f"{setting}: {pattern!r} is no regular expression ({error}); write .* for any") from None
        if not any(matched):
            raise InputError(f"{setting}: {pattern!r} matches no joint; choose from {', '.join(joint_names)}")
        values[matched] = number
    return values


class RobotDescription(Config):
    model: Path | None = None
    """The MJCF, relative to the description. None: the `.xml` file of the description's name."""
    anchor: str
    """The body whose height and tilt decide whether the robot has fallen."""
    imu_site: str | None = None
    """The site on the root at which `base_lin_vel` is measured. None: the root's origin."""
    tracked_bodies: _Bodies = Field(min_length=1)
    feet: _Bodies = Field(min_length=1)
    hands: _Bodies = ()
    extra_bodies: _Bodies = ()
    """Sites that ProtoMotions' metrics count as bodies."""
    stiffness: NonNegativePerJoint | None = None
    """The servos' stiffness in N m / rad. None: that of the model's position servos."""
    damping: NonNegativePerJoint | None = None
    """The servos' damping in N m s / rad. None: that of the model's position servos."""
    effort_limit: NonNegativePerJoint | None = None
    """The servos' torque limit in N m. None: the model's."""
    timestep: PositiveFloat | None = None
    """The physics timestep in seconds. None: the model's."""


def build_spec(file: Path, description: RobotDescription) -> mujoco.MjSpec:
    if not file.is_file():
        raise InputError("no such file; name the MJCF under `model` in the description")
    try:
        spec = mujoco.MjSpec.from_file(str(file))
        model = spec.compile()
    except ValueError as error:
        raise InputError(f"MuJoCo cannot load it: {' '.join(str(error).split())}") from None
    _check_tree(model)
    if mujoco.mjtGeom.mjGEOM_PLANE not in model.geom_type[model.geom_bodyid == 0]:
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 0.05], contype=1, conaffinity=1)
    if description.timestep is not None:
        spec.option.timestep = description.timestep
    _replace_actuators(spec, model, description)
    return spec


def _check_tree(model: mujoco.MjModel) -> None:
    if model.njnt < 2 or model.jnt_type[0] != mujoco.mjtJoint.mjJNT_FREE or (model.body_rootid[1:] != 1).any():
        raise InputError("it must hold one jointed robot with a <freejoint/> on its root, and no other body")
    for joint in map(model.joint, range(1, model.njnt)):
        alone = model.body_jntnum[joint.bodyid] == 1
        if not (joint.name and joint.type == mujoco.mjtJoint.mjJNT_HINGE and alone) or joint.pos.any():
            raise InputError(f"joint {joint.name or joint.id!r} must be a named hinge, alone at its body's origin")
    if model.qpos0[ROOT_QPOS:].any():
        raise InputError("a joint has a `ref` angle; turn its body instead")


def _replace_actuators(spec: mujoco.MjSpec, model: mujoco.MjModel, description: RobotDescription) -> None:
    names = Skeleton(model).joint_names
    found = np.array([_drive(model, joint) for joint in range(1, model.njnt)]).T
    settings = []
    for key, default in zip(("stiffness", "damping", "effort_limit"), found, strict=True):
        settings.append(values := per_joint(key, getattr(description, key), names, default))
        if np.isnan(values).any():
            raise InputError(f"it gives {names[np.isnan(values).argmax()]} no {key}; state {key} in the description")

    for element in [*spec.actuators, *spec.keys, *spec.sensors]:  # Keyframes and sensors can refer to actuators.
        spec.delete(element)
    for name, stiffness, damping, limit in zip(names, *settings, strict=True):
        servo = spec.add_actuator(target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT, gear=[1, 0, 0, 0, 0, 0])
        servo.set_to_position(kp=stiffness, kv=damping)
        servo.ctrllimited, servo.forcelimited, servo.forcerange = False, True, [-limit, limit]
    if description.effort_limit is not None:
        for joint in spec.joints:
            joint.actfrclimited = False
    # Euler would apply the servos' damping explicitly, which is unstable on light links.
    if spec.option.integrator == mujoco.mjtIntegrator.mjINT_EULER:
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST


def _drive(model: mujoco.MjModel, joint: int) -> tuple[float, float, float]:
    """Returns the stiffness, damping and torque limit that the model gives a joint, each NaN if it gives none."""
    stiffness = damping = np.nan
    limits = [model.jnt_actfrcrange[joint, 1]] if model.jnt_actfrclimited[joint] else []
    on_joint = (model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT) & (model.actuator_trnid[:, 0] == joint)
    for actuator in map(model.actuator, np.flatnonzero(on_joint)):
        gear, gain = abs(actuator.gear[0]), actuator.gainprm[0]
        if actuator.forcelimited:
            limits.append(actuator.forcerange[1] * gear)
        if actuator.biastype == mujoco.mjtBias.mjBIAS_NONE and actuator.ctrllimited:
            limits.append(actuator.ctrlrange[1] * gain * gear)
        elif actuator.biasprm[1] == -gain and gear == 1:
            stiffness, damping = gain, -actuator.biasprm[2]
    return stiffness, damping, min(limits, default=np.nan)


def colliding_geoms(model: mujoco.MjModel) -> np.ndarray:
    """Returns a mask [geoms] of the geoms that collide, through their contact masks or in an explicit pair."""
    collides = (model.geom_contype | model.geom_conaffinity) != 0
    collides[np.r_[model.pair_geom1, model.pair_geom2]] = True
    return collides


def sole_spheres(model: mujoco.MjModel, feet: Sequence[str]) -> np.ndarray:
    """Returns [feet, spheres, 4]: centre in the foot's frame, and radius. A foot with fewer spheres repeats some."""
    soles = [_spheres(model, foot) for foot in feet]
    return np.stack([np.resize(sole, (max(map(len, soles)), 4)) for sole in soles])


def _spheres(model: mujoco.MjModel, foot: str) -> list[list[float]]:
    """Returns a sphere for each end of a capsule, and for each corner of the bounding box of any other shape."""
    spheres = []
    for geom in np.flatnonzero(colliding_geoms(model) & (model.geom_bodyid == model.body(foot).id)):
        if mujoco.mjtGeom(model.geom_type[geom]) in _ROUND:
            radius, half_length, _ = model.geom_size[geom]
            points = np.array([[0, 0, -half_length], [0, 0, half_length]])
        else:
            centre, half_size = model.geom_aabb[geom].reshape(2, 3)
            radius, points = 0, centre + half_size * list(product((-1, 1), repeat=3))
        for point in points:
            turned = np.empty(3)
            mujoco.mju_rotVecQuat(turned, point, model.geom_quat[geom])
            spheres.append([*(model.geom_pos[geom] + turned), radius])
    if not spheres:
        raise InputError(f"the foot {foot!r} has no geom that collides; name the bodies that carry the soles")
    return spheres
