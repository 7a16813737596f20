"""Plays a queue of jobs. It shrinks the batch as they run out, and redoes overflowed episodes with larger buffers."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch

from protomotions_eval.evaluator.jobs import ENDED, SCORED_STEPS, JobTable
from protomotions_eval.evaluator.rollout import Rollout
from protomotions_eval.runtime.kernels import ints

# On an H100, a step's time is proportional to the env count down to this size, and falls only slowly below it.
_FILLS_A_GPU = 2048
_FEWEST_ON_A_GPU = 2
# Seconds on an H100: to build and record a batch, and what each env and each doubling of the envs adds to a step.
_RECORDING, _EACH_ENV, _EACH_DOUBLING = 0.15, 0.83e-6, 0.07e-3


class Progress(NamedTuple):
    """How far an evaluation has come. Steps are env-steps, counted from its start."""

    episodes_ended: int
    episodes: int
    scored_steps: int
    """Steps of envs that held a job."""
    simulated_steps: int
    """Steps of all envs, background ones included."""
    planned_steps: int
    """The scored steps if no episode stops early."""
    rollout: Rollout
    """The batch that is running."""


class Scheduler:
    """Runs jobs on rollouts of several sizes. It keeps each one, so that a later evaluation records no graph again.

    Attributes:
        first: The rollout over the agent's own env.
        current: The rollout that is running, or that ran last.
        redone: Episodes of the last `drain` that were started again with larger buffers.
    """

    def __init__(self, first: Rollout, table: JobTable, shrink: bool) -> None:
        self.first = self.current = first
        self._table, self._sizes = table, [first.env.num_envs]
        while shrink and first.env.resizable and (size := _smaller(self._sizes[-1], first.env.device)):
            self._sizes.append(size)
        self._rollouts = {(first.env.num_envs, first.env.room): first}
        self.redone = self.scored_steps = self.simulated_steps = 0

    @property
    def repeatable(self) -> bool:
        return all(rollout.repeatable for rollout in self._rollouts.values())

    def prepare(self, jobs: int) -> None:
        """Records each smaller batch that so many jobs could come to, so that no later evaluation stops to do it."""
        no_jobs = self.first.jobs[:0]
        for size in self._sizes[1:] if no_jobs.is_cuda else ():
            if size <= self._size_for(jobs) and (size, self.first.env.room) not in self._rollouts:
                rollout = self._rollout(size, self.first.env.room)
                rollout.start(no_jobs.long(), no_jobs)
                for _ in range(2):
                    rollout.step()

    def drain(self, jobs: np.ndarray, env_ids: torch.Tensor, report: Callable[[Progress], None]) -> None:
        """Plays all the jobs in order. The first of them start in `env_ids`, and only those envs take more."""
        self.current = self.first
        self.redone = self.scored_steps = self.simulated_steps = 0
        planned_steps = int(self._table.limits_of(jobs).sum())
        episodes = len(jobs)

        def report_with_totals(unfinished: int) -> None:
            steps = (self.scored_steps, self.simulated_steps, planned_steps)
            report(Progress(episodes - unfinished, episodes, *steps, self.current))

        while len(jobs):
            self._play(jobs, env_ids[: len(jobs)], report_with_totals)
            overflow = self._table.read("overflow", jobs)
            jobs = jobs[overflow != 0]
            if not len(jobs):
                return
            self.redone += len(jobs)
            room = self.current.env.more_room(int(np.bitwise_or.reduce(overflow)))
            self.current = self._rollout(self._size_for(len(jobs)), room)
            env_ids = torch.arange(self.current.env.num_envs, device=env_ids.device)

    def _play(self, jobs: np.ndarray, env_ids: torch.Tensor, report: Callable[[int], None]) -> None:
        self._table.enqueue(jobs, taken=len(env_ids))
        self.current.start(env_ids, ints(jobs[: len(env_ids)], env_ids.device))
        scored_before, unfinished = self.scored_steps, len(jobs)
        while unfinished:
            steps = self.current.advance()
            counters = self._table.counters.tolist()
            unfinished = len(jobs) - counters[ENDED]
            self.scored_steps = scored_before + counters[SCORED_STEPS]
            self.simulated_steps += steps * self.current.env.num_envs
            report(unfinished)
            queue_is_empty = unfinished <= len(env_ids)
            if unfinished and queue_is_empty and self._pays_to_move(size := self._size_for(unfinished)):
                smaller = self._rollout(size, self.current.env.room)
                smaller.take_over(self.current)
                self.current = smaller

    def _pays_to_move(self, size: int) -> bool:
        env = self.current.env
        if size >= env.num_envs:
            return False
        if env.device.type != "cuda" or (size, env.room) in self._rollouts:
            return True
        steps_left = int((self.current.episode.frame_limits - self.current.steps).max())
        return repays_recording(env.num_envs, size, steps_left)

    def _size_for(self, jobs: int) -> int:
        """Returns the smallest batch size that holds this many jobs at once."""
        return min((size for size in self._sizes if size >= jobs), default=self._sizes[0])

    def _rollout(self, num_envs: int, room: Hashable) -> Rollout:
        if (num_envs, room) not in self._rollouts:
            self._rollouts[num_envs, room] = self.first.resized(num_envs, room)
        return self._rollouts[num_envs, room]


def repays_recording(num_envs: int, smaller: int, steps: int) -> bool:
    """Whether, on a GPU, this many steps save more time in a smaller batch than recording its graph takes."""
    return steps * (_EACH_ENV * (num_envs - smaller) + _EACH_DOUBLING * math.log2(num_envs / smaller)) > _RECORDING


def _smaller(size: int, device: torch.device) -> int:
    """Returns the next batch size, or 0 if there is none. A GPU takes larger strides, since each size costs a graph."""
    if device.type != "cuda":
        return size * 3 // 4
    if size > _FILLS_A_GPU:
        return size // 2
    return size // 4 if size // 4 >= _FEWEST_ON_A_GPU else 0
