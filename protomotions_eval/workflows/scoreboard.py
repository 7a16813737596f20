"""What `watch` has scored, on disk: a result and a point of each curve for every checkpoint, and the best of them."""

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict
from torch.utils.tensorboard import SummaryWriter

from motion_lib.errors import InputError
from protomotions_eval.model.contract import Contract
from protomotions_eval.reporting import tags
from protomotions_eval.results.provenance import differences
from protomotions_eval.results.result import Result
from protomotions_eval.results.stored import load_summary, read_versioned, save_result
from protomotions_eval.utils.files import remove_unfinished, write_atomically
from protomotions_eval.utils.ownership import check_replaceable

FORMAT_VERSION = 1
INDEX, CURVES, KEPT = "watch.json", "tensorboard", "checkpoint"


class Scored(BaseModel):
    """One checkpoint's score under the primary rule, as `watch.json` lists it."""

    model_config = ConfigDict(frozen=True)

    checkpoint: str
    """Its path in the run's folder."""
    iteration: int
    success_rate: float
    progress: float
    local_pos_error: float | None
    sha256: str
    stamp: str
    """The file's size and modification time, by which a restarted `watch` skips it without reading it."""

    @property
    def merit(self) -> tuple[float, ...]:
        """The sort key of `Scoreboard.best`. It breaks ties in the success rate, which are common on few clips."""
        error = float("inf") if self.local_pos_error is None else self.local_pos_error
        return self.success_rate, self.progress, -error, self.iteration


class _Index(BaseModel):
    format_version: int = FORMAT_VERSION
    settings: dict[str, Any] = {}
    best: Scored | None = None
    scored: list[Scored] = []


class Scoreboard:
    """The scores that `watch` has taken in a folder, and the best checkpoint among them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._index = folder, _Index()
        check_replaceable(folder, [INDEX])
        if (folder / INDEX).exists():
            self._index = _Index.model_validate(read_versioned(folder / INDEX, FORMAT_VERSION, _Index))
        remove_unfinished(folder, "*", f"*/{KEPT}")

    @property
    def scored(self) -> list[Scored]:
        """Every checkpoint's score, in the order of scoring."""
        return self._index.scored

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that all of its scores share."""
        return self._index.settings

    @property
    def best(self) -> Scored | None:
        """The best by success rate, then progress, then the lower `local_pos_error`, then the later iteration."""
        return self._index.best

    def results_of(self, scored: Scored) -> Path:
        """Returns the folder of that score's result files."""
        return self.folder / f"{scored.iteration:08}-{scored.sha256[:8]}"

    def contract_of(self, scored: Scored) -> Contract | None:
        """Returns the contract that it was scored with, or None if the user has removed its results."""
        if not (self.results_of(scored) / "summary.json").exists():
            return None
        return Contract.load(overrides=load_summary(self.results_of(scored))["provenance"]["contract"])

    @property
    def best_checkpoint(self) -> Path | None:
        """A copy of the best checkpoint, which the trainer cannot overwrite. Its `contract.yaml` is beside it."""
        return None if self.best is None else self.results_of(self.best) / KEPT / Path(self.best.checkpoint).name

    def check_settings(self, settings: dict[str, Any]) -> None:
        """Refuses settings that differ from those of the scores so far, and records those that are new."""
        if changes := differences(settings, settings | self.settings):
            listed = "; ".join(change.describe("this watch", "the earlier scores") for change in changes)
            raise InputError(f"{self.folder}: {listed}; give the settings that {INDEX} has, or another --out")
        self.settings.update(settings)

    def add(self, result: Result, checkpoint: str, iteration: int, stamp: str, content: bytes) -> Scored:
        """Saves a score. `content` is the checkpoint's file. The index goes last, so a kill only repeats the work."""
        summary, best = result.summary(), self.best
        scored = Scored(
            checkpoint=checkpoint,
            iteration=iteration,
            success_rate=summary["success_rate"],
            progress=summary["progress"],
            local_pos_error=summary["metrics"]["local_pos_error"]["mean"],
            sha256=result.provenance["checkpoint_sha256"],
            stamp=stamp,
        )
        save_result(result, self.results_of(scored))
        # TensorBoard reads files in name order and drops points that a lower step follows. With a file for each
        # iteration the steps are in order, and there is one point for each however often it is written.
        write_atomically(self.folder / CURVES, {f"events.out.tfevents.{iteration:018}": _as_events(result, iteration)})
        if best is None or scored.merit >= best.merit:
            contract = yaml.safe_dump(result.provenance["contract"], sort_keys=False)
            files: dict[str, bytes | str] = {Path(checkpoint).name: content, "contract.yaml": contract}
            write_atomically(self.results_of(scored) / KEPT, files)
            self._index.best = scored
        self.scored.append(scored)
        write_atomically(self.folder, {INDEX: self._index.model_dump_json(indent=2)})
        if best is not None and best is not self.best:
            kept = self.results_of(best) / KEPT
            with suppress(OSError):  # The folder stays if the user has put files of their own in it.
                for name in (Path(best.checkpoint).name, "contract.yaml"):
                    (kept / name).unlink(missing_ok=True)
                kept.rmdir()
        return scored


def _as_events(result: Result, iteration: int) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        with SummaryWriter(folder) as writer:
            for tag, value in tags.scalars(result).items():
                writer.add_scalar(tag, value, iteration)
            writer.add_text("eval/worst_clips", tags.worst_clips(result), iteration)
        (events,) = Path(folder).iterdir()
        return events.read_bytes()
