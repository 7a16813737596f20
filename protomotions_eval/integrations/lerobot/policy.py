"""A LeRobot policy as a camera policy."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch.nn import functional

from motion_lib.errors import InputError, error_context
from motion_lib.paths import user_path
from protomotions_eval.integrations.lerobot import ACTION, STATE, importing_lerobot, offline
from protomotions_eval.integrations.lerobot.checkpoint import (
    Checkpoint,
    digest_of,
    find_checkpoint,
    open_checkpoint,
    read_json,
)
from protomotions_eval.integrations.remote import arena
from protomotions_eval.runtime.kernels import open_device
from protomotions_eval.runtime.rowwise import fixed_arithmetic, fixed_blocks
from protomotions_eval.tasks.policy import STATE_SIZE, ChunkPolicy, Sight, check_action_width
from protomotions_eval.utils.config import Config

MAX_PIXELS_A_SIDE = 4096
_Side = Annotated[int, Field(gt=0, le=MAX_PIXELS_A_SIDE)]
_Margin = Annotated[int, Field(ge=0, le=MAX_PIXELS_A_SIDE)]

ROWS_PER_CALL = {"cpu": 4, "cuda": 64}
# All that these remember is in attributes of the policy object, and all their noise is from torch's global generator.
_PLAIN_TYPES = "act", "diffusion", "multi_task_dit"
_MAX_HISTORIES = 1024  # Each holds its last images on the device.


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
        with error_context(file.name):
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


def load_lerobot(path: str | Path, device: str | torch.device | None = None) -> ChunkPolicy:
    """Opens a `pretrained_model/` folder, the folder above it, or a training run's last checkpoint.

    Args:
        device: None: the GPU if there is one.
    """
    folder, device = find_checkpoint(user_path(path)), open_device(None if device is None else str(device))
    with importing_lerobot():
        import lerobot  # noqa: F401
    with error_context(folder), offline(), _own_randomness(device, 0):
        try:
            checkpoint = open_checkpoint(folder, device)
            config = checkpoint.model.config
            kind = _Batched if config.type == "act" and not _looks_every_step(config) else _OneByOne
            return kind(folder, checkpoint, device)
        except InputError:
            raise
        except Exception as error:  # LeRobot and what it loads have no class in common for a bad file.
            raise InputError(
                f"LeRobot cannot run it offline ({type(error).__name__}: {' '.join(str(error).split()):.400}); "
                "check its files, or serve it from the environment that trained it"
            ) from error


class _LeRobotPolicy(ChunkPolicy):
    def __init__(self, folder: Path, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint, self._device, self._framing = checkpoint, device, Framing(folder)
        self._camera, height, width = _camera(checkpoint.model.config)
        self._camera_size = self.image_size = self._framing.camera_size(height, width)
        self.source, self.digest = str(folder), digest_of(folder)

    def _batch(self, sight: Sight, rows: torch.Tensor) -> dict[str, Any]:
        images, state = (it[rows].to(self._device) for it in (sight.images, sight.state))
        seen = {self._camera: self._framing(images), STATE: state.float(), "task": [sight.instruction] * len(rows)}
        return self._checkpoint.preprocess(seen)

    def _try_out(self, rows: int) -> torch.Tensor:
        """The chunks for copies of one sight. What the model loads on first use is loaded now, while offline."""
        image = torch.randint(256, (*self._camera_size, 3), dtype=torch.uint8)
        images, state = image.expand(rows, -1, -1, -1), torch.rand(STATE_SIZE).expand(rows, -1)
        self.reset(range(rows), [0] * rows)
        return self.predict(Sight(range(rows), images, state, "Stand still."))


class _Batched(_LeRobotPolicy):
    """ACT, which has neither memory nor noise. It is always called on the same number of rows, so it rounds alike."""

    def __init__(self, folder: Path, checkpoint: Checkpoint, device: torch.device) -> None:
        super().__init__(folder, checkpoint, device)
        self._rows = ROWS_PER_CALL[device.type]
        chunks = self._try_out(self._rows)
        self.repeatable = bool((chunks == chunks[0]).all())

    def predict(self, sight: Sight) -> torch.Tensor:
        model, _, postprocess = self._checkpoint
        with fixed_arithmetic(self._device):
            chunks = [
                postprocess(model.predict_action_chunk(self._batch(sight, rows))[:, : model.config.n_action_steps])
                for rows in fixed_blocks(len(sight.slots), self._rows)
            ]
        return torch.cat(chunks)[: len(sight.slots)]


@dataclass
class _Episode:
    model: Any
    seed: int
    looks: int = 0


class _OneByOne(_LeRobotPolicy):
    """Any other policy, through LeRobot's `select_action`, with noise from the episode's seed."""

    def __init__(self, folder: Path, checkpoint: Checkpoint, device: torch.device) -> None:
        super().__init__(folder, checkpoint, device)
        config = checkpoint.model.config
        self._remembers, self._steps = _looks_every_step(config), _steps_per_look(checkpoint)
        self._episodes: dict[int, _Episode] = {}
        self.repeatable = config.type in _PLAIN_TYPES
        self.max_envs = _MAX_HISTORIES if self._remembers else None
        self._try_out(1)

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> None:
        shared = self._checkpoint.model
        for slot, seed in zip(slots, seeds, strict=True):
            # A copy has queues of its own, and the same networks.
            model = copy.deepcopy(shared, {id(it): it for it in shared.children()}) if self._remembers else shared
            model.reset()
            self._episodes[slot] = _Episode(model, seed)

    def predict(self, sight: Sight) -> torch.Tensor:
        with fixed_arithmetic(self._device):
            return torch.stack([self._chunk(sight, row) for row in range(len(sight.slots))])

    def _chunk(self, sight: Sight, row: int) -> torch.Tensor:
        episode = self._episodes[sight.slots[row]]
        episode.looks += 1
        if not self._remembers:
            for part in self._checkpoint:
                part.reset()
        seed = int.from_bytes(hashlib.sha256(f"{episode.seed}|{episode.looks}".encode()).digest()[:4])
        with _own_randomness(self._device, seed):
            batch = self._batch(sight, torch.tensor([row]))
            outputs = [episode.model.select_action(dict(batch)) for _ in range(self._steps)]
            actions = (output[ACTION] if isinstance(output, dict) else output for output in outputs)
            return torch.cat([self._checkpoint.postprocess(action) for action in actions])


def _looks_every_step(config: Any) -> bool:
    return config.n_obs_steps > 1 or getattr(config, "temporal_ensemble_coeff", None) is not None


def _steps_per_look(checkpoint: Checkpoint) -> int:
    from lerobot.processor.relative_action_processor import RelativeActionsProcessorStep

    config = checkpoint.model.config
    if _looks_every_step(config):
        if config.type not in _PLAIN_TYPES:
            raise InputError(f"history is kept only for {', '.join(_PLAIN_TYPES)}; train {config.type} without it")
        if any(isinstance(step, RelativeActionsProcessorStep) and step.enabled for step in checkpoint.preprocess.steps):
            raise InputError("relative actions do not go with history or temporal ensembling; train without either")
        return 1
    if config.type in _PLAIN_TYPES:
        return config.n_action_steps
    return checkpoint.model.chunk_inference_spec().execution_steps  # It raises for the other kinds of memory.


def _camera(config: Any) -> tuple[str, int, int]:
    """The key, height and width of its one image. A policy with other inputs or outputs than a task's is refused."""
    inputs = {key: tuple(it.shape) for key, it in config.input_features.items() if "empty_camera" not in key}
    cameras = [key for key in config.image_features if key in inputs]
    if len(cameras) != 1 or inputs.keys() != {*cameras, STATE} or inputs[STATE] != (STATE_SIZE,):
        takes = ", ".join(f"{key} {list(shape)}" for key, shape in inputs.items())
        raise InputError(f"it takes {takes}; a task gives one image and {STATE} [{STATE_SIZE}]")
    check_action_width(config.action_feature.shape[0])
    return cameras[0], *inputs[cameras[0]][1:]


@contextmanager
def _own_randomness(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds torch's global generators, and gives them back as they were."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(seed)
        yield
