"""Renders a robot beside a translucent ghost of its reference, with a camera that follows both."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from motion_lib.clip import root_rotation
from motion_lib.skeleton import ROOT_QPOS
from protomotions_eval.model.robot import Robot
from protomotions_eval.rendering.looks import HIDDEN, visual_spec

GHOST_RGB = (0, 150, 255)
_GHOST_OPACITY = 0.65
_CAMERA = "replay"
_FOVY, _PITCH = np.radians(30), np.radians(16)  # The horizon stays just above the picture.
_CAMERA_AXES = Rotation.from_euler("x", np.pi / 2 - _PITCH)  # The camera faces +y, with +x to its right.
_FACING = np.radians(-65)  # A three-quarter view, turned towards the ghost.
_SMOOTHING = 0.35  # s

_AMBIENT, _HEADLIGHT, _SUN = 0.38, 0.3, 0.6
_SUN_DIRECTION = (0.38, 0.42, -0.824)
_TILES = np.array([[0.56, 0.585, 0.635], [0.505, 0.53, 0.58]])
_LIT_TILES = 255 * _TILES * (_AMBIENT + _HEADLIGHT * np.sin(_PITCH) - _SUN * _SUN_DIRECTION[2])
_HAZE = 0.12, 0.5  # Tiles fade in between these two shares of the image's height, from the top.
# These distances are multiples of the robot's reach, so that robots of any size fill the image alike.
_DISTANCE, _GAP, _AIM_HEIGHT = 5.0, 1.55, 0.92
_JUMP = 0.25  # The camera rises when the roots are more than this far above its aim point.

RGB = tuple[int, int, int]
INK, RED, GREEN = (28, 34, 44), (205, 40, 40), (20, 128, 72)
_MARGIN = 10
_font = cache(ImageFont.load_default)


class _Quality(NamedTuple):
    size: tuple[int, int]
    oversampling: int
    """The number of rays along each side of a pixel."""
    frames_at_once: int


_QUALITIES = {"cuda": _Quality((720, 1280), 2, 16), "cpu": _Quality((360, 640), 1, 4)}


class Frame(NamedTuple):
    image: np.ndarray
    """uint8 [height, width, 3]"""
    bodies: np.ndarray
    """[bodies, 2], the column and row at which each of the robot's `body_names` is seen."""


