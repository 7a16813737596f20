"""The resizing and padding of a policy's training images, which LeRobot's processors leave to the caller."""

from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch.nn import functional

from motion_lib.errors import InputError, blamed_on
from protomotions_eval.config import Config
from protomotions_eval.lerobot.checkpoint import read_json
from protomotions_eval.remote import arena

MAX_PIXELS_A_SIDE = 4096
_Side = Annotated[int, Field(gt=0, le=MAX_PIXELS_A_SIDE)]
_Margin = Annotated[int, Field(ge=0, le=MAX_PIXELS_A_SIDE)]


class _Resize(Config):
    size: tuple[_Side, _Side]
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    antialias: Literal[True] = True

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        return functional.interpolate(images, self.size, mode=self.interpolation, antialias=True)


class _Pad(Config):
    padding: _Margin | tuple[_Margin] | tuple[_Margin, _Margin] | tuple[_Margin, _Margin, _Margin, _Margin]
    """In torchvision's order: left, top, right, bottom."""
    fill: float = 0.0
    padding_mode: Literal["constant"] = "constant"

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        left, top, right, bottom = (4 * ((self.padding,) if isinstance(self.padding, int) else self.padding))[:4]
        return functional.pad(images, (left, right, top, bottom), value=self.fill)


_STEPS: dict[str, type[_Resize | _Pad]] = {"Resize": _Resize, "Pad": _Pad}


class Framing:
    """The `Resize` and `Pad` of `train_config.json`, as HumanoidArena's server applies them. Augmentation is not."""

    def __init__(self, folder: Path) -> None:
        file = folder / "train_config.json"
        training = read_json(file) if file.is_file() else {}
        with blamed_on(file.name):
            self._steps = _steps(training.get("dataset", {}).get("image_transforms", {}))

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """From uint8 [rows, height, width, 3] to float [rows, 3, height, width], in 0 to 1."""
        framed = images.permute(0, 3, 1, 2).contiguous() / 255
        for step in self._steps:
            framed = step(framed)
        return (framed.clamp(0, 1) * 255).round() / 255 if self._steps else framed

    def camera_size(self, height: int, width: int) -> tuple[int, int]:
        """From the size in the policy's config. LeRobot writes the camera's there, and HumanoidArena the padded one."""
        if max(height, width) > MAX_PIXELS_A_SIDE:
            raise InputError(f"its images are {height} x {width} and the limit is {MAX_PIXELS_A_SIDE} pixels a side")
        framed = self(torch.zeros(1, height, width, 3, dtype=torch.uint8))
        is_padded = any(isinstance(step, _Pad) for step in self._steps) and framed.shape[2:] == (height, width)
        return arena.IMAGE_SIZE if is_padded else (height, width)


def _steps(transforms: dict[str, Any]) -> list[_Resize | _Pad]:
    listed = (transforms.get("tfs") or {}).values() if transforms.get("enable") else []
    kept = [it for it in listed if it.get("type") in _STEPS and it.get("weight", 1) > 0]
    if len(kept) > 1 and (transforms.get("random_order") or transforms.get("max_num_transforms", 3) < len(kept)):
        raise InputError("it resizes and pads at random; train with random_order off and max_num_transforms for both")
    return [_STEPS[it["type"]].load(overrides=it.get("kwargs")) for it in kept]
