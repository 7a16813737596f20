"""Converts a compiled model to the USD files that Isaac Lab spawns, by way of MJCF, which the converter reads."""

from itertools import combinations
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
import usdex.core
from mujoco_usd_converter import Converter

from motion_lib.errors import InputError
from protomotions_eval.model.mjcf import colliding_geoms

_SHAPES = [getattr(mujoco.mjtGeom, f"mjGEOM_{it}") for it in ("PLANE", "SPHERE", "CAPSULE", "CYLINDER", "BOX", "MESH")]
_GEOM_FIELDS = ("type", "size", "pos", "quat", "friction", "condim", "priority", "solmix", "solref", "solimp", "margin")
_HARMLESS_FLAGS = int(mujoco.mjtDisableBit.mjDSBL_EULERDAMP)  # Robots never run on Euler's integrator.


def link_name(body: int) -> str:
    """Names a link by its index, since USD allows fewer characters in names than MJCF."""
    return f"link{body}"


def joint_name(joint: int) -> str:
    return f"joint{joint}"


def check_model(model: mujoco.MjModel) -> None:
    """Raises `InputError` if the model has features that the conversion to USD would lose."""
    options, solid = model.opt, colliding_geoms(model)
    features = {
        "props": model.nmocap,
        "tendons": model.ntendon,
        "equality constraints": model.neq,
        "contact pairs": model.npair,
        "ellipsoids or height fields": not np.isin(model.geom_type[solid], [int(it) for it in _SHAPES]).all(),
        "air density or viscosity": options.density or options.viscosity,
        "option flags": options.disableflags & ~_HARMLESS_FLAGS,
    }
    if found := [name for name, present in features.items() if present]:
        raise InputError(f"the isaaclab simulator cannot take a model with {' or '.join(found)}; use mujoco or warp")


def write_floor(model: mujoco.MjModel, folder: Path) -> str:
    spec = _new_spec("floor")
    _add_geoms(spec, spec.worldbody, model, 0, folder)
    return _convert(spec, folder)


def write_robot(model: mujoco.MjModel, folder: Path) -> str:
    """Writes the robot's USD and returns its path. It has no servos, because Isaac Lab adds its own."""
    spec = _new_spec("robot")
    bodies = [spec.worldbody]
    for source in map(model.body, range(1, model.nbody)):
        body = bodies[source.parentid[0]].add_body(name=link_name(source.id), pos=source.pos, quat=source.quat)
        body.explicitinertial, body.gravcomp = True, model.body_gravcomp[source.id]
        body.mass, body.inertia, body.ipos, body.iquat = source.mass[0], source.inertia, source.ipos, source.iquat
        if source.jntnum[0]:
            _add_joint(body, model, source.jntadr[0])
        _add_geoms(spec, body, model, source.id, folder)
        bodies.append(body)
    for first, second in _bodies_that_never_collide(model):
        spec.add_exclude(bodyname1=link_name(first), bodyname2=link_name(second))
    return _convert(spec, folder)


def _new_spec(name: str) -> mujoco.MjSpec:
    spec = mujoco.MjSpec()
    spec.modelname, spec.compiler.degree = name, False
    return spec


def _convert(spec: mujoco.MjSpec, folder: Path) -> str:
    file = folder / f"{spec.modelname}.xml"
    file.write_text(spec.to_xml())
    usdex.core.activateDiagnosticsDelegate()  # USD's own handler prints every status line.
    usdex.core.setDiagnosticsLevel(usdex.core.DiagnosticsLevel.eWarning)
    return Converter(layer_structure=False, scene=False).convert(str(file), str(folder / spec.modelname)).path


def _add_joint(body: Any, model: mujoco.MjModel, index: int) -> None:
    if model.jnt_type[index] == mujoco.mjtJoint.mjJNT_FREE:
        body.add_freejoint()
        return
    source, dof = model.joint(index), model.jnt_dofadr[index]
    body.add_joint(
        name=joint_name(index),
        axis=source.axis,
        limited=int(source.limited[0]),
        range=source.range,
        margin=source.margin[0],
        solref_limit=model.jnt_solref[index],
        solimp_limit=model.jnt_solimp[index],
        solref_friction=model.dof_solref[dof],
        solimp_friction=model.dof_solimp[dof],
        stiffness=source.stiffness[0],
        springref=source.qpos_spring[0],
        armature=source.armature[0],
        damping=source.damping[0],
        frictionloss=source.frictionloss[0],
    )


def _add_geoms(spec: mujoco.MjSpec, body: Any, model: mujoco.MjModel, index: int, folder: Path) -> None:
    for source in np.flatnonzero(colliding_geoms(model) & (model.geom_bodyid == index)):
        fields = {field: getattr(model, f"geom_{field}")[source] for field in _GEOM_FIELDS}
        geom = body.add_geom(name=f"geom{source}", gap=model.geom_gap[source], **fields)
        if geom.type == mujoco.mjtGeom.mjGEOM_MESH:
            geom.meshname = f"mesh{source}"
            file = folder / f"{geom.meshname}.obj"
            file.write_text(_as_obj(model, model.geom_dataid[source]))
            spec.add_mesh(name=geom.meshname, file=str(file))


def _as_obj(model: mujoco.MjModel, mesh: int) -> str:
    vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    faces = model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]] + 1
    return "".join([*(f"v {x} {y} {z}\n" for x, y, z in vertices), *(f"f {a} {b} {c}\n" for a, b, c in faces)])


def _bodies_that_never_collide(model: mujoco.MjModel) -> list[tuple[int, int]]:
    """Returns the body pairs to exclude. USD filters contacts only by body, whereas MuJoCo also has masks on geoms."""
    matches = (model.geom_contype[:, None] & model.geom_conaffinity) != 0
    collides, solid = matches | matches.T, colliding_geoms(model)
    pairs = []
    for first, second in combinations(np.unique(model.geom_bodyid[solid]).tolist(), 2):
        between = collides[np.ix_(solid & (model.geom_bodyid == first), solid & (model.geom_bodyid == second))]
        if first and ((first << 16) + second in model.exclude_signature or not between.any()):
            pairs.append((first, second))
        elif not between.all():
            raise InputError(
                f"the isaaclab simulator cannot keep geoms of {model.body(first).name} and {model.body(second).name} "
                "apart by contype and conaffinity; change the masks, or use mujoco or warp"
            )
    return pairs
