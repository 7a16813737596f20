"""The evaluator of trackers, with a task's jobs and rollouts."""

from collections.abc import Sequence
from typing import ClassVar

from protomotions_eval.evaluator.base import FrozenAgent
from protomotions_eval.evaluator.config import EvaluatorConfig, Trial
from protomotions_eval.evaluator.mimic import MimicEvaluator
from protomotions_eval.policies.policy import Policy
from protomotions_eval.tasks.config import TaskConfig
from protomotions_eval.tasks.env import TaskEnv
from protomotions_eval.tasks.jobs import TaskTable
from protomotions_eval.tasks.modes import TaskMode
from protomotions_eval.tasks.pilot import Pilot
from protomotions_eval.tasks.rollout import Ending, TaskRollout
from protomotions_eval.tasks.umpire import FALL, READINGS


class _Judging(EvaluatorConfig):
    rollout_metrics: ClassVar[tuple[str, ...]] = READINGS

    mode: TaskMode


class TaskEvaluator(MimicEvaluator):
    """Its agent is the tracker. The camera policy is the pilot's."""

    table: TaskTable

    def __init__(self, tracker: Policy, env: TaskEnv, config: TaskConfig, pilot: Pilot, on_ending: Ending) -> None:
        self.pilot, self._task_env, self._on_ending = pilot, env, on_ending
        settings = {key: getattr(config, key) for key in ("mode", "seed", "max_steps", "extra_metrics", "shrink")}
        rule = {"name": env.task.name, "limits": {FALL: 0.5}}
        judging = _Judging.load(
            overrides=settings | {"criteria": [rule], "repeats": config.episodes, "start_nudge": 0, "reweighting": None}
        )
        super().__init__(FrozenAgent(tracker, env), None, judging, pilot.staging.trials)

    def _make_table(self, trials: Sequence[Trial]) -> TaskTable:
        return TaskTable(self._task_env, self.config, trials, self.pilot.staging, has_reference=not self.pilot.latent)

    def _make_rollout(self) -> TaskRollout:
        tracker, context = self.agent.policy, self.agent.policy_context
        return TaskRollout(self._task_env, tracker, context, self.table, self.config, self.pilot, self._on_ending)
