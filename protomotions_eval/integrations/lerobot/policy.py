"""A LeRobot checkpoint as a `ChunkPolicy`. Loading downloads nothing and runs no code from the checkpoint."""

import copy
import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch.nn import functional

from motion_lib.errors import InputError, error_context
from motion_lib.paths import user_path
from protomotions_eval.integrations.lerobot import ACTION, STATE, importing_lerobot
from protomotions_eval.integrations.remote import arena
from protomotions_eval.runtime.kernels import open_device
from protomotions_eval.runtime.rowwise import fixed_arithmetic, fixed_blocks
from protomotions_eval.tasks.policy import STATE_SIZE, ChunkPolicy, Sight, check_action_width
from protomotions_eval.utils.config import Config

_SUBFOLDERS = ".", "pretrained_model", "checkpoints/last/pretrained_model"
_PROCESSOR_FILES = "policy_preprocessor.json", "policy_postprocessor.json"
# Processors may come only from these modules. LeRobot itself would also import its scripts and hardware drivers.
_STEP_MODULES = "lerobot.processor.", "lerobot.policies."
_MAX_JSON_BYTES = 16 * 2**20
_MAX_IMAGE_SIDE = 4096
_Side = Annotated[int, Field(gt=0, le=_MAX_IMAGE_SIDE)]
_Margin = Annotated[int, Field(ge=0, le=_MAX_IMAGE_SIDE)]

_ROWS_PER_CALL = {"cpu": 4, "cuda": 64}
# These policy types keep all history in the policy's attributes, and draw all noise from torch's global generator.
_KNOWN_TYPES = "act", "diffusion", "multi_task_dit"
_MAX_HISTORIES = 1024  # Each env's history holds its latest images on the device.


def load_lerobot(path: str | Path, device: str | torch.device | None = None) -> ChunkPolicy:
    """Loads a LeRobot checkpoint as a camera policy for `score_task`, without network access.

    Args:
        path: A `pretrained_model/` folder, the folder above it, or a training run, whose last checkpoint is used.
        device: The device that runs the policy. The default is the GPU if there is one.
    """
    path = user_path(path)
    folder = next((path / name for name in _SUBFOLDERS if (path / name / "config.json").is_file()), None)
    if folder is None:
        raise InputError(f"{path}: it has no config.json; give LeRobot's pretrained_model/ folder, or the one above it")
    device = open_device(None if device is None else str(device))
    with importing_lerobot():
        import lerobot  # noqa: F401
    with error_context(folder), _hub_offline(), _seeded_rng(device, 0):
        try:
            checkpoint = _open_checkpoint(folder, device)
            config = checkpoint.model.config
            kind = _BatchedPolicy if config.type == "act" and not _observes_every_step(config) else _PerEnvPolicy
            return kind(folder, checkpoint, device)
        except InputError:
            raise
        except Exception as error:  # LeRobot and its dependencies share no exception class for a bad file.
            raise InputError(
                f"LeRobot cannot run it offline ({type(error).__name__}: {' '.join(str(error).split()):.400}); "
                "check its files, or serve it from the environment that trained it"
            ) from error


class _Checkpoint(NamedTuple):
    """LeRobot's model and processors. Normalisation is done by the processors, not by the model."""

    model: Any
    preprocess: Any
    postprocess: Any


def _open_checkpoint(folder: Path, device: torch.device) -> _Checkpoint:
    if _read_json(folder / "config.json").get("use_peft") or (folder / "adapter_config.json").exists():
        raise InputError("it is a PEFT adapter of a model that is elsewhere; merge it into that model and save it")
    pre_steps, post_steps = (_step_names(folder / name) for name in _PROCESSOR_FILES)
    with importing_lerobot():
        from lerobot.configs.policies import PreTrainedConfig
        from lerobot.policies.factory import get_policy_class, make_pre_post_processors

    config = PreTrainedConfig.from_pretrained(folder, trust_remote_code=False)
    config.device = str(device)
    # The checkpoint has the backbone's weights, but torchvision would first download ImageNet's.
    config.pretrained_backbone_weights = None
    model = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
    moved = {"device_processor": {"device": str(device)}}
    processors = make_pre_post_processors(
        config,
        pretrained_path=folder,
        preprocessor_overrides=moved if "device_processor" in pre_steps else None,
        postprocessor_overrides=moved if "device_processor" in post_steps else None,
    )
    return _Checkpoint(model, *processors)