class ReplayRenderer:
    """Draws the robot and the ghost separately and blends them, because the ray caster has no translucency."""

    def __init__(self, robot: Robot, device: torch.device, meshes: Path | None = None) -> None:
        from protomotions_eval.rendering.renderer import Renderer  # MuJoCo Warp takes seconds, and few sweeps film.

        self._robot, self._device, self._quality = robot, device, _QUALITIES[device.type]
        self._scale = _reach(robot)
        (height, width), oversampling, worlds = self._quality
        view = _CAMERA, (height * oversampling, width * oversampling), worlds, device
        background = (_LIT_TILES.mean(axis=0) / 255).tolist()
        self._scene = Renderer(_scene(visual_spec(robot, meshes)), *view, background=background)
        self._ghost = Renderer(_ghost(visual_spec(robot, meshes)), *view, use_shadows=False)

    def render(self, qpos: np.ndarray, ref_qpos: np.ndarray, fps: float) -> Iterator[Frame]:
        """Yields a frame for each pose [frames, 7 + joints]. The ghost stays beside the robot even if that drifts."""
        robot, ghost = _turned_to_camera(qpos, ref_qpos)
        path, ref_path = (
            gaussian_filter1d(poses[:, :3], _SMOOTHING * fps, axis=0, mode="nearest") for poses in (robot, ghost)
        )
        aside = np.array([_GAP * self._scale, 0, 0])
        ghost[:, :2] += (path - ref_path + aside)[:, :2]
        aim = path + aside / 2
        aim[:, 2] = np.maximum((path[:, 2] + ref_path[:, 2]) / 2 - _JUMP * self._scale, _AIM_HEIGHT * self._scale)
        cameras = aim + _CAMERA_AXES.apply([0, 0, _DISTANCE * self._scale])

        bodies = self._robot.body_positions(robot)
        for start in range(0, len(robot), self._quality.frames_at_once):
            batch = slice(start, start + self._quality.frames_at_once)
            images = self._draw(robot[batch], ghost[batch], cameras[batch])
            yield from map(Frame, images, map(self._project, bodies[batch], cameras[batch]))

    def _draw(self, *poses: np.ndarray) -> np.ndarray:
        robot, ghost, cameras = (torch.as_tensor(it, dtype=torch.float32, device=self._device) for it in poses)
        images, layer = self._scene.render(robot, cameras[:, None]), self._ghost.render(ghost, cameras[:, None])
        _add_haze(images)
        covered = layer[..., 2] > 0
        shade, colour = layer[covered][:, :1] / 255, torch.tensor(GHOST_RGB, device=self._device)
        lit = torch.lerp(0.45 * colour, colour + 0.35 * (255 - colour), shade)
        images[covered] = torch.lerp(images[covered].float(), lit, _GHOST_OPACITY).to(torch.uint8)
        if (rays := self._quality.oversampling) > 1:
            images = images.unflatten(2, (-1, rays)).unflatten(1, (-1, rays)).float().mean((2, 4)).to(torch.uint8)
        return images.cpu().numpy()

    def _project(self, bodies: np.ndarray, camera: np.ndarray) -> np.ndarray:
        right, up, back = _CAMERA_AXES.inv().apply(bodies - camera).T
        height, width = self._quality.size
        pixels_per_metre = height / 2 / np.tan(_FOVY / 2) / np.maximum(-back, 0.1)
        return np.stack([width / 2 + right * pixels_per_metre, height / 2 - up * pixels_per_metre], axis=1)


def _add_haze(images: torch.Tensor) -> None:
    """Fades the far tiles, which would flicker. The change is limited to their contrast, to keep the robot clear."""
    plain, clear = (round(share * images.shape[1]) for share in _HAZE)
    far = images[:, :clear].float()
    weight = far.new_tensor(np.interp(np.arange(clear), [plain, clear], [1, 0]))[:, None, None]
    middle, contrast = far.new_tensor(_LIT_TILES.mean(axis=0)), float(np.ptp(_LIT_TILES, axis=0).max() / 2 + 2)
    images[:, :clear] = (far - weight * (far - middle).clamp(-contrast, contrast)).round()


def _reach(robot: Robot) -> float:
    """Returns the distance from the root to the farthest link with every joint at zero, about the length of a leg."""
    offsets = robot.link_offsets(np.zeros((1, len(robot.joint_names))))[0]
    return float(np.linalg.norm(offsets, axis=1).max())


def _turned_to_camera(qpos: np.ndarray, ref_qpos: np.ndarray) -> list[np.ndarray]:
    """Rotates both motions alike about the vertical, so that the reference mostly faces the camera."""
    # The heading comes from the left axis, which stays level in a bow or a crawl, as the forward axis does not.
    left = root_rotation(ref_qpos).apply([0, 1, 0]).mean(axis=0)
    turn = Rotation.from_euler("z", _FACING - np.arctan2(-left[0], left[1]))
    turned = []
    for poses in (qpos, ref_qpos):
        position = turn.apply(poses[:, :3] - qpos[0, :3] * [1, 1, 0])
        quat = (turn * root_rotation(poses)).as_quat(scalar_first=True)
        turned.append(np.hstack([position, quat, poses[:, ROOT_QPOS:]]))
    return turned


