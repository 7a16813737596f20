"""The models, lights and cameras with which a task's scene is simulated and drawn."""

import math
from functools import cached_property
from typing import Any, NamedTuple, Self

import mujoco
import numpy as np
import torch
from scipy.spatial.transform import Rotation

from protomotions_eval.rendering.looks import visual_spec
from protomotions_eval.rendering.renderer import Renderer
from protomotions_eval.runtime.kernels import floats, ints
from protomotions_eval.tasks.config import Lighting
from protomotions_eval.tasks.task import PARKED, Look, Scene, Stage, Task, Vector

_SUN, _FILL = 0.42, 0.52
_TILT, _AZIMUTH = 15.0, 150.0  # Degrees from overhead, and from the robot's front towards its left.
_LEVELS = {"dim": (0.35, 0.6), "bright": (1.4, 1.8)}
_TINT = 0.35  # The most by which a channel is raised or lowered.
_SIDE_TILT, _SIDE_AZIMUTH = (45.0, 60.0), (60.0, 120.0)

CAMERA, FLOOR = "task/camera", "task/floor"

# A MuJoCo camera looks along its -z axis, with y up. This turns it to look along x, with z up.
_LOOKING_AHEAD = Rotation.from_matrix([[0, 0, -1], [-1, 0, 0], [0, 1, 0]])
_FOR_SHOW = {"group": 0, "contype": 0, "conaffinity": 0}
_TILE_CONTRAST = 0.88
_NEAR, _FAR = 0.02, 100.0  # m
_SKY = (0.3, 0.32, 0.36)
_HIDDEN_SIZE = 1e-6  # m. A look that is not in use shrinks to this, inside the one that is.
_PIXELS_AT_ONCE = {"cuda": 2**26, "cpu": 2**20}
_MAX_WORLDS = 1024
_GAUGE_HEIGHT = 48
_LUMA = np.array([0.299, 0.587, 0.114])


class Light(NamedTuple):
    """The fields are named after MuJoCo's."""

    dir: Vector
    diffuse: Vector
    ambient: Vector


def _light(gains: Vector = (1.0, 1.0, 1.0), tilt: float = _TILT, azimuth: float = _AZIMUTH) -> Light:
    """Returns a light that gives the floor the same brightness at any tilt."""
    sun = _SUN * math.cos(math.radians(_TILT)) / math.cos(math.radians(tilt))
    tilt, azimuth = math.radians(tilt), math.radians(azimuth)
    rays = -math.sin(tilt) * math.cos(azimuth), -math.sin(tilt) * math.sin(azimuth), -math.cos(tilt)
    red, green, blue = gains
    return Light(rays, (sun * red, sun * green, sun * blue), (_FILL * red, _FILL * green, _FILL * blue))


NOMINAL_LIGHT = _light()


def draw_light(kind: Lighting, stage: Stage) -> Light:
    """Draws a light of this kind, and logs the draws on the stage."""

    def draw(name: str, low: float, high: float) -> float:
        stage.draws[name] = value = low + stage.quantile(name) * (high - low)
        return value

    if stage.mode.lighting != ("nominal",):
        stage.draws["lighting"] = kind
    if kind in _LEVELS:
        level = draw("light_level", *_LEVELS[kind])
        return _light((level, level, level))
    if kind == "tinted":
        hue = draw("light_hue", 0, 360)
        red, green, blue = (1 + _TINT * math.cos(math.radians(hue - primary)) for primary in (0, 120, 240))
        return _light((red, green, blue))
    if kind == "side":
        left_or_right = 1 if stage.quantile("light_side") < 0.5 else -1
        azimuth = draw("light_azimuth", *(left_or_right * bound for bound in _SIDE_AZIMUTH))
        return _light(tilt=draw("light_tilt", *_SIDE_TILT), azimuth=azimuth)
    return NOMINAL_LIGHT


def geom_name(prop: str, look: str) -> str:
    return f"task/{prop}/{look}"


def floor_material(floor: str) -> str:
    return f"{FLOOR}/{floor}"


def physics_model(task: Task, tuned: mujoco.MjModel) -> mujoco.MjModel:
    """Returns the model to simulate: the robot with the servos of `tuned`, and the props. Only solid props collide."""
    spec = task.embodiment.robot.spec()
    for prop in task.scene.props.values():
        body = spec.worldbody.add_body(mocap=True, pos=PARKED)
        if prop.solid:
            body.add_geom(**_shape(next(iter(prop.looks.values()))), contype=1, conaffinity=1)
    model = spec.compile()
    model.actuator_gainprm[:], model.actuator_biasprm[:] = tuned.actuator_gainprm, tuned.actuator_biasprm
    return model


def head_model(task: Task) -> mujoco.MjModel:
    """Returns the model that the head camera draws. It has the MJCF's own shapes, so videos' looks change no score."""
    robot, camera = task.embodiment.robot, task.embodiment.camera
    spec = robot.spec()
    robot.body_index(camera.body)
    _add_camera(spec.body(camera.body), camera.position, camera.pitch, camera.fovy)
    return _with_scene(spec, task)


