"""MuJoCo Warp's batch ray caster, from poses to pixels. It needs no display, and runs on a GPU or a CPU."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import mujoco
import mujoco_warp as mjw
import torch
import warp as wp

from protomotions_eval.runtime.graph import shared_stream

Colour = tuple[float, float, float]

_MAX_LANES = 8  # Each has its own copy of the meshes.


class Renderer:
    """Draws up to `worlds` poses of one model at once. An image depends on nothing but its own pose and fields.

    Args:
        camera: The name of one of the model's cameras.
        size: Height and width, in pixels.
        device: From `open_device`.
        varied: The model's fields that get a row per world, such as `light_dir`, `geom_rgba` or `cam_pos`.
        background: Where a ray meets nothing.
        threads: Warp runs a kernel on one core, so on a CPU the poses are dealt to this many lanes.
        options: For `mujoco_warp.create_render_context`, such as `enabled_geom_groups`.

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
        threads: int = 1,
        **options: Any,
    ) -> None:
        self.size, self.device = size, device
        self._warp_device = wp.device_from_torch(device)
        self._most_lanes = 1 if device.type == "cuda" else min(threads, worlds, _MAX_LANES)
        options = {
            "cam_active": [index == model.camera(camera).id for index in range(model.ncam)],
            "background_color": (*background, 1.0),
            "use_shadows": True,
        } | options
        self._make_lane = partial(_Lane, model, size, -(-worlds // self._most_lanes), varied, options)
        with shared_stream(device), wp.ScopedDevice(self._warp_device):
            self._lanes = [self._make_lane()]
            self.fields = {name: self._lanes[0].inputs[name][[0] * worlds] for name in varied}
        if self._most_lanes > 1:
            self.render(torch.tensor(model.qpos0[None]))  # Loads the kernel, which threads would race to do.

    def render(
        self, qpos: torch.Tensor, prop_pos: torch.Tensor | None = None, prop_quat: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A new uint8 RGB tensor [poses, height, width, 3] on the device. Fewer poses than worlds take less time.

        Args:
            qpos: [poses, nq].
            prop_pos, prop_quat: [poses, mocap bodies, 3 and 4], wxyz. None, on every call: as the model has them.
        """
        given = {"qpos": qpos, "mocap_pos": prop_pos, "mocap_quat": prop_quat} | self.fields
        lanes = min(self._most_lanes, len(qpos))
        shares = [slice(lane, len(qpos), lanes) for lane in range(lanes)]
        with shared_stream(self.device), wp.ScopedDevice(self._warp_device):
            self._lanes += [self._make_lane() for _ in range(lanes - len(self._lanes))]
            for lane, rows in zip(self._lanes, shares, strict=False):
                lane.pose({name: values[rows] for name, values in given.items() if values is not None})
            if lanes == 1:
                return self._lanes[0].draw()
            images = torch.empty(len(qpos), *self.size, 3, dtype=torch.uint8)
            with ThreadPoolExecutor(lanes, "rendering") as pool:
                for rows, drawn in zip(shares, pool.map(_Lane.draw, self._lanes[:lanes]), strict=True):
                    images[rows] = drawn
            return images


class _Lane:
    """The engine's own objects. Use it with its device as Warp's default."""

    def __init__(
        self, model: mujoco.MjModel, size: tuple[int, int], worlds: int, varied: Sequence[str], options: dict[str, Any]
    ) -> None:
        self._model = mjw.put_model(model, batch_sizes=dict.fromkeys(varied, worlds))
        self._data = mjw.make_data(model, nworld=worlds, nconmax=1, njmax=1)  # Nothing is simulated.
        self._context = mjw.create_render_context(
            model, nworld=worlds, cam_res=size[::-1], render_rgb=True, render_depth=False, **options
        )
        self.inputs = {name: wp.to_torch(getattr(self._model, name)) for name in varied}
        self.inputs |= {name: wp.to_torch(getattr(self._data, name)) for name in ("qpos", "mocap_pos", "mocap_quat")}
        self._bgra = wp.to_torch(self._context.rgb_data).view(torch.uint8).view(worlds, *size, 4)
        self._data.nworld = 0
        self.draw()  # Makes the kernel now, on the caller's thread.

    def pose(self, inputs: Mapping[str, torch.Tensor]) -> None:
        self._data.nworld = len(inputs["qpos"])
        for name, values in inputs.items():
            self.inputs[name][: len(values)] = values
        for stage in (mjw.kinematics, mjw.com_pos, mjw.camlight):
            stage(self._model, self._data)
        mjw.refit_bvh(self._model, self._data, self._context)

    def draw(self) -> torch.Tensor:
        mjw.render(self._model, self._data, self._context)
        return self._bgra[: self._data.nworld, ..., :3].flip(-1)
