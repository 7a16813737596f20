"""Adds visual geoms to a robot. The spec that is drawn is separate from the model that is simulated."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import mujoco

from motion_lib.errors import InputError
from motion_lib.paths import user_path
from protomotions_eval.model.mjcf import colliding_geoms
from protomotions_eval.model.robot import Robot, g1
from protomotions_eval.utils.config import read_yaml

SHOWN, HIDDEN = 2, 3
"""The geom groups of visible and hidden geoms. MuJoCo's renderers draw groups 0 to 2."""

_Shape = dict[str, Any]


def visual_spec(robot: Robot, meshes: Path | None = None) -> mujoco.MjSpec:
    """Returns `robot.spec()` with visual geoms. The bodies, joints, floor and `qpos` layout are unchanged.

    A robot whose MJCF has visual-only geoms keeps them. One with the G1's links gets the G1's built-in shapes.
    Any other robot is drawn as its collision shapes.

    Args:
        meshes: A folder of Unitree's STL files for the G1's links, which are drawn in place of any other shapes.
    """
    spec, is_g1 = robot.spec(), robot.link_names == g1().link_names
    if meshes is not None and not is_g1:
        raise InputError(f"{meshes}: a folder of meshes is for the G1's links; name this robot's meshes in its MJCF")
    is_visual_only = (robot.model.geom_bodyid > 0) & (robot.model.geom_group <= SHOWN) & ~colliding_geoms(robot.model)
    if meshes is None and is_visual_only.any():
        return spec
    for geom in spec.bodies[1].find_all(mujoco.mjtObj.mjOBJ_GEOM):
        geom.group = HIDDEN if is_g1 else SHOWN
        geom.rgba[3] = 1
    if is_g1:
        _add_g1_visuals(spec, robot, None if meshes is None else mesh_folder(meshes))
    return spec


def mesh_folder(path: str | Path) -> Path:
    if not user_path(path).is_dir():
        raise InputError(f"{path}: no such folder; give the one that holds Unitree's STL files for the G1")
    return user_path(path).absolute()


def _add_g1_visuals(spec: mujoco.MjSpec, robot: Robot, meshes: Path | None) -> None:
    looks = _g1_looks()
    for name, material in looks["materials"].items():
        spec.add_material(name=f"looks/{name}", **material)
    for link in robot.link_names:
        if meshes is None:
            shapes = list(_shapes(looks["primitives"], link))
        else:
            named = list(_shapes(looks["meshes"], link)) or [{"material": "silver", "meshname": link}]
            shapes = [it | {"type": "mesh", "meshname": _add_mesh(spec, meshes, it["meshname"])} for it in named]
        for shape in shapes:
            own = {
                "type": getattr(mujoco.mjtGeom, f"mjGEOM_{shape['type'].upper()}"),
                "size": [*shape.get("size", ()), 0, 0, 0][:3],
                "material": f"looks/{shape['material']}",
            }
            # With this default grey, MuJoCo takes the colour from the material, whatever the MJCF's defaults say.
            spec.body(link).add_geom(
                **shape | own, rgba=[0.5, 0.5, 0.5, 1], group=SHOWN, contype=0, conaffinity=0, mass=0
            )
    if meshes is not None:
        try:
            spec.compile()
        except ValueError as error:
            raise InputError(f"{meshes}: MuJoCo cannot load a mesh: {' '.join(str(error).split())}") from None


def _shapes(by_link: dict[str, list[_Shape]], link: str) -> Iterator[_Shape]:
    for listed in by_link.get(link.replace("right_", "left_"), ()):
        shape = {key: value for key, value in listed.items() if key != "pair"}
        if listed.get("pair") or not link.startswith("right_"):
            yield shape
        if listed.get("pair") or link.startswith("right_"):
            yield _mirrored(shape)


def _mirrored(shape: _Shape) -> _Shape:
    mirrored = dict(shape)
    for key in shape.keys() & {"pos", "fromto"}:
        mirrored[key] = [-value if axis % 3 == 1 else value for axis, value in enumerate(shape[key])]
    if "meshname" in shape:
        mirrored["meshname"] = shape["meshname"].replace("left_", "right_")
    return mirrored


def _add_mesh(spec: mujoco.MjSpec, folder: Path, name: str) -> str:
    """Adds a link's STL file to the spec, and returns the mesh's name there."""
    files = {file.name.lower(): file for file in folder.iterdir()}
    # Unitree's folder holds the waist and torso of two revisions, and our links are those of revision 1.0.
    file = files.get(f"{name}_rev_1_0.stl") or files.get(f"{name}.stl")
    if file is None:
        raise InputError(f"{folder}: it has no {name}.STL; give the folder of Unitree's meshes for the G1")
    return spec.add_mesh(name=f"looks/{name}", file=str(file)).name


@cache
def _g1_looks() -> dict[str, Any]:
    return read_yaml(g1().model_file.with_name("g1_looks.yaml"))
