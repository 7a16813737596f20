"""A task's episodes as jobs: the repeats of the env's one clip. In a result, each is a clip of its own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from protomotions_eval.evaluator.config import EvaluatorConfig, Trial
from protomotions_eval.evaluator.jobs import FAILED_NON_FINITE, NOT_FAILED, JobTable
from protomotions_eval.results.result import NON_FINITE_REASON, Episodes, MetricColumn, Verdicts
from protomotions_eval.tasks.env import TaskEnv
from protomotions_eval.tasks.staging import Staging
from protomotions_eval.tasks.umpire import APPROACH, DISTANCE, FALL, READINGS, SUCCESS

TIMEOUT = "timeout"

# The metrics that mean something without a reference.
_OF_THE_ROBOT_ALONE = ("normalized_jerk", "high_jerk", "action_delta", "torque", "power", "foot_slip")


class TaskTable(JobTable):
    def __init__(
        self, env: TaskEnv, config: EvaluatorConfig, trials: Sequence[Trial], staging: Staging, has_reference: bool
    ) -> None:
        super().__init__(env, config, trials)
        self.staging, self._has_reference = staging, has_reference

    def verdicts(self, jobs: np.ndarray) -> Verdicts:
        """Of jobs that have ended. To the referee, one that timed out has simply played to its end."""
        failure, steps = self.read("failure", jobs)[:, 0], self.read("survived", jobs)[:, 0]
        reached = self.read("maxima", jobs)[:, self._config.metric_names.index(SUCCESS)] > 0
        cases = [failure == FAILED_NON_FINITE, failure != NOT_FAILED, ~reached]
        return Verdicts(np.select(cases, [NON_FINITE_REASON, FALL, TIMEOUT], ""), steps)

    def episodes(self, jobs: np.ndarray, rows: dict[str, np.ndarray]) -> Episodes:
        played, verdicts = super().episodes(jobs, rows), self.verdicts(jobs)
        metrics = {DISTANCE: replace(played.metrics[DISTANCE], unit="m")}
        metrics |= {name: self._kept(name, column) for name, column in played.metrics.items() if name not in READINGS}
        return replace(
            played,
            clips=[self.staging.clip(job) for job in jobs.tolist()],
            motion_ids=played.repeats,
            repeats=np.zeros_like(played.repeats),
            verdicts={self.staging.task.name: verdicts},
            metrics=metrics,
            failure_bodies=np.full(len(jobs), ""),
            conditions=self.staging.conditions(jobs) | played.conditions,
            goal_progress=np.where(verdicts.success, 1, played.metrics[APPROACH].maxima.astype(float).clip(0, 1)),
        )

    def _kept(self, name: str, column: MetricColumn) -> MetricColumn:
        if self._has_reference or name.startswith(_OF_THE_ROBOT_ALONE):
            return column
        return replace(column, counts=np.zeros_like(column.counts))
