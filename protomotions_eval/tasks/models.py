"""A task as MuJoCo models: one that is simulated, and one for each camera. Props are mocap bodies."""

from typing import Any

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from protomotions_eval.rendering.looks import dressed
from protomotions_eval.tasks.scene import PARKED, Look, Vector
from protomotions_eval.tasks.task import Task

CAMERA, FLOOR = "task/camera", "task/floor"

# A MuJoCo camera looks along its -z axis, with y up. This turns it to look along x, with z up.
_LOOKING_AHEAD = Rotation.from_matrix([[0, 0, -1], [-1, 0, 0], [0, 1, 0]])
_FOR_SHOW = {"group": 0, "contype": 0, "conaffinity": 0}
_TILE_CONTRAST = 0.88
_NEAR, _FAR = 0.02, 100.0  # m


def geom_name(prop: str, look: str) -> str:
    return f"task/{prop}/{look}"


def floor_material(floor: str) -> str:
    return f"{FLOOR}/{floor}"


def physics_model(task: Task, tuned: mujoco.MjModel) -> mujoco.MjModel:
    """The robot with the servos of `tuned`, among the props. Only solid ones have a geom."""
    spec = task.embodiment.robot.spec()
    for prop in task.scene.props.values():
        body = spec.worldbody.add_body(mocap=True, pos=PARKED)
        if prop.solid:
            body.add_geom(**_shape(next(iter(prop.looks.values()))), contype=1, conaffinity=1)
    model = spec.compile()
    model.actuator_gainprm[:], model.actuator_biasprm[:] = tuned.actuator_gainprm, tuned.actuator_biasprm
    return model


def head_model(task: Task) -> mujoco.MjModel:
    """The robot keeps the shapes of its MJCF, so that a change to its looks in videos changes no score."""
    robot, camera = task.embodiment.robot, task.embodiment.camera
    spec = robot.spec()
    robot.body_index(camera.body)
    _add_camera(spec.body(camera.body), camera.position, camera.pitch, camera.fovy)
    return _with_scene(spec, task)


def overhead_model(task: Task, centre: np.ndarray, radius: float) -> mujoco.MjModel:
    """Seen from above the robot's right shoulder, with this ball in view."""
    spec, pitch, heading, fovy = dressed(task.embodiment.robot), 50.0, 55.0, 40.0
    forward = Rotation.from_euler("yz", [pitch, heading], degrees=True).apply([1, 0, 0])
    position = centre - forward * radius / np.sin(np.radians(fovy / 2))
    _add_camera(spec.worldbody, position, pitch, fovy, heading)
    return _with_scene(spec, task)


def _add_camera(body: mujoco.MjsBody, position: Vector, pitch: float, fovy: float, heading: float = 0.0) -> None:
    turn = Rotation.from_euler("yz", [pitch, heading], degrees=True) * _LOOKING_AHEAD
    body.add_camera(name=CAMERA, pos=position, quat=turn.as_quat(scalar_first=True), fovy=fovy)


def _with_scene(spec: mujoco.MjSpec, task: Task) -> mujoco.MjModel:
    """Every look of every prop, every floor as a material, and one light in place of the file's own."""
    for name, prop in task.scene.props.items():
        body = spec.worldbody.add_body(mocap=True, pos=PARKED)
        for label, look in prop.looks.items():
            body.add_geom(name=geom_name(name, label), **_shape(look), rgba=[*look.colour, 1], **_FOR_SHOW)

    tiles = {"rgb1": [1.0] * 3, "rgb2": [_TILE_CONTRAST] * 3, "width": 128, "height": 128}
    spec.add_texture(
        name=FLOOR, type=mujoco.mjtTexture.mjTEXTURE_2D, builtin=mujoco.mjtBuiltin.mjBUILTIN_CHECKER, **tiles
    )
    for name, floor in task.scene.floors.items():
        material = spec.add_material(
            name=floor_material(name), rgba=[*floor.colour, 1], texrepeat=[1 / floor.tile] * 2, texuniform=True
        )
        material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = FLOOR
    for geom in spec.worldbody.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_PLANE:
            geom.group = 5  # Not drawn.
    ground = {"type": mujoco.mjtGeom.mjGEOM_PLANE, "size": [0, 0, 1], "rgba": [0.5, 0.5, 0.5, 1]}
    spec.worldbody.add_geom(name=FLOOR, material=material.name, **ground, **_FOR_SHOW)

    for light in spec.lights:
        spec.delete(light)
    spec.worldbody.add_light(type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL, specular=[0, 0, 0], castshadow=True)
    spec.visual.headlight.active = False
    spec.stat.extent, spec.visual.map.znear, spec.visual.map.zfar = 1.0, _NEAR, _FAR
    return spec.compile()


def _shape(look: Look) -> dict[str, Any]:
    return {"type": getattr(mujoco.mjtGeom, f"mjGEOM_{look.shape.upper()}"), "size": [*look.size, 0, 0][:3]}
