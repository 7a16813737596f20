"""The work of one evaluation, on the device: a queue of jobs and a row of accumulators for each.

A job is one episode to score. Jobs are numbered by clip, then trial, then repeat.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import warp as wp

from motion_lib.errors import InputError
from protomotions_eval.env import conditions
from protomotions_eval.env.history import jerk_window
from protomotions_eval.env.metrics import JERK_WINDOW, METRICS, blame_of
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.config import EvaluatorConfig, Trial
from protomotions_eval.results.result import NON_FINITE_REASON, Episodes, MetricColumn, Verdicts
from protomotions_eval.runtime.graph import shared_stream
from protomotions_eval.runtime.kernels import bind, floats, ints, pack

wp.set_module_options({"enable_backward": False})

MAX_JOBS = 10_000_000
NO_JOB = -1
# Entries of `JobArrays.failure`. Any other is the index of the limit that was passed.
NOT_FAILED = -1
FAILED_NON_FINITE = -2
# Entries of `JobArrays.counters`.
QUEUED, TAKEN, ENDED, SCORED_STEPS = range(4)


@wp.struct
class JobArrays:
    # What to play and how to judge it.
    repeats: int
    stop_at_failure: bool
    trial_seeds: wp.array[int]  # [trials]
    trial_ranges: wp.array[int]  # [trials], entries of `TrackingEnv.varied`.
    trial_nudges: wp.array[float]  # [trials], rad, for every repeat but the first.
    clip_keys: wp.array[int]  # [clips], from each clip's content.
    frame_limits: wp.array[int]  # [clips]
    first_steps: wp.array[int]  # [metrics]
    limit_rule: wp.array[int]  # [limits]
    limit_metric: wp.array[int]
    limit_value: wp.array[float]
    limit_blame: wp.array[int]

    queue: wp.array[int]
    counters: wp.array[wp.int64]

    # One row per job.
    failure: wp.array2d[int]  # [jobs, rules]
    survived: wp.array2d[int]  # [jobs, rules], steps before the rule failed.
    failure_body: wp.array[int]  # Under the primary rule, or -1.
    averaged: wp.array[int]  # Steps that entered the accumulators.
    overflow: wp.array[int]  # The simulator's overflow bits. A job that has any is void.
    sums: wp.array2d[wp.float64]  # [jobs, metrics]
    maxima: wp.array2d[float]
    minima: wp.array2d[float]


@wp.func
def clip_of(table: JobArrays, job: int) -> int:
    return job // (table.trial_seeds.shape[0] * table.repeats)


@wp.func
def trial_of(table: JobArrays, job: int) -> int:
    return (job // table.repeats) % table.trial_seeds.shape[0]


@wp.func
def episode_key(table: JobArrays, job: int) -> int:
    of_clip = wp.rand_init(table.trial_seeds[trial_of(table, job)], table.clip_keys[clip_of(table, job)])
    return int(wp.rand_init(int(of_clip), job % table.repeats))


@wp.kernel
def _episode_keys(table: JobArrays, jobs: wp.array[int], keys: wp.array[int]) -> None:
    i = wp.tid()
    keys[i] = episode_key(table, jobs[i])


class JobTable:
    """Holds a row for every job that the library could give, so its tensors can stay in a CUDA graph."""

    def __init__(self, env: TrackingEnv, config: EvaluatorConfig, trials: Sequence[Trial]) -> None:
        self._env, self._config, self._motion_lib, self._device = env, config, env.motion_lib, env.device
        self.trials = list(trials)
        self.repeats = config.repeats_for(len(env.motion_lib))
        self._shape = len(env.motion_lib), len(trials), self.repeats
        device, names = env.device, config.metric_names
        count = len(env.motion_lib) * len(trials) * self.repeats
        if count > MAX_JOBS:
            raise InputError(f"that is {count:,} episodes and the limit is {MAX_JOBS:,}; lower repeats")
        first_steps = np.array([METRICS[name].first_step if name in METRICS else 1 for name in names])
        self._first_steps = np.where(first_steps == JERK_WINDOW, jerk_window(env.contract.control_fps), first_steps)
        limits = [(i, *limit) for i, rule in enumerate(config.criteria) for limit in rule.limits.items()]
        limit_rule, self._limit_metrics, limit_value = zip(*limits, strict=True)

        self.frame_limits = ints(env.motion_lib.steps, device)
        self._queue = torch.zeros(count, dtype=torch.int32, device=device)
        self.counters = torch.zeros(4, dtype=torch.int64, device=device)
        per_rule, per_metric = (count, len(config.criteria)), (count, len(names))
        blank_rows = {
            "failure": (per_rule, NOT_FAILED, torch.int32),
            "survived": (per_rule, 0, torch.int32),
            "failure_body": ((count,), -1, torch.int32),
            "averaged": ((count,), 0, torch.int32),
            "overflow": ((count,), 0, torch.int32),
            "sums": (per_metric, 0.0, torch.float64),
            "maxima": (per_metric, -np.inf, torch.float32),
            "minima": (per_metric, np.inf, torch.float32),
        }
        self._blanks = {name: blank for name, (_, blank, _) in blank_rows.items()}
        self._rows = {
            name: torch.empty(shape, dtype=dtype, device=device) for name, (shape, _, dtype) in blank_rows.items()
        }
        self.arrays = pack(
            JobArrays,
            repeats=self.repeats,
            trial_seeds=ints([trial.seed for trial in trials], device),
            trial_ranges=ints([env.ranges_index(trial.mode) for trial in trials], device),
            trial_nudges=floats([config.nudge_in(trial.mode) for trial in trials], device),
            stop_at_failure=config.stop_at_failure,
            clip_keys=ints([int(clip.digest[:8], 16) >> 1 for clip in env.motion_lib.clips], device),
            frame_limits=self.frame_limits,
            first_steps=ints(self._first_steps, device),
            limit_rule=ints(limit_rule, device),
            limit_metric=ints([names.index(name) for name in self._limit_metrics], device),
            limit_value=floats(limit_value, device),
            limit_blame=ints([blame_of(name) for name in self._limit_metrics], device),
            queue=self._queue,
            counters=self.counters,
            **self._rows,
        )

    def job(self, motion_id: Any, trial: Any, repeat: Any) -> np.ndarray:
        """The number of each such job. The arguments are indices, and broadcast."""
        return np.asarray(np.ravel_multi_index((motion_id, trial, repeat), self._shape))

    def unravel(self, jobs: np.ndarray) -> tuple[np.ndarray, ...]:
        """The inverse of `job`."""
        return np.unravel_index(jobs, self._shape)

    def jobs_of(self, motion_ids: np.ndarray, trial: int = 0) -> np.ndarray:
        """Every repeat of these clips: each clip's first, in the given order, then each clip's second, and so on."""
        return self.job(motion_ids, trial, np.arange(self.repeats)[:, None]).ravel()

    def longest_first(self, jobs: np.ndarray) -> np.ndarray:
        return jobs[np.argsort(-self._motion_lib.steps[self.unravel(jobs)[0]], kind="stable")]

    def limits_of(self, jobs: np.ndarray) -> np.ndarray:
        return self._limits[self.unravel(jobs)[0]]

    def cap(self, max_steps: int | None) -> None:
        self.max_steps = max_steps
        self._limits = self._motion_lib.steps if max_steps is None else np.minimum(self._motion_lib.steps, max_steps)
        self.frame_limits.copy_(ints(self._limits, self._device))

    def enqueue(self, jobs: np.ndarray, taken: int) -> None:
        """Clears these jobs' rows and queues them in order. The caller has placed the first `taken` in envs."""
        queued = ints(jobs, self._device)
        for name, rows in self._rows.items():
            rows[queued] = self._blanks[name]
        self._queue[: len(jobs)] = queued
        self.counters.zero_()
        self.counters[QUEUED], self.counters[TAKEN] = len(jobs), taken

    def read(self, name: str, jobs: np.ndarray) -> np.ndarray:
        return self._rows[name][ints(jobs, self._device)].cpu().numpy()

    def rows(self, jobs: np.ndarray) -> dict[str, np.ndarray]:
        return {name: self.read(name, jobs) for name in self._rows}

    def episodes(self, jobs: np.ndarray, rows: dict[str, np.ndarray]) -> Episodes:
        """Finished jobs of one trial and their rows, from this rank or any other, as a result."""
        motion_ids, trials, repeats = self.unravel(jobs)
        counts = np.maximum(rows["averaged"][:, None] - self._first_steps + 1, 0)
        reasons = np.array([*self._limit_metrics, NON_FINITE_REASON, ""])  # Indexed by the codes, negative ones too.
        episodes = Episodes(
            clips=[self._motion_lib.clips[i] for i in motion_ids],
            motion_ids=motion_ids,
            repeats=repeats,
            clip_steps=self._motion_lib.steps[motion_ids],
            frame_limits=self.limits_of(jobs),
            verdicts={
                rule.name: Verdicts(reasons[rows["failure"][:, i]], rows["survived"][:, i])
                for i, rule in enumerate(self._config.criteria)
            },
            metrics={
                name: MetricColumn(
                    METRICS[name].unit if name in METRICS else "",
                    *(table[:, i] for table in (counts, rows["sums"], rows["maxima"], rows["minima"])),
                )
                for i, name in enumerate(self._config.metric_names)
            },
            failure_bodies=np.array([*self._env.robot.body_names, ""])[rows["failure_body"]],
            conditions=self._conditions(jobs, self.trials[trials[0]]),
        )
        # A world that is not finite never reaches the accumulators, so this is the metric's own doing.
        for name, column in episodes.metrics.items():
            if (broken := np.flatnonzero(~np.isfinite(column.sums))).size:
                raise InputError(
                    f"metric {name!r} is not finite on clip {episodes.clips[broken[0]].name}; fix its function"
                )
        return episodes

    def _conditions(self, jobs: np.ndarray, trial: Trial) -> dict[str, np.ndarray]:
        if not trial.mode.varies:
            return {}
        with shared_stream(self._device):
            keys = torch.empty(len(jobs), dtype=torch.int32, device=self._device)
            bind(_episode_keys, len(jobs), self._device, self.arrays, ints(jobs, self._device), keys)()
            return conditions.drawn(self._env.randomizer, self._env.ranges_index(trial.mode), keys)
