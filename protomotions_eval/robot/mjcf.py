"""From a user's MJCF to what the env drives: a floor, a free root, and a position servo on each hinge, in order."""

from pathlib import Path

import mujoco
import numpy as np

from motion_lib.errors import InputError
from motion_lib.skeleton import ROOT_QPOS, Skeleton
from protomotions_eval.robot.description import RobotDescription
from protomotions_eval.robot.per_joint import per_joint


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
    """The stiffness, damping and torque limit that the model gives a joint. NaN where it gives none."""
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