def _read_json(path: Path) -> dict[str, Any]:
    with error_context(path.name):
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise InputError(f"it is larger than the limit of {_MAX_JSON_BYTES >> 20} MiB; save the checkpoint again")
        try:
            return dict(json.loads(path.read_text("utf-8")))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"it is not a JSON object ({error}); save the checkpoint again") from None


def _step_names(path: Path) -> list[str]:
    if not path.is_file():
        fix = "convert an old checkpoint with python -m lerobot.processor.migrate_policy_normalization"
        raise InputError(f"it has no {path.name}; {fix}")
    steps = _read_json(path)["steps"]
    for step in steps:
        if "registry_name" not in step and not step["class"].startswith(_STEP_MODULES):
            raise InputError(f"{path.name} would import {step['class']!r}; only LeRobot's own processors are run")
    return [step.get("registry_name") for step in steps]


class _LeRobotPolicy(ChunkPolicy):
    def __init__(self, folder: Path, checkpoint: _Checkpoint, device: torch.device) -> None:
        self._checkpoint, self._device, self._transforms = checkpoint, device, _ImageTransforms(folder)
        self._camera, height, width = _camera(checkpoint.model.config)
        self._camera_size = self.image_size = self._transforms.camera_size(height, width)
        digest = hashlib.sha256()
        for path in sorted([*folder.glob("[!.]*.json"), *folder.glob("[!.]*.safetensors")]):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        self.source, self.digest = str(folder), digest.hexdigest()

    def _batch(self, sight: Sight, rows: torch.Tensor) -> dict[str, Any]:
        images, state = (it[rows].to(self._device) for it in (sight.images, sight.state))
        return self._checkpoint.preprocess(
            {self._camera: self._transforms(images), STATE: state.float(), "task": [sight.instruction] * len(rows)}
        )

    def _warm_up(self, rows: int) -> torch.Tensor:
        """Predicts on `rows` copies of one input, so that what the model loads lazily is loaded while offline."""
        image = torch.randint(256, (*self._camera_size, 3), dtype=torch.uint8)
        images, state = image.expand(rows, -1, -1, -1), torch.rand(STATE_SIZE).expand(rows, -1)
        self.reset(range(rows), [0] * rows)
        return self.predict(Sight(range(rows), images, state, "Stand still."))


class _BatchedPolicy(_LeRobotPolicy):
    """Runs ACT, which has no history or noise, in batches of a fixed size so that the rounding is always the same."""

    def __init__(self, folder: Path, checkpoint: _Checkpoint, device: torch.device) -> None:
        super().__init__(folder, checkpoint, device)
        self._rows = _ROWS_PER_CALL[device.type]
        chunks = self._warm_up(self._rows)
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
    chunks: int = 0


class _PerEnvPolicy(_LeRobotPolicy):
    """Runs a policy one env at a time through LeRobot's `select_action`, with noise from the episode's seed."""

    def __init__(self, folder: Path, checkpoint: _Checkpoint, device: torch.device) -> None:
        super().__init__(folder, checkpoint, device)
        config = checkpoint.model.config
        self._has_history, self._steps = _observes_every_step(config), _steps_per_chunk(checkpoint)
        self._episodes: dict[int, _Episode] = {}
        self.repeatable = config.type in _KNOWN_TYPES
        self.max_envs = _MAX_HISTORIES if self._has_history else None
        self._warm_up(1)

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> None:
        shared = self._checkpoint.model
        for slot, seed in zip(slots, seeds, strict=True):
            # The copy has its own history queues and shares the networks.
            model = copy.deepcopy(shared, {id(it): it for it in shared.children()}) if self._has_history else shared
            model.reset()
            self._episodes[slot] = _Episode(model, seed)

    def predict(self, sight: Sight) -> torch.Tensor:
        with fixed_arithmetic(self._device):
            return torch.stack([self._chunk(sight, row) for row in range(len(sight.slots))])

    def _chunk(self, sight: Sight, row: int) -> torch.Tensor:
        episode = self._episodes[sight.slots[row]]
        episode.chunks += 1
        if not self._has_history:
            for part in self._checkpoint:
                part.reset()
        seed = int.from_bytes(hashlib.sha256(f"{episode.seed}|{episode.chunks}".encode()).digest()[:4])
        with _seeded_rng(self._device, seed):
            batch = self._batch(sight, torch.tensor([row]))
            outputs = [episode.model.select_action(dict(batch)) for _ in range(self._steps)]
            actions = (output[ACTION] if isinstance(output, dict) else output for output in outputs)
            return torch.cat([self._checkpoint.postprocess(action) for action in actions])


def _observes_every_step(config: Any) -> bool:
    return config.n_obs_steps > 1 or getattr(config, "temporal_ensemble_coeff", None) is not None


