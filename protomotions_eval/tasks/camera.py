"""Pictures of a task's episodes."""

from functools import cached_property
from typing import NamedTuple, Self

import mujoco
import numpy as np
import torch

from protomotions_eval.rendering.renderer import Renderer
from protomotions_eval.runtime.kernels import floats, ints
from protomotions_eval.tasks import models
from protomotions_eval.tasks.lighting import NOMINAL_LIGHT, Light
from protomotions_eval.tasks.scene import Scene

_LIGHT_FIELDS = [f"light_{field}" for field in Light._fields]
_SKY = (0.3, 0.32, 0.36)
_SPECK = 1e-6  # m. A look that is not in use shrinks to this, inside the one that is.
_PIXELS_AT_ONCE = {"cuda": 2**26, "cpu": 2**20}
_MAX_WORLDS = 1024
_GAUGE_HEIGHT = 48
_LUMA = np.array([0.299, 0.587, 0.114])


class Scenery(NamedTuple):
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
    """Draws any number of poses through a model of `models`, each in its own scenery."""

    def __init__(self, model: mujoco.MjModel, scene: Scene, size: tuple[int, int], device: torch.device) -> None:
        self.size, self.device, self._model, self._scene = size, device, model, scene
        self.batch = int(np.clip(_PIXELS_AT_ONCE[device.type] // (size[0] * size[1]), 1, _MAX_WORLDS))
        varied = ["geom_size", "geom_matid", *_LIGHT_FIELDS]
        self._renderer = Renderer(model, models.CAMERA, size, self.batch, device, varied, _SKY, enable_specular=False)
        looks = [
            (model.geom(models.geom_name(name, label)).id, prop_index, look_index)
            for prop_index, (name, prop) in enumerate(scene.props.items())
            for look_index, label in enumerate(prop.looks)
        ]
        self._geoms, self._geom_props, self._geom_looks = ints(looks, device).reshape(-1, 3).T
        self._sizes = floats(model.geom_size, device)[self._geoms]
        self._floor = model.geom(models.FLOOR).id
        self._floor_materials = ints([model.material(models.floor_material(name)).id for name in scene.floors], device)

    def draw(self, qpos: torch.Tensor, scenery: Scenery) -> torch.Tensor:
        """uint8 [poses, height, width, 3], RGB."""
        if scenery.balanced.any():
            scenery = self._balance(qpos, scenery)
        blocks = [slice(start, start + self.batch) for start in range(0, len(qpos), self.batch)]
        images = [self._draw_block(qpos[block], scenery.rows(block)) for block in blocks]
        return images[0] if len(images) == 1 else torch.cat(images)

    @cached_property
    def _gauge(self) -> "Camera":
        width = max(round(_GAUGE_HEIGHT * self.size[1] / self.size[0]), 1)
        return Camera(self._model, self._scene, (_GAUGE_HEIGHT, width), self.device)

    def _balance(self, qpos: torch.Tensor, scenery: Scenery) -> Scenery:
        """Shadows enter and leave the view. This measures by how much on small pictures, and makes up for it."""
        rows = scenery.balanced.nonzero()[:, 0]
        own = scenery._replace(balanced=torch.zeros_like(scenery.balanced)).rows(rows)
        nominal = own._replace(light=floats(NOMINAL_LIGHT, self.device).expand_as(own.light))
        wanted, found = (brightness(self._gauge.draw(qpos[rows], lit)).clip(1 / 255) for lit in (nominal, own))
        light = scenery.light.clone()
        light[rows, 1:] *= floats(wanted / found, self.device)[:, None, None]
        return scenery._replace(light=light)

    def _draw_block(self, qpos: torch.Tensor, scenery: Scenery) -> torch.Tensor:
        fields, count = self._renderer.fields, len(qpos)
        shown = scenery.looks[:, self._geom_props] == self._geom_looks
        fields["geom_size"][:count, self._geoms] = torch.where(shown[..., None], self._sizes, _SPECK)
        fields["geom_matid"][:count, self._floor] = self._floor_materials[scenery.floor]
        for name, values in zip(_LIGHT_FIELDS, scenery.light.unbind(1), strict=True):
            fields[name][:count, 0] = values
        return self._renderer.render(qpos, scenery.prop_pos, scenery.prop_quat)


def brightness(images: torch.Tensor) -> np.ndarray:
    """[...], the mean luma from 0 to 1 of uint8 images [..., height, width, 3]. The sums are exact."""
    means = images.sum(dim=(-3, -2)).cpu().numpy() / (255 * images.shape[-3] * images.shape[-2])
    return (means * _LUMA).sum(axis=-1)
