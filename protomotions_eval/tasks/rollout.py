"""A batch of task envs on the job queue.

The host asks the policy for the envs whose chunks have run out, and then replays the control step until the next
one does. An env that takes a new job in between waits for that request, so chunks of one length stay in step.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from protomotions_eval.evaluator.config import EvaluatorConfig
from protomotions_eval.evaluator.jobs import NO_JOB
from protomotions_eval.evaluator.rollout import Rollout
from protomotions_eval.policies.context import PolicyContext
from protomotions_eval.policies.policy import Policy
from protomotions_eval.results.result import Verdicts
from protomotions_eval.runtime.state import State, nested
from protomotions_eval.tasks.env import TaskEnv
from protomotions_eval.tasks.episode import Episode
from protomotions_eval.tasks.jobs import TIMEOUT, TaskTable
from protomotions_eval.tasks.pilot import Pilot
from protomotions_eval.tasks.protocol import LATENT_SIZE
from protomotions_eval.tasks.umpire import READINGS, Umpire

Ending = Callable[[np.ndarray, Verdicts, Callable[[int], Episode]], None]
"""Is given jobs that have just ended, their verdicts, and a way to fetch the i-th from the device while it lasts."""


class TaskRollout(Rollout):
    env: TaskEnv
    _table: TaskTable

    def __init__(
        self,
        env: TaskEnv,
        tracker: Policy,
        context: PolicyContext,
        table: TaskTable,
        config: EvaluatorConfig,
        pilot: Pilot,
        on_ending: Ending,
    ) -> None:
        super().__init__(env, tracker, context, table, config)
        self._pilot, self._on_ending = pilot, on_ending

    def start(self, env_ids: torch.Tensor, jobs: torch.Tensor) -> None:
        self._slots.copy_(self._rows)
        super().start(env_ids, jobs)

    def advance(self) -> int:
        env, queue = self.env, self.env.queue
        jobs, slots, ages, due = torch.stack([self.jobs, self._slots, env.state.age, queue.due]).cpu().numpy()
        playing = np.flatnonzero(jobs != NO_JOB)
        if (asking := playing[ages[playing] == due[playing]]).size:
            self._pilot.ask(env, asking, jobs[asking], slots[asking], due[asking] == 0)
        due, limits = torch.stack([queue.due, self.episode.frame_limits]).cpu().numpy()
        steps = int(min((due - ages)[playing].min(), (limits - ages)[playing].max()))
        for _ in range(steps):
            self.step()
        if (ended := playing[queue.due.cpu().numpy()[playing] == 0]).size:
            self._report(ended, jobs[ended])
        return steps

    @property
    def repeatable(self) -> bool:
        return super().repeatable and self._umpire.call.repeatable

    def live_state(self) -> State:
        return super().live_state() | nested(umpire=self._umpire) | {"slots": self._slots, "track": self._track}

    def _allocate(self, *parts: Any) -> None:
        super()._allocate(*parts)
        env = self.env
        self._umpire = Umpire(env, self._meter.values[:, -len(READINGS) :], self.episode.frame_limits)
        self._rows = torch.arange(env.num_envs, device=env.device)
        self._slots = torch.zeros_like(self.jobs)  # In the policy's memory.
        # Each env's qpos and qvel at every step of its episode. The last row is for envs that are not playing.
        self._track = env.sim.qpos.new_zeros(env.num_envs, env.task.steps + 1, env.sim.model.nq + env.sim.model.nv)

    def _step(self) -> None:
        state, queue = self.env.state, self.env.queue
        self._track[self._rows, torch.where(queue.due > 0, state.age, -1)] = torch.cat([state.qpos, state.qvel], dim=1)
        if self._pilot.latent:
            self._context.values.copy_(queue.actions[self._rows, state.age, :LATENT_SIZE])
        self.env.observe()
        super()._step()

    def _measure(self) -> None:
        super()._measure()
        self._umpire.measure()

    def _restart(self) -> None:
        scenery, jobs = self._table.staging.scenery, self.jobs.clamp(min=0)
        self.env.sim.prop_pos.copy_(scenery.prop_pos[jobs])
        self.env.sim.prop_quat.copy_(scenery.prop_quat[jobs])
        super()._restart()

    def _report(self, rows: np.ndarray, jobs: np.ndarray) -> None:
        valid = self._table.read("overflow", jobs) == 0  # The others will be played again.
        rows, jobs = rows[valid], jobs[valid]
        verdicts = self._table.verdicts(jobs)

        def fetch(i: int) -> Episode:
            failure = str(verdicts.failure[i])
            steps = verdicts.steps[i] + (failure not in ("", TIMEOUT))
            track, actions = self._track[rows[i], :steps], self.env.queue.actions[rows[i], :steps, : self._pilot.width]
            qpos, qvel = np.split(track.cpu().numpy().copy(), [self.env.sim.model.nq], axis=1)
            return Episode(int(jobs[i]), failure, qpos, qvel, actions.cpu().numpy().copy(), self._pilot)

        self._on_ending(jobs, verdicts, fetch)
