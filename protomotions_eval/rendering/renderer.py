"""Renders poses with MuJoCo Warp's batch ray caster, which needs no display and runs on a GPU or a CPU."""

import copy
from collections.abc import Sequence
from typing import Any

import mujoco
import mujoco_warp as mjw
import torch
import warp as wp

from protomotions_eval.runtime.graph import shared_stream

Colour = tuple[float, float, float]


class Renderer:
    """Draws up to `worlds` poses of one model at once. An image depends on nothing but its own pose and fields.

    Args:
        camera: The name of one of the model's cameras.
        size: Height and width, in pixels.
        device: A device that `open_device` returned.
        varied: The model's fields that get a row per world, such as `light_dir`, `geom_rgba` or `cam_pos`.
        background: The RGB colour, from 0 to 1, of rays that hit nothing.
        options: Keywords for `mujoco_warp.create_render_context`, such as `enabled_geom_groups`.

    Attributes:
        fields: Each of `varied` as a tensor [worlds, ...], to be edited in place. Row i applies to pose i.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        camera: str,
        size: tuple[int, int],
        worlds: int,
        device: torch.device,
        varied: Sequence[str] = (),
        background: Colour = (0.0, 0.0, 0.0),
        **options: Any,
    ) -> None:
        self.size, self.worlds, self.device = size, worlds, device
        self._warp_device = wp.device_from_torch(device)
        chosen = model.camera(camera).id
        with shared_stream(device), wp.ScopedDevice(self._warp_device):
            self._model = mjw.put_model(model, batch_sizes=dict.fromkeys(varied, worlds))
            self._data = mjw.make_data(model, nworld=worlds, nconmax=1, njmax=1)  # Nothing is simulated.
            self._context = mjw.create_render_context(
                model,
                nworld=worlds,
                cam_res=size[::-1],
                cam_active=[index == chosen for index in range(model.ncam)],
                render_rgb=True,
                render_depth=False,
                background_color=(*background, 1.0),
                **{"use_shadows": True} | options,
            )
        self.fields = {name: wp.to_torch(getattr(self._model, name)) for name in varied}
        self._poses = [wp.to_torch(getattr(self._data, name)) for name in ("qpos", "mocap_pos", "mocap_quat")]
        self._bgra = wp.to_torch(self._context.rgb_data).view(torch.uint8).view(worlds, *size, 4)

    def render(
        self, qpos: torch.Tensor, prop_pos: torch.Tensor | None = None, prop_quat: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns a new uint8 RGB tensor [poses, height, width, 3] on the device. Fewer poses take less time.

        Args:
            qpos: [poses, nq].
            prop_pos, prop_quat: [poses, mocap bodies, 3 and 4], wxyz. None: they stay where they are.
        """
        data = copy.copy(self._data)
        data.nworld = count = len(qpos)
        with shared_stream(self.device), wp.ScopedDevice(self._warp_device):
            for live, given in zip(self._poses, (qpos, prop_pos, prop_quat), strict=True):
                if given is not None:
                    live[:count] = given
            for stage in (mjw.kinematics, mjw.com_pos, mjw.camlight):
                stage(self._model, data)
            mjw.refit_bvh(self._model, data, self._context)
            mjw.render(self._model, data, self._context)
            return self._bgra[:count, ..., :3].flip(-1)
