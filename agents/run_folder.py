"""Checks that a run may write to its folder, and takes over the settings of a checkpoint."""

import hashlib
from pathlib import Path

from agents.checkpoints import RunRecord
from agents.config import TrainConfig
from motion_lib.errors import InputError, error_context
from motion_lib.paths import user_path
from protomotions_eval.evaluator.reweighting import FAILURE_LISTS
from protomotions_eval.integrations.periodic import TRAINING_EVAL_NAME
from protomotions_eval.policies.checkpoint import SUFFIX, Checkpoint

LAST, BEST = f"last{SUFFIX}", f"best{SUFFIX}"
VALIDATION = "validation"


def check_folder(out: Path, config: TrainConfig, validating: bool) -> None:
    """Refuses a run that would replace one of its inputs, or files that it did not write."""
    results = [out / TRAINING_EVAL_NAME, *[out / VALIDATION] * validating]
    for path in _inputs(config):
        if any(path.resolve().is_relative_to(own.resolve()) for own in (out / LAST, out / BEST, *results)):
            raise InputError(f"{path}: the run would replace this input; copy it elsewhere, or choose another --out")

    if (out / LAST).exists():
        refuse_if_in_use(*(folder for folder in results if not (folder / "summary.json").exists()))
    elif (out / BEST).exists():
        raise InputError(
            f"{out / BEST}: a new run would replace it; choose another --out, or copy it to {LAST} to resume from it"
        )
    else:
        refuse_if_in_use(*results, out / FAILURE_LISTS)


def refuse_if_in_use(*folders: Path) -> None:
    for folder in folders:
        if folder.is_file() or any(folder.glob("[!.]*")):
            raise InputError(f"{folder}: this run did not write what is there; move it, or choose another --out")


def with_model_of(checkpoint: Checkpoint, config: TrainConfig) -> TrainConfig:
    """Returns the config with the checkpoint's network and contract. Raises if the user has set different ones."""
    network = checkpoint.header.network
    # The keys of the network that the user has not set are the checkpoint's, not the defaults.
    asked = network.model_copy(update=config.network.model_dump(exclude_unset=True))
    config = config.model_copy(update={"network": asked})
    return _with_unchangeable(config, network=network, contract=checkpoint.header.contract)


def continuing(checkpoint: Checkpoint, config: TrainConfig) -> TrainConfig:
    """Fills the config's unset keys from the checkpoint's run. Raises if the config describes another run."""
    stored = checkpoint.header.trainer["config"]
    origin = None if stored["init_from"] is None else Path(stored["init_from"])
    if config.init_from is not None and not _is_same_file(config.init_from, origin, RunRecord.of(checkpoint)):
        raise InputError(
            f"its run started from {origin or 'scratch'}, not from {config.init_from}; "
            "choose another --out, or remove init_from to resume it"
        )
    config = _with_unchangeable(with_model_of(checkpoint, config), seed=stored["seed"]).resuming(stored)
    return config.model_copy(update={"init_from": origin, "evaluator": config.evaluator.resuming(stored["evaluator"])})


def file_sha256(path: Path) -> str:
    with error_context(path):
        return hashlib.sha256(path.read_bytes()).hexdigest()


def _is_same_file(path: Path, origin: Path | None, record: RunRecord) -> bool:
    """Returns whether `path` is the run's `init_from` file, which may have been moved, removed or overwritten."""
    if origin is None or path == origin:
        return path == origin
    return path.name == origin.name if record.init_sha256 is None else file_sha256(path) == record.init_sha256


def _with_unchangeable(config: TrainConfig, **saved: object) -> TrainConfig:
    for key, value in saved.items():
        if key in config.model_fields_set and getattr(config, key) != value:
            raise InputError(f"it has another {key} than the config; remove that key, or train into another folder")
    return config.model_copy(update=saved)


def _inputs(config: TrainConfig) -> list[Path]:
    reweighting = config.evaluator.reweighting
    names = (*(config.only or ()), *(config.exclude or ()), *(reweighting.exclude if reweighting else ()))
    lists = [path for path in map(user_path, names) if path.is_file()]
    paths = (config.init_from, *(config.motions or ()), *(config.validation_motions or ()), *lists)
    return [path for path in paths if path is not None]
