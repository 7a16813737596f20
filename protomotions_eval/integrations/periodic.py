"""Periodic evaluation during training. It logs and saves each result, and an isolated failure does not stop the run."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from motion_lib.paths import user_path
from protomotions_eval.evaluator.mimic import MimicEvaluator
from protomotions_eval.evaluator.reweighting import FAILURE_LISTS
from protomotions_eval.reporting import tags
from protomotions_eval.results.result import Result
from protomotions_eval.results.stored import save_result
from protomotions_eval.utils.exits import shortage_behind
from protomotions_eval.utils.files import write_atomically

if TYPE_CHECKING:
    from lightning.fabric import Fabric

MAX_FAILURES_IN_A_ROW = 3
TRAINING_EVAL_NAME = "eval"

_log = logging.getLogger(__name__)


class ScalarWriter(Protocol):
    def add_scalar(self, tag: str, value: float, step: int, /) -> None: ...


class TrainingLog(NamedTuple):
    """The rank and the log of a trainer that does not use Lightning Fabric."""

    global_rank: int
    get_writer: Callable[[], ScalarWriter | None]
    """Returns a writer such as TensorBoard's `SummaryWriter`, or None if this rank has none at present."""


class PeriodicEvaluation:
    """Evaluates a policy during training, logs the scores and saves the result. Call it on every rank with the epoch.

    Args:
        fabric: The trainer's Lightning Fabric, whose loggers get the scores, or a `TrainingLog`.
        folder: The run's folder. The latest result is saved in `folder/name`. With None, no file is written.
        name: The prefix of the logged tags. The default is meant for the training clips: with it, each evaluation's
            failed clips are also listed where `reweighting.exclude` looks for them.
    """

    def __init__(
        self,
        evaluator: MimicEvaluator,
        fabric: "Fabric | TrainingLog",
        folder: str | Path | None,
        name: str = TRAINING_EVAL_NAME,
    ) -> None:
        self.evaluator, self._trainer, self._name = evaluator, fabric, name
        self._folder = None if folder is None else user_path(folder)
        self.failures_in_a_row = 0
        self._created, self._seconds = time.perf_counter(), 0.0

    def __call__(self, epoch: int, *, reweight: bool = True) -> Result | None:
        """Evaluates and returns the result. A failure returns None and changes no weight; the third in a row raises.

        Args:
            reweight: With False, the whole library is scored and no sampling weight changes. Use it for a closing
                evaluation that is off the schedule, so that an extended run equals a longer one.
        """
        started = time.perf_counter()
        try:
            result = self.evaluator.evaluate() if reweight else self.score_library()
        except Exception as error:
            self.failures_in_a_row += 1
            self._log_scalars({f"{self._name}/errors_in_a_row": self.failures_in_a_row}, epoch)
            if self.failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
                raise RuntimeError(f"{MAX_FAILURES_IN_A_ROW} evaluations in a row failed; the last: {error}") from error
            if shortage := shortage_behind(error):
                _log.error("the evaluation at epoch %d failed; training goes on: %s", epoch, shortage)
            else:
                _log.exception("the evaluation at epoch %d failed; training goes on", epoch)
            return None
        self.failures_in_a_row = 0
        self._record(result, epoch, started)
        if self._trainer.global_rank == 0 and self._folder is not None and self._name == TRAINING_EVAL_NAME:
            names = (self._folder / self._name / "failed_clips.txt").read_bytes()
            write_atomically(self._folder / FAILURE_LISTS, {f"epoch_{epoch:08}.txt": names})
        return result

    def baseline(self, epoch: int) -> Result:
        """Evaluates before the first update. It changes no sampling weight and writes no list of failed clips.

        An error is raised at once, since there is no training to lose yet.
        """
        started = time.perf_counter()
        result = self.score_library()
        self._record(result, epoch, started)
        return result

    def score_library(self) -> Result:
        """Scores every clip without changing a sampling weight or writing anything."""
        evaluator = self.evaluator
        return evaluator.evaluate_jobs(evaluator.table.jobs_of(np.arange(len(evaluator.env.clips))))[0]

    def _record(self, result: Result, epoch: int, started: float) -> None:
        if self._trainer.global_rank == 0 and self._folder is not None:
            save_result(result, self._folder / self._name)
        self._seconds += time.perf_counter() - started
        scalars = tags.scalars(result, self._name)
        scalars[f"{self._name}/share_of_wall_time"] = self._seconds / (time.perf_counter() - self._created)
        if self.evaluator.reweighter is not None:
            scalars |= tags.sampling_scalars(self.evaluator.motion_manager.weights)
        for writer in self._log_scalars(scalars, epoch):
            if add_text := getattr(writer, "add_text", None):  # Only some writers, such as TensorBoard's, take text.
                add_text(f"{self._name}/worst_clips", tags.worst_clips(result), epoch)

    def _log_scalars(self, scalars: dict[str, float], epoch: int) -> list[object]:
        """Logs the scalars, and returns the writers that they went to on this rank."""
        if not isinstance(trainer := self._trainer, TrainingLog):
            trainer.log_dict(scalars, epoch)
            return [getattr(logger, "experiment", None) for logger in trainer.loggers if trainer.is_global_zero]
        if (writer := trainer.get_writer()) is not None:
            for tag, value in scalars.items():
                writer.add_scalar(tag, value, epoch)
        return [writer]
