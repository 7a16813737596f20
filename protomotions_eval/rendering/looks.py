"""What a robot looks like. The spec that is drawn is apart from the model that is simulated."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import mujoco

from motion_lib.errors import InputError
from motion_lib.paths import user_path
from protomotions_eval.model.robot import Robot, g1
from protomotions_eval.utils.config import read_yaml

SHOWN, HIDDEN = 2, 3
"""Geom groups. MuJoCo's renderers draw groups 0 to 2."""

_Shape = dict[str, Any]


def dressed(robot: Robot, meshes: Path | None = None) -> mujoco.MjSpec:
    """`robot.spec()` with the robot's looks. Bodies, joints and the floor are the same, and so is `qpos`.

    A robot whose MJCF has geoms that are only for show keeps its own looks. One that has the G1's links gets the G1's.
    Any other is drawn as the shapes with which it collides.

    Args:
        meshes: A folder of Unitree's STL files for the G1's links, to be drawn in place of all that.
    """
    spec, is_g1 = robot.spec(), robot.link_names == g1().link_names
    if meshes is not None and not is_g1:
        raise InputError(f"{meshes}: a folder of meshes is for the G1's links; name this robot's meshes in its MJCF")
    if meshes is None and _has_own_looks(robot.model):
        return spec
    for geom in spec.bodies[1].find_all(mujoco.mjtObj.mjOBJ_GEOM):
        geom.group = HIDDEN if is_g1 else SHOWN
        geom.rgba[3] = 1
    if is_g1:
        _dress_g1(spec, robot, meshes)
    return spec


def mesh_folder(path: str | Path) -> Path:
    if not user_path(path).is_dir():
        raise InputError(f"{path}: no such folder; give the one that holds Unitree's STL files for the G1")
    return user_path(path).absolute()


def _has_own_looks(model: mujoco.MjModel) -> bool:
    for_show = (
        (model.geom_bodyid > 0) & (model.geom_group <= SHOWN) & (model.geom_contype | model.geom_conaffinity == 0)
    )
    for_show[[*model.pair_geom1, *model.pair_geom2]] = False
    return bool(for_show.any())


def _dress_g1(spec: mujoco.MjSpec, robot: Robot, meshes: Path | None) -> None:
    looks, files = _g1_looks(), None if meshes is None else _MeshFolder(meshes)
    for name, material in looks["materials"].items():
        spec.add_material(name=f"looks/{name}", **material)
    for link in robot.link_names:
        if files is None:
            shapes = list(_shapes(looks["primitives"], link))
        else:
            named = list(_shapes(looks["meshes"], link)) or [{"material": "silver", "meshname": link}]
            shapes = [shape | {"type": "mesh", "meshname": files.add(spec, shape["meshname"])} for shape in named]
        for shape in shapes:
            own = {
                "type": getattr(mujoco.mjtGeom, f"mjGEOM_{shape['type'].upper()}"),
                "size": [*shape.get("size", ()), 0, 0, 0][:3],
                "material": f"looks/{shape['material']}",
            }
            # This grey is MuJoCo's sign that the material gives the colour, whatever the file's defaults say.
            spec.body(link).add_geom(
                **shape | own, rgba=[0.5, 0.5, 0.5, 1], group=SHOWN, contype=0, conaffinity=0, mass=0
            )
    if files is not None:
        files.check(spec)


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


class _MeshFolder:
    def __init__(self, folder: Path) -> None:
        self._folder = mesh_folder(folder)
        self._files = {file.name.lower(): file for file in self._folder.iterdir()}

    def add(self, spec: mujoco.MjSpec, name: str) -> str:
        """Returns the mesh's name in the spec."""
        # Unitree's folder holds the waist and torso of two revisions, and our links are those of revision 1.0.
        file = self._files.get(f"{name}_rev_1_0.stl") or self._files.get(f"{name}.stl")
        if file is None:
            raise InputError(f"{self._folder}: it has no {name}.STL; give the folder of Unitree's meshes for the G1")
        return spec.add_mesh(name=f"looks/{name}", file=str(file)).name

    def check(self, spec: mujoco.MjSpec) -> None:
        try:
            spec.compile()
        except ValueError as error:
            raise InputError(f"{self._folder}: MuJoCo cannot load a mesh: {' '.join(str(error).split())}") from None


@cache
def _g1_looks() -> dict[str, Any]:
    return read_yaml(g1().model_file.with_name("g1_looks.yaml"))