def overhead_model(task: Task, centre: np.ndarray, radius: float) -> mujoco.MjModel:
    """Returns a model whose camera sees a sphere of this centre and radius, from above the robot's right shoulder."""
    spec, pitch, heading, fovy = visual_spec(task.embodiment.robot), 50.0, 55.0, 40.0
    forward = Rotation.from_euler("yz", [pitch, heading], degrees=True).apply([1, 0, 0])
    position = centre - forward * radius / np.sin(np.radians(fovy / 2))
    _add_camera(spec.worldbody, position, pitch, fovy, heading)
    return _with_scene(spec, task)


def _add_camera(body: mujoco.MjsBody, position: Vector, pitch: float, fovy: float, heading: float = 0.0) -> None:
    turn = Rotation.from_euler("yz", [pitch, heading], degrees=True) * _LOOKING_AHEAD
    body.add_camera(name=CAMERA, pos=position, quat=turn.as_quat(scalar_first=True), fovy=fovy)


def _with_scene(spec: mujoco.MjSpec, task: Task) -> mujoco.MjModel:
    """Compiles the spec with every look of every prop, every floor as a material, and a single light."""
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
            geom.group = 5  # This group is not drawn.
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


_LIGHT_FIELDS = [f"light_{field}" for field in Light._fields]


class SceneState(NamedTuple):
    """All that a picture shows besides the robot, with a row for each episode."""

    prop_pos: torch.Tensor
    """[episodes, props, 3]"""
    prop_quat: torch.Tensor
    looks: torch.Tensor
    """int32 [episodes, props]"""
    floor: torch.Tensor
    """int32 [episodes]"""
    light: torch.Tensor
    """[episodes, 3, 3], the fields of `Light`."""
    balanced: torch.Tensor
    """bool [episodes], whether each picture is to be as bright as under the nominal light."""

    def rows(self, index: torch.Tensor | slice) -> Self:
        return type(self)(*(tensor[index] for tensor in self))


class Camera:
    """Draws any number of poses through a model's camera, each in its own scene."""

    def __init__(self, model: mujoco.MjModel, scene: Scene, size: tuple[int, int], device: torch.device) -> None:
        self.size, self.device, self._model, self._scene = size, device, model, scene
        self.batch = int(np.clip(_PIXELS_AT_ONCE[device.type] // (size[0] * size[1]), 1, _MAX_WORLDS))
        varied = ["geom_size", "geom_matid", *_LIGHT_FIELDS]
        self._renderer = Renderer(model, CAMERA, size, self.batch, device, varied, _SKY, enable_specular=False)
        looks = [
            (model.geom(geom_name(name, label)).id, prop_index, look_index)
            for prop_index, (name, prop) in enumerate(scene.props.items())
            for look_index, label in enumerate(prop.looks)
        ]
        self._geoms, self._geom_props, self._geom_looks = ints(looks, device).reshape(-1, 3).T
        self._sizes = floats(model.geom_size, device)[self._geoms]
        self._floor = model.geom(FLOOR).id
        self._floor_materials = ints([model.material(floor_material(name)).id for name in scene.floors], device)

    def draw(self, qpos: torch.Tensor, scenes: SceneState) -> torch.Tensor:
        """Returns uint8 RGB images [poses, height, width, 3]."""
        if scenes.balanced.any():
            scenes = self._balance(qpos, scenes)
        blocks = [slice(start, start + self.batch) for start in range(0, len(qpos), self.batch)]
        images = [self._draw_block(qpos[block], scenes.rows(block)) for block in blocks]
        return images[0] if len(images) == 1 else torch.cat(images)

    @cached_property
    def _gauge(self) -> "Camera":
        width = max(round(_GAUGE_HEIGHT * self.size[1] / self.size[0]), 1)
        return Camera(self._model, self._scene, (_GAUGE_HEIGHT, width), self.device)

    def _balance(self, qpos: torch.Tensor, scenes: SceneState) -> SceneState:
        """Corrects the light for shadows that enter or leave the view, which it measures on small pictures."""
        rows = scenes.balanced.nonzero()[:, 0]
        own = scenes._replace(balanced=torch.zeros_like(scenes.balanced)).rows(rows)
        nominal = own._replace(light=floats(NOMINAL_LIGHT, self.device).expand_as(own.light))
        wanted, found = (brightness(self._gauge.draw(qpos[rows], lit)).clip(1 / 255) for lit in (nominal, own))
        light = scenes.light.clone()
        light[rows, 1:] *= floats(wanted / found, self.device)[:, None, None]
        return scenes._replace(light=light)

    def _draw_block(self, qpos: torch.Tensor, scenes: SceneState) -> torch.Tensor:
        fields, count = self._renderer.fields, len(qpos)
        shown = scenes.looks[:, self._geom_props] == self._geom_looks
        fields["geom_size"][:count, self._geoms] = torch.where(shown[..., None], self._sizes, _HIDDEN_SIZE)
        fields["geom_matid"][:count, self._floor] = self._floor_materials[scenes.floor]
        for name, values in zip(_LIGHT_FIELDS, scenes.light.unbind(1), strict=True):
            fields[name][:count, 0] = values
        return self._renderer.render(qpos, scenes.prop_pos, scenes.prop_quat)


def brightness(images: torch.Tensor) -> np.ndarray:
    """Returns the mean luma [...], from 0 to 1, of uint8 images [..., height, width, 3]. The sums are exact."""
    means = images.sum(dim=(-3, -2)).cpu().numpy() / (255 * images.shape[-3] * images.shape[-2])
    return (means * _LUMA).sum(axis=-1)
