"""Films a robot beside a translucent ghost of its reference, with a camera that follows."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from motion_lib.clip import root_rotation
from motion_lib.skeleton import ROOT_QPOS
from protomotions_eval.rendering.looks import HIDDEN, dressed
from protomotions_eval.rendering.renderer import Renderer
from protomotions_eval.robot.robot import Robot

GHOST_RGB = (0, 150, 255)
_GHOST_OPACITY = 0.55
_CAMERA = "studio"
_FOVY, _PITCH = np.radians(30), np.radians(16)  # The horizon stays just above the picture.
_CAMERA_AXES = Rotation.from_euler("x", np.pi / 2 - _PITCH)  # It looks along +y, and +x is to its right.
_FACING = np.radians(-65)  # A three-quarter view, turned towards the ghost.
_SMOOTHING = 0.35  # s
# In heights of the robot's root, so that a robot of any size fills the picture alike.
_DISTANCE, _GAP, _AIM_HEIGHT = 5.6, 1.6, 1.0


class _Quality(NamedTuple):
    size: tuple[int, int]
    oversampling: int
    """Rays along each side of a pixel."""
    frames_at_once: int


_QUALITIES = {"cuda": _Quality((720, 1280), 2, 16), "cpu": _Quality((360, 640), 1, 4)}


class Frame(NamedTuple):
    image: np.ndarray
    """uint8 [height, width, 3]"""
    bodies: np.ndarray
    """[bodies, 2], the column and row at which each of the robot's `body_names` is seen."""


class Studio:
    """The ray caster has no translucency, so the robot and the ghost are drawn apart and then blended."""

    def __init__(self, robot: Robot, device: torch.device, meshes: Path | None = None) -> None:
        self._robot, self._device, self._quality = robot, device, _QUALITIES[device.type]
        self._scale = _root_height(robot)
        (height, width), oversampling, worlds = self._quality
        view = _CAMERA, (height * oversampling, width * oversampling), worlds, device
        self._scene = Renderer(_scene(dressed(robot, meshes)), *view, background=(0.8, 0.83, 0.87))
        self._ghost = Renderer(_ghost(dressed(robot, meshes)), *view, use_shadows=False)

    def film(self, qpos: np.ndarray, ref_qpos: np.ndarray, fps: float) -> Iterator[Frame]:
        """Poses are [frames, 7 + joints]. The ghost keeps its place at the robot's side, however far that drifts."""
        robot, ghost = _turned_to_camera(qpos, ref_qpos)
        path, ref_path = (
            gaussian_filter1d(poses[:, :3], _SMOOTHING * fps, axis=0, mode="nearest") for poses in (robot, ghost)
        )
        aside = np.array([_GAP * self._scale, 0, 0])
        ghost[:, :2] += (path - ref_path + aside)[:, :2]
        aim = path + aside / 2
        aim[:, 2] = np.maximum((path[:, 2] + ref_path[:, 2]) / 2, _AIM_HEIGHT * self._scale)
        cameras = aim + _CAMERA_AXES.apply([0, 0, _DISTANCE * self._scale])

        for start in range(0, len(robot), self._quality.frames_at_once):
            batch = slice(start, start + self._quality.frames_at_once)
            images = self._draw(robot[batch], ghost[batch], cameras[batch])
            yield from map(Frame, images, map(self._seen_at, robot[batch], cameras[batch]))

    def _draw(self, *poses: np.ndarray) -> np.ndarray:
        robot, ghost, cameras = (torch.as_tensor(it, dtype=torch.float32, device=self._device) for it in poses)
        images, layer = self._scene.render(robot, cameras[:, None]), self._ghost.render(ghost, cameras[:, None])
        covered = layer[..., 2] > 0
        shade, colour = layer[covered][:, :1] / 255, torch.tensor(GHOST_RGB, device=self._device)
        lit = torch.lerp(0.55 * colour, colour + 0.45 * (255 - colour), shade)
        images[covered] = torch.lerp(images[covered].float(), lit, _GHOST_OPACITY).to(torch.uint8)
        if (rays := self._quality.oversampling) > 1:
            images = images.unflatten(2, (-1, rays)).unflatten(1, (-1, rays)).float().mean((2, 4)).to(torch.uint8)
        return images.cpu().numpy()

    def _seen_at(self, qpos: np.ndarray, camera: np.ndarray) -> np.ndarray:
        right, up, back = _CAMERA_AXES.inv().apply(self._robot.body_positions(qpos) - camera).T
        height, width = self._quality.size
        pixels_per_metre = height / 2 / np.tan(_FOVY / 2) / np.maximum(-back, 0.1)
        return np.stack([width / 2 + right * pixels_per_metre, height / 2 - up * pixels_per_metre], axis=1)


