"""The checkpoints that folders of results hold, each pooled over its seeds, and whether two can be compared."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from motion_lib.errors import InputError
from motion_lib.paths import distinct_names
from protomotions_eval.results.provenance import differences
from protomotions_eval.results.result import is_exact
from protomotions_eval.results.statistics import Estimate, estimate
from protomotions_eval.results.stored import StoredResult, load_result, read_versioned

SWEEP_FILE, SWEEP_VERSION = "sweep.json", 1
RUN_SUMMARIES = "*/*/seed_*/summary.json"
"""A glob for the summaries in a sweep's folder."""

ALLOWABLE = ("engine", "robot", "physics_timestep", "max_steps", "start_lift", "tracker", "lookahead", "camera")
"""Settings that must agree, unless the difference between them is what the user wants to measure."""
_HINTS = {key: f", or pass --allow {key}" for key in ALLOWABLE} | {"rule": ", or pass one that both have with --rule"}
# Other keys of a task's provenance, such as the image size, belong to the policy and may differ.
_TASK_SETTINGS = {"tracker": "tracker_sha256", "lookahead": "lookahead", "camera": "camera"}


class _Sweep(BaseModel):
    labels: dict[str, str] = {}
    modes: list[str] = []
    seeds: list[int] = []
    errors: dict[str, str] = {}


@dataclass(frozen=True)
class Checkpoint:
    label: str
    folders: Sequence[Path] = ()
    """The folder of its result for each mode and seed."""
    error: str | None = None
    """Why the sweep lacks some or all of its results."""