def _steps_per_chunk(checkpoint: _Checkpoint) -> int:
    from lerobot.processor.relative_action_processor import RelativeActionsProcessorStep

    config = checkpoint.model.config
    if _observes_every_step(config):
        if config.type not in _KNOWN_TYPES:
            raise InputError(f"history is kept only for {', '.join(_KNOWN_TYPES)}; train {config.type} without it")
        if any(isinstance(step, RelativeActionsProcessorStep) and step.enabled for step in checkpoint.preprocess.steps):
            raise InputError("relative actions do not go with history or temporal ensembling; train without either")
        return 1
    if config.type in _KNOWN_TYPES:
        return config.n_action_steps
    return checkpoint.model.chunk_inference_spec().execution_steps  # It raises if the policy has other memory.


def _camera(config: Any) -> tuple[str, int, int]:
    """Returns the key, height and width of the policy's image, and checks that its inputs and outputs fit a task."""
    inputs = {key: tuple(it.shape) for key, it in config.input_features.items() if "empty_camera" not in key}
    cameras = [key for key in config.image_features if key in inputs]
    if len(cameras) != 1 or inputs.keys() != {*cameras, STATE} or inputs[STATE] != (STATE_SIZE,):
        takes = ", ".join(f"{key} {list(shape)}" for key, shape in inputs.items())
        raise InputError(f"it takes {takes}; a task gives one image and {STATE} [{STATE_SIZE}]")
    check_action_width(config.action_feature.shape[0])
    return cameras[0], *inputs[cameras[0]][1:]


class _Resize(Config):
    size: tuple[_Side, _Side]
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    antialias: Literal[True] = True

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        return functional.interpolate(images, self.size, mode=self.interpolation, antialias=True)


class _Pad(Config):
    padding: _Margin | tuple[_Margin] | tuple[_Margin, _Margin] | tuple[_Margin, _Margin, _Margin, _Margin]
    """The margins are in torchvision's order: left, top, right, bottom."""
    fill: float = 0.0
    padding_mode: Literal["constant"] = "constant"

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        left, top, right, bottom = (4 * ((self.padding,) if isinstance(self.padding, int) else self.padding))[:4]
        return functional.pad(images, (left, right, top, bottom), value=self.fill)


_TRANSFORMS: dict[str, type[_Resize | _Pad]] = {"Resize": _Resize, "Pad": _Pad}


class _ImageTransforms:
    """Applies the `Resize` and `Pad` of `train_config.json` but no augmentation, as HumanoidArena's server does."""

    def __init__(self, folder: Path) -> None:
        file = folder / "train_config.json"
        training = _read_json(file) if file.is_file() else {}
        with error_context(file.name):
            config = training.get("dataset", {}).get("image_transforms", {})
            listed = (config.get("tfs") or {}).values() if config.get("enable") else []
            kept = [it for it in listed if it.get("type") in _TRANSFORMS and it.get("weight", 1) > 0]
            if len(kept) > 1 and (config.get("random_order") or config.get("max_num_transforms", 3) < len(kept)):
                fix = "train with random_order off and max_num_transforms for both"
                raise InputError(f"it resizes and pads at random; {fix}")
            self._steps = [_TRANSFORMS[it["type"]].load(overrides=it.get("kwargs")) for it in kept]

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """Maps uint8 [rows, height, width, 3] to floats from 0 to 1, [rows, 3, height, width]."""
        images = images.permute(0, 3, 1, 2).contiguous() / 255
        for step in self._steps:
            images = step(images)
        return (images.clamp(0, 1) * 255).round() / 255 if self._steps else images

    def camera_size(self, height: int, width: int) -> tuple[int, int]:
        """Infers the camera's size from the config's. HumanoidArena stores the padded size there instead."""
        if max(height, width) > _MAX_IMAGE_SIDE:
            raise InputError(f"its images are {height} x {width} and the limit is {_MAX_IMAGE_SIDE} pixels a side")
        transformed = self(torch.zeros(1, height, width, 3, dtype=torch.uint8))
        is_padded = any(isinstance(step, _Pad) for step in self._steps) and transformed.shape[2:] == (height, width)
        return arena.IMAGE_SIZE if is_padded else (height, width)


@contextmanager
def _hub_offline() -> Iterator[None]:
    """Restricts the Hugging Face Hub to its cache on disk."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


@contextmanager
def _seeded_rng(device: torch.device, seed: int) -> Iterator[None]:
    """Seeds torch's global generators, and restores their state afterwards."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(seed)
        yield
