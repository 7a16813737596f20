"""Evaluation as a part of a training run: logged, kept on disk, and never the end of the run by accident."""

import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING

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
OF_TRAINING_CLIPS = "eval"

_log = logging.getLogger(__name__)


class PeriodicEvaluation:
    """Call it on every rank with the epoch. It writes tags under `name` and the latest result to `folder/name`.

    The one under the default name is that of the training clips. It also keeps each evaluation's failed clips, where
    `reweighting.exclude` looks for them. Without a `folder`, no file is written.
    """

    def __init__(
        self, evaluator: MimicEvaluator, fabric: "Fabric", folder: str | Path | None, name: str = OF_TRAINING_CLIPS
    ) -> None:
        self.evaluator, self._fabric, self._name = evaluator, fabric, name
        self._folder = None if folder is None else user_path(folder)
        self.failures_in_a_row = 0
        self._created, self._seconds = time.perf_counter(), 0.0

    def __call__(self, epoch: int, *, reweight: bool = True) -> Result | None:
        """None if the evaluation failed. It then moved no weight; the third failure in a row is raised.

        Args:
            reweight: False scores the whole library and moves no weight. A run's closing evaluation needs that if it
                is off the schedule, so that a run that is extended equals a longer one.
        """
        started = time.perf_counter()
        try:
            result = self.evaluator.evaluate() if reweight else self.score_library()
        except Exception as error:
            self.failures_in_a_row += 1
            self._fabric.log_dict({f"{self._name}/errors_in_a_row": self.failures_in_a_row}, epoch)
            if self.failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
                raise RuntimeError(f"{MAX_FAILURES_IN_A_ROW} evaluations in a row failed; the last: {error}") from error
            if shortage := shortage_behind(error):
                _log.error("the evaluation at epoch %d failed; training goes on: %s", epoch, shortage)
            else:
                _log.exception("the evaluation at epoch %d failed; training goes on", epoch)
            return None
        self.failures_in_a_row = 0
        self._record(result, epoch, started)
        if self._fabric.is_global_zero and self._folder is not None and self._name == OF_TRAINING_CLIPS:
            names = (self._folder / self._name / "failed_clips.txt").read_bytes()
            write_atomically(self._folder / FAILURE_LISTS, {f"epoch_{epoch:08}.txt": names})
        return result

    def baseline(self, epoch: int) -> Result:
        """The evaluation before a run's first update. It moves no weight and keeps no list of failed clips.

        An error is raised at once, since no training is lost by it yet.
        """
        started = time.perf_counter()
        result = self.score_library()
        self._record(result, epoch, started)
        return result

    def score_library(self) -> Result:
        """Scores every clip, and neither moves a weight nor writes anything."""
        evaluator = self.evaluator
        return evaluator.evaluate_jobs(evaluator.table.jobs_of(np.arange(len(evaluator.motion_lib))))[0]

    def _record(self, result: Result, epoch: int, started: float) -> None:
        if self._fabric.is_global_zero and self._folder is not None:
            save_result(result, self._folder / self._name)
        self._seconds += time.perf_counter() - started
        self._log_tags(result, epoch)

    def _log_tags(self, result: Result, epoch: int) -> None:
        scalars = tags.scalars(result, self._name)
        scalars[f"{self._name}/share_of_wall_time"] = self._seconds / (time.perf_counter() - self._created)
        if self.evaluator.reweighter is not None:
            scalars |= tags.sampling_scalars(self.evaluator.motion_manager.weights)
        self._fabric.log_dict(scalars, epoch)
        for logger in self._fabric.loggers if self._fabric.is_global_zero else ():
            # Fabric's loggers take only numbers; TensorBoard's writer takes text too.
            if add_text := getattr(getattr(logger, "experiment", None), "add_text", None):
                add_text(f"{self._name}/worst_clips", tags.worst_clips(result), epoch)