@dataclass(frozen=True)
class Pooled:
    """One checkpoint's episodes in one mode, over all seeds and repeats."""

    runs: dict[int, StoredResult]
    """By seed, in order."""
    rule: str

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([run.columns[name] for run in self.runs.values()])

    @property
    def first(self) -> StoredResult:
        return next(iter(self.runs.values()))

    def verdicts(self, field: str) -> np.ndarray:
        """Returns the column `success`, `failure` or `steps` under the rule."""
        names = (field if run.summary["rule"] == self.rule else f"{field}/{self.rule}" for run in self.runs.values())
        return np.concatenate([run.columns[name] for run, name in zip(self.runs.values(), names, strict=True)])

    def conditions(self) -> dict[str, np.ndarray]:
        drawn = [run.conditions for run in self.runs.values()]
        shared = [factor for factor in drawn[0] if all(factor in others for others in drawn)]
        return {factor: np.concatenate([it[factor] for it in drawn]) for factor in shared}

    def clips(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the clips' names in the order of their hashes, and each episode's index into them."""
        _, first, places = np.unique(self.column("clip_sha256"), return_index=True, return_inverse=True)
        return self.column("clip")[first], places

    def exact(self) -> np.ndarray:
        """Returns, for each episode, whether nothing in it is random."""
        return np.concatenate([is_exact(run.provenance, run.columns["repeat"]) for run in self.runs.values()])

    def success(self) -> Estimate:
        return estimate(self.verdicts("success"), self.clips()[1], self.exact())


def find_checkpoints(folders: Sequence[Path]) -> list[Checkpoint]:
    """Lists the checkpoints under distinct labels. A folder is one result, a sweep, or a sweep's checkpoint or mode."""
    found = [(folder.resolve(), checkpoint) for folder in folders for checkpoint in _checkpoints_in(folder)]
    places = [(it.label, (*folder.parts, it.label) if it.label else folder.parts) for folder, it in found]
    labels = distinct_names([(label or parts[-1], parts) for label, parts in places])
    return [replace(checkpoint, label=label) for (_, checkpoint), label in zip(found, labels, strict=True)]


def load_checkpoint(checkpoint: Checkpoint, rule: str | None) -> dict[str, Pooled]:
    """Loads its results and pools them by mode. A `rule` of None means their primary one."""
    runs = [load_result(folder, metrics=False) for folder in checkpoint.folders]
    modes: dict[str, dict[int, StoredResult]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: (_mode_order(run.summary["mode"]), run.provenance["seed"])):
        if rule is not None and rule not in run.summary["rules"]:
            raise InputError(f"{run.folder} has no rule {rule!r}; choose from {', '.join(run.summary['rules'])}")
        seeds = modes[run.summary["mode"]]
        if (other := seeds.setdefault(run.provenance["seed"], run)) is not run:
            raise InputError(f"{other.folder} and {run.folder} have the same mode and seed; remove one")
        if run.provenance.get("checkpoint_sha256") != runs[0].provenance.get("checkpoint_sha256"):
            raise InputError(f"{runs[0].folder} and {run.folder} are of different checkpoints; sweep again")
        first = seeds[min(seeds)]
        check_settings((str(first.folder), str(run.folder)), settings_of(first, rule), settings_of(run, rule), None)
    return {mode: Pooled(seeds, rule or seeds[min(seeds)].summary["rule"]) for mode, seeds in modes.items()}


def settings_of(result: StoredResult, rule: str | None) -> dict[str, Any]:
    """Returns all that decides a verdict besides the policy, the clips and the seed."""
    origin, rule = result.provenance, rule or result.summary["rule"]
    evaluator, task = origin["evaluator"], origin.get("task")
    return {
        "task": task and task["name"],
        "rule": rule,
        "limits": [criterion["limits"] for criterion in evaluator["criteria"] if criterion["name"] == rule],
        "mode": evaluator["mode"],
        "repeats": evaluator["repeats"],
        "start_nudge": evaluator.get("start_nudge", 0.0),
        "max_steps": result.summary["max_steps"],
        "start_lift": evaluator.get("start_lift"),
        "robot": origin.get("robot"),
        "engine": origin["engine"],
        "control_fps": origin["contract"]["control_fps"],
        "physics_timestep": origin.get("physics_timestep"),
        **{key: task.get(source) for key, source in _TASK_SETTINGS.items() if task},
    }


def check_settings(
    names: tuple[str, str], ours: dict[str, Any], theirs: dict[str, Any], allow: Collection[str] | None
) -> list[str]:
    """Refuses settings that differ, and returns a sentence for each difference that is allowed."""
    ours, theirs, allowed = dict(ours), dict(theirs), []
    for key, a in ours.items():
        if isinstance(a, dict) and isinstance(b := theirs[key], dict):
            # A later release may record more about a mode or a robot. A model's hash makes its file's name irrelevant.
            shared = [part for part in a if part in b and (part != "model" or "model_sha256" not in a.keys() & b)]
            ours[key], theirs[key] = ({part: it[part] for part in shared} for it in (a, b))
    for difference in differences(ours, theirs):
        if difference.key not in (allow or ()):
            hint = "" if allow is None else _HINTS.get(difference.key, "")
            raise InputError(f"{difference.describe(*names)}; score both with the same settings{hint}")
        allowed.append(difference.describe(*names))
    return allowed


def _checkpoints_in(folder: Path) -> list[Checkpoint]:
    """Lists one folder's checkpoints. Outside a sweep the label is empty, and the caller derives it from the path."""
    if (folder / SWEEP_FILE).exists():
        return _checkpoints_of_sweep(folder)
    for pattern in ("summary.json", "seed_*/summary.json", "*/seed_*/summary.json"):
        if results := sorted(file.parent for file in folder.glob(pattern)):
            return [Checkpoint("", results)]
    problem = "it holds no results" if folder.is_dir() else "there is no such folder"
    raise InputError(f"{folder}: {problem}; give a folder that `score` or `sweep` wrote, or a checkpoint's within it")


def _checkpoints_of_sweep(folder: Path) -> list[Checkpoint]:
    """Lists them in the sweep's order, with the runs that all complete ones share, including earlier sweeps' runs."""
    sweep = _Sweep.model_validate(read_versioned(folder / SWEEP_FILE, SWEEP_VERSION, _Sweep))
    runs: dict[str, set[str]] = {label: set() for label in sweep.labels}
    for file in sorted(folder.glob(RUN_SUMMARIES)):
        label, mode, seed = file.parts[-4:-1]
        runs.setdefault(label, set()).add(f"{mode}/{seed}")
    unbroken = [own for label, own in runs.items() if label not in sweep.errors]
    planned = {f"{mode}/seed_{seed}" for mode in sweep.modes for seed in sweep.seeds} or set().union(*unbroken)
    shared = set.intersection(*[own for own in unbroken if own >= planned] or [planned])
    checkpoints = []
    for label in runs | sweep.errors:
        missing = ", ".join(sorted(planned - runs.get(label, set())))
        error = f"it has no result for {missing or 'any mode'}; sweep it again" if missing or not shared else None
        checkpoints.append(
            Checkpoint(label, [folder / label / it for it in sorted(shared)], sweep.errors.get(label, error))
        )
    return checkpoints


def _mode_order(mode: str) -> tuple[bool, bool, str]:
    return mode != "nominal", mode != "base_test", mode
