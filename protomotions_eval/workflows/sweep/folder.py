"""A sweep on disk: `LABEL/MODE/seed_S/` for each run, and `sweep.json`.

A run is done when its `summary.json` exists, and that file records the run's inputs. No separate index can therefore
disagree with the results after a kill, or after the user has removed folders.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from motion_lib.errors import InputError
from protomotions_eval.reporting.checkpoints import RUN_SUMMARIES, SWEEP_FILE, SWEEP_VERSION
from protomotions_eval.reporting.publishing import check_folder
from protomotions_eval.reporting.report.comparison import COMPARISON_FILE
from protomotions_eval.reporting.report.page import PAGE
from protomotions_eval.results import media
from protomotions_eval.results.provenance import differences
from protomotions_eval.results.result import Result
from protomotions_eval.results.stored import load_summary, read_versioned, save_result
from protomotions_eval.utils.files import exclusive, remove_unfinished, write_atomically
from protomotions_eval.utils.ownership import check_replaceable, is_ours


class Run(NamedTuple):
    label: str
    mode: str
    seed: int


class _Plan(BaseModel):
    labels: dict[str, str]


class SweepFolder:
    """A sweep's folder and its finished runs. Open it with `locked`.

    Attributes:
        labels: The path or URL of every checkpoint that has results here, by label.
        done: The hashes and settings of every finished run, including those of earlier sweeps.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.done = {run: self._read(run) for run in self._find_runs()}
        plan = path / SWEEP_FILE
        labels = read_versioned(plan, SWEEP_VERSION, _Plan)["labels"] if plan.exists() else {}
        scored = {run.label for run in self.done}
        self.labels: dict[str, str] = {label: place for label, place in labels.items() if label in scored}

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that its finished runs share. They are empty in a new folder."""
        return next(iter(self.done.values()), {})

    def folder_of(self, run: Run) -> Path:
        return self.path / run.label / run.mode / f"seed_{run.seed}"

    def refuse_other(self, run: Run, expected: Mapping[str, Any]) -> None:
        """Raises unless the finished run was made from the expected hashes and settings."""
        for change in differences(expected, self.done[run]):
            fix = "go back to the earlier settings, or choose another --out"
            if change.key in ("checkpoint", "contract"):
                fix = f"give the new one another label with LABEL=PATH, or remove {self.path / run.label}"
            raise InputError(f"{self.folder_of(run)}: {change.describe('this sweep', 'that run')}; {fix}")

    def save_run(self, run: Run, result: Result, files: Mapping[str, bytes], made_from: Mapping[str, Any]) -> None:
        """Writes the run's media `files` and then its result, so that a finished run always has its media."""
        folder = self.folder_of(run)
        check_folder(folder)
        for stale in ("summary.json", PAGE):  # These remain if the user removed only part of a run.
            (folder / stale).unlink(missing_ok=True)
        media.clear_media(folder)
        if files:
            write_atomically(folder / media.FOLDER, files)
        result.provenance["sweep"]["made_from"] = dict(made_from)
        save_result(result, folder)
        self.done[run] = self._read(run)

    def save_plan(self, checkpoints: Mapping[str, str], plan: Mapping[str, Any], errors: Mapping[str, str]) -> None:
        content = {"format_version": SWEEP_VERSION, "checkpoints": list(checkpoints), **plan, "errors": dict(errors)}
        content["labels"] = self.labels | dict(checkpoints)
        write_atomically(self.path, {SWEEP_FILE: json.dumps(content, indent=2) + "\n"})

    def _find_runs(self) -> Iterator[Run]:
        for summary in sorted(self.path.glob(RUN_SUMMARIES)):
            label, mode, seed = summary.parts[-4:-1]
            if seed[5:].isdecimal() and seed == f"seed_{int(seed[5:])}" and summary.with_name("episodes.csv").exists():
                yield Run(label, mode, int(seed[5:]))

    def _read(self, run: Run) -> dict[str, Any]:
        origin = load_summary(self.folder_of(run))["provenance"]
        if "made_from" not in origin.get("sweep", {}):
            raise InputError(f"{self.folder_of(run)}: no sweep wrote it; move it, or choose another --out")
        clip_settings = (origin.get("motions") or {}).get("settings", {})
        return {"start_nudge": 0.0} | clip_settings | origin["sweep"]["made_from"]  # Release 0.2.0 had no nudge.


@contextmanager
def locked(path: Path) -> Iterator[SweepFolder]:
    if is_ours(path / "summary.json"):
        raise InputError(f"{path}: it holds a single result, whose report would be replaced; choose another --out")
    check_replaceable(path, (SWEEP_FILE, COMPARISON_FILE, PAGE))
    with exclusive(path, "another sweep is writing here; wait for it, or choose another --out"):
        remove_unfinished(path, "*/*/seed_*/**")
        yield SweepFolder(path)
