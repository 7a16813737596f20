"""A `pretrained_model/` folder, opened with no download and with no code run from it."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from motion_lib.errors import InputError, error_context
from protomotions_eval.integrations.lerobot import importing_lerobot

_PLACES = ".", "pretrained_model", "checkpoints/last/pretrained_model"
_PROCESSOR_FILES = "policy_preprocessor.json", "policy_postprocessor.json"
# LeRobot would import any of its modules that a file names, its scripts and hardware drivers among them.
_STEP_MODULES = "lerobot.processor.", "lerobot.policies."
_MAX_JSON_BYTES = 16 * 2**20


class Checkpoint(NamedTuple):
    """LeRobot's own objects. Normalisation is in the processors, not in the model."""

    model: Any
    preprocess: Any
    postprocess: Any


def find_checkpoint(path: Path) -> Path:
    """The folder itself, a step's folder or a training run's."""
    for place in _PLACES:
        if (path / place / "config.json").is_file():
            return path / place
    raise InputError(f"{path}: it has no config.json; give LeRobot's pretrained_model/ folder, or the one above it")


def open_checkpoint(folder: Path, device: torch.device) -> Checkpoint:
    if read_json(folder / "config.json").get("use_peft") or (folder / "adapter_config.json").exists():
        raise InputError("it is a PEFT adapter of a model that is elsewhere; merge it into that model and save it")
    pre_steps, post_steps = (_step_names(folder / name) for name in _PROCESSOR_FILES)
    with importing_lerobot():
        from lerobot.configs.policies import PreTrainedConfig
        from lerobot.policies.factory import get_policy_class, make_pre_post_processors

    config = PreTrainedConfig.from_pretrained(folder, trust_remote_code=False)
    config.device = str(device)
    # The checkpoint has these weights, and yet torchvision would fetch ImageNet's first.
    config.pretrained_backbone_weights = None
    model = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
    moved = {"device_processor": {"device": str(device)}}
    processors = make_pre_post_processors(
        config,
        pretrained_path=folder,
        preprocessor_overrides=moved if "device_processor" in pre_steps else None,
        postprocessor_overrides=moved if "device_processor" in post_steps else None,
    )
    return Checkpoint(model, *processors)


def digest_of(folder: Path) -> str:
    """SHA-256 of the folder's settings and weights."""
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("[!.]*.json"), *folder.glob("[!.]*.safetensors")]):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def read_json(path: Path) -> dict[str, Any]:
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
    steps = read_json(path)["steps"]
    for step in steps:
        if "registry_name" not in step and not step["class"].startswith(_STEP_MODULES):
            raise InputError(f"{path.name} would import {step['class']!r}; only LeRobot's own processors are run")
    return [step.get("registry_name") for step in steps]