def _root_height(robot: Robot) -> float:
    """Above the soles, with every joint at zero. A robot that squats in that pose still gets room for its limbs."""
    offsets = robot.link_offsets(np.zeros((1, len(robot.joint_names))))[0]
    return float(np.linalg.norm(offsets, axis=1).max())


def _turned_to_camera(qpos: np.ndarray, ref_qpos: np.ndarray) -> list[np.ndarray]:
    """Both motions, turned alike about the vertical, so that the reference mostly shows its front."""
    left = root_rotation(ref_qpos).apply([0, 1, 0]).mean(axis=0)  # Unlike the front, it stays level in a bow or a crawl.
    turn = Rotation.from_euler("z", _FACING - np.arctan2(-left[0], left[1]))
    turned = []
    for poses in (qpos, ref_qpos):
        position = turn.apply(poses[:, :3] - qpos[0, :3] * [1, 1, 0])
        quat = (turn * root_rotation(poses)).as_quat(scalar_first=True)
        turned.append(np.hstack([position, quat, poses[:, ROOT_QPOS:]]))
    return turned


def _scene(spec: mujoco.MjSpec) -> mujoco.MjModel:
    _set_up(spec, ambient=[0.38] * 3, diffuse=[0.26] * 3)
    for geom in spec.worldbody.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_PLANE:
            geom.group = HIDDEN
    tiles = spec.add_texture(
        name="studio/tiles",
        type=mujoco.mjtTexture.mjTEXTURE_2D,
        builtin=mujoco.mjtBuiltin.mjBUILTIN_CHECKER,
        rgb1=[0.86, 0.88, 0.91],
        rgb2=[0.80, 0.825, 0.865],
        width=128,
        height=128,
    )
    floor = spec.add_material(name="studio/floor", texrepeat=[2, 2], texuniform=True, specular=0)
    floor.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = tiles.name
    spec.worldbody.add_geom(
        type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], material=floor.name, rgba=[0.5, 0.5, 0.5, 1], group=0
    )
    sun = mujoco.mjtLightType.mjLIGHT_DIRECTIONAL
    spec.worldbody.add_light(type=sun, dir=[0.38, 0.42, -0.82], diffuse=[0.6, 0.59, 0.56], specular=[0.5] * 3)
    return spec.compile()


def _ghost(spec: mujoco.MjSpec) -> mujoco.MjModel:
    """The robot alone on black. In its images, blue says where it is and red how bright it is."""
    _set_up(spec, ambient=[0, 0, 1], diffuse=[1, 0, 0])
    model = spec.compile()
    colours = model.geom_rgba
    has_material = model.geom_matid >= 0
    colours[has_material] = model.mat_rgba[model.geom_matid[has_material]]
    colours[:, 0] = 0.4 + 0.6 * colours[:, :3].mean(axis=1)
    colours[:, 2] = 1
    model.geom_matid[:] = -1
    model.geom_group[model.geom_bodyid == 0] = HIDDEN
    return model


def _set_up(spec: mujoco.MjSpec, ambient: list[float], diffuse: list[float]) -> None:
    """Adds the camera, on a prop. Its headlight takes the place of the MJCF's own lights."""
    for light in list(spec.lights):
        spec.delete(light)
    for geom in spec.geoms:  # Nothing collides here, and MuJoCo Warp refuses some shapes and margins that do.
        geom.contype = geom.conaffinity = 0
    headlight = spec.visual.headlight
    headlight.active, headlight.ambient, headlight.diffuse, headlight.specular = True, ambient, diffuse, [0.1] * 3
    spec.stat.extent, spec.visual.map.znear, spec.visual.map.zfar = 1, 0.01, 500
    spec.worldbody.add_body(mocap=True).add_camera(
        name=_CAMERA, quat=_CAMERA_AXES.as_quat(scalar_first=True), fovy=np.degrees(_FOVY)
    )