def _scene(spec: mujoco.MjSpec) -> mujoco.MjModel:
    _add_camera(spec, ambient=[_AMBIENT] * 3, diffuse=[_HEADLIGHT] * 3)
    for geom in spec.worldbody.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_PLANE:
            geom.group = HIDDEN
    tiles = spec.add_texture(
        name="replay/tiles",
        type=mujoco.mjtTexture.mjTEXTURE_2D,
        builtin=mujoco.mjtBuiltin.mjBUILTIN_CHECKER,
        rgb1=_TILES[0],
        rgb2=_TILES[1],
        width=128,
        height=128,
    )
    floor = spec.add_material(name="replay/floor", texrepeat=[2, 2], texuniform=True, specular=0)
    floor.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = tiles.name
    spec.worldbody.add_geom(
        type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1], material=floor.name, rgba=[0.5, 0.5, 0.5, 1], group=0
    )
    sun = mujoco.mjtLightType.mjLIGHT_DIRECTIONAL
    spec.worldbody.add_light(type=sun, dir=_SUN_DIRECTION, diffuse=[_SUN] * 3, specular=[0.5] * 3)
    return spec.compile()


def _ghost(spec: mujoco.MjSpec) -> mujoco.MjModel:
    """Compiles the robot alone on black. In its images, the blue channel is its mask and the red its brightness."""
    _add_camera(spec, ambient=[0, 0, 1], diffuse=[1, 0, 0])
    model = spec.compile()
    colours = model.geom_rgba
    has_material = model.geom_matid >= 0
    colours[has_material] = model.mat_rgba[model.geom_matid[has_material]]
    colours[:, 0] = 0.4 + 0.6 * colours[:, :3].mean(axis=1)
    colours[:, 2] = 1
    model.geom_matid[:] = -1
    model.geom_group[model.geom_bodyid == 0] = HIDDEN
    return model


def _add_camera(spec: mujoco.MjSpec, ambient: list[float], diffuse: list[float]) -> None:
    """Adds the camera on a mocap body. Its headlight replaces the MJCF's own lights."""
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


class Overlay:
    def __init__(self, image: np.ndarray) -> None:
        self._image = Image.fromarray(image)
        self._draw = ImageDraw.Draw(self._image, "RGBA")
        self._unit = self._image.height / 360
        self._font = _font(round(13 * self._unit))

    @property
    def image(self) -> np.ndarray:
        return np.asarray(self._image)

    def label(
        self, text: str, colour: RGB, *, right: bool = False, bottom: bool = False, max_width: float = 1.0
    ) -> None:
        """Draws a line of text in a corner, shortened to at most the given share of the frame's width."""
        unit, (width, height) = self._unit, self._image.size
        margin, padding, tall = _MARGIN * unit, 7 * unit, 22 * unit
        text = _shortened(text, self._font, max_width * width - 2 * (margin + padding))
        wide = self._font.getlength(text) + 2 * padding
        x, y = width - margin - wide if right else margin, height - margin - tall if bottom else margin
        self._draw.rounded_rectangle([x, y, x + wide, y + tall], 4 * unit, fill=(*colour, 230))
        self._draw.text((x + padding, y + tall / 2), text, "white", self._font, anchor="lm")

    def ring(self, centre: np.ndarray, colour: RGB) -> None:
        radius = 17 * self._unit
        if (np.abs(centre) < 2 * max(self._image.size)).all():
            box = [*(centre - radius), *(centre + radius)]
            self._draw.ellipse(box, fill=(*colour, 50), outline=colour, width=round(2 * self._unit))

    def progress(self, share: float, colour: RGB) -> None:
        width, height = self._image.size
        self._draw.rectangle([0, height - 3 * self._unit, share * width, height], fill=colour)


def _shortened(text: str, font: Any, width: float) -> str:
    """Fits text to one line of `width` pixels by cutting its middle, because names often differ only at their ends."""
    whole = "".join(letter if letter.isprintable() else "?" for letter in text)
    text, kept = whole, min(len(whole) // 2, 100)
    while kept > 1 and (len(text) > 2 * 100 or font.getlength(text) > width):
        kept -= 1
        text = f"{whole[:kept]}...{whole[-kept:]}"
    return text
