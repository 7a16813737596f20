"""The work of one evaluation, on the device: a queue of jobs and a row of accumulators for each.

A job is one episode to score. Jobs are numbered by clip, then trial, then repeat.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import warp as wp

from motion_lib.errors import InputError
from protomotions_eval.env.protocol import EvalEnv, MetricInfo
from protomotions_eval.evaluator.config import EpisodeConfig, Trial
from protomotions_eval.results.result import (
    CLOSING_COLUMNS,
    NON_FINITE_REASON,
    VERDICT_COLUMNS,
    Episodes,
    MetricColumn,
    Verdicts,
)
from protomotions_eval.runtime.graph import shared_stream
from protomotions_eval.runtime.kernels import bind, floats, ints, open_device, pack

wp.set_module_options({"enable_backward": False})

MAX_JOBS = 10_000_000
# The entries of `JobArrays.failure`. Any other value is the index of the limit that was exceeded.
NOT_FAILED = -1
FAILED_NON_FINITE = -2
TIMED_OUT = -3
TIMEOUT_REASON = "timeout"
# The indices of `JobArrays.counters`.
QUEUED, TAKEN, ENDED, SCORED_STEPS = range(4)


@wp.struct
class JobArrays:
    # What to play and how to judge it.
    repeats: int
    stop_at_failure: bool
    steps_after_failure: int
    trial_seeds: wp.array[int]  # [trials]
    trial_modes: wp.array[int]  # [trials], from `EvalEnv.mode_index`.
    trial_nudges: wp.array[float]  # [trials], rad, for every repeat but the first.
    clip_keys: wp.array[int]  # [clips], a hash of each clip's content.
    frame_limits: wp.array[int]  # [clips]
    first_steps: wp.array[int]  # [metrics]
    limit_rule: wp.array[int]  # [limits]
    limit_metric: wp.array[int]
    limit_value: wp.array[float]

    queue: wp.array[int]
    counters: wp.array[wp.int64]

    # One row per job.
    failure: wp.array2d[int]  # [jobs, rules]
    survived: wp.array2d[int]  # [jobs, rules], steps before the rule failed.
    failure_body: wp.array[int]  # The body at which the primary rule failed, or -1.
    averaged: wp.array[int]  # Steps that entered the accumulators.
    overflow: wp.array[int]  # The simulator's overflow bits. A job that has any is played again.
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
    """Holds a row for every job that the env's clips could give, so that its tensors can stay in a CUDA graph.

    Args:
        steps_after_failure: The steps for which an episode plays on once all its rules have failed.

    Attributes:
        metrics: The metrics that are measured, in the order of their columns.
    """

    def __init__(self, env: EvalEnv, config: EpisodeConfig, trials: Sequence[Trial], steps_after_failure: int) -> None:
        self._env, self.config, self.trials = env, config, list(trials)
        self._device = open_device(str(env.device))  # An env that is not ours may not have started Warp.
        self.repeats, self.metrics = config.repeats_for(len(env.clips)), choose_metrics(config, env.metrics)
        self._shape = len(env.clips), len(trials), self.repeats
        device, names, count = env.device, list(self.metrics), math.prod(self._shape)
        if count > MAX_JOBS:
            raise InputError(f"that is {count:,} episodes and the limit is {MAX_JOBS:,}; lower repeats")
        self._first_steps = np.array([info.first_step for info in self.metrics.values()])
        limits = [(i, *limit) for i, rule in enumerate(config.criteria) for limit in rule.limits.items()]
        limit_rule, limit_metrics, limit_value = zip(*limits, strict=True)
        # The entries of `JobArrays.failure` index this, the negative ones from its end.
        self._reasons = np.array([*limit_metrics, TIMEOUT_REASON, NON_FINITE_REASON, ""])

        self.frame_limits = ints(env.clip_steps, device)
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
            trial_modes=ints([env.mode_index(trial.mode) for trial in trials], device),
            trial_nudges=floats([config.nudge_in(trial.mode) for trial in trials], device),
            stop_at_failure=config.stop_at_failure,
            steps_after_failure=steps_after_failure,
            clip_keys=ints([int(clip.digest[:8], 16) >> 1 for clip in env.clips], device),
            frame_limits=self.frame_limits,
            first_steps=ints(self._first_steps, device),
            limit_rule=ints(limit_rule, device),
            limit_metric=ints([names.index(name) for name in limit_metrics], device),
            limit_value=floats(limit_value, device),
            queue=self._queue,
            counters=self.counters,
            **self._rows,
        )

    def job(self, motion_id: Any, trial: Any, repeat: Any) -> np.ndarray:
        """Returns the jobs' numbers. The arguments are indices, which are broadcast against each other."""
        return np.asarray(np.ravel_multi_index((motion_id, trial, repeat), self._shape))

    def unravel(self, jobs: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the clip, trial and repeat of each job."""
        return np.unravel_index(jobs, self._shape)

    def jobs_of(self, motion_ids: np.ndarray, trial: int = 0) -> np.ndarray:
        """Returns all jobs of these clips: each clip's first repeat in the given order, then its second, and so on."""
        return self.job(motion_ids, trial, np.arange(self.repeats)[:, None]).ravel()

    def longest_first(self, jobs: np.ndarray) -> np.ndarray:
        return jobs[np.argsort(-self._env.clip_steps[self.unravel(jobs)[0]], kind="stable")]

    def limits_of(self, jobs: np.ndarray) -> np.ndarray:
        return self._limits[self.unravel(jobs)[0]]

    def cap(self, max_steps: int | None) -> None:
        self.max_steps = max_steps
        self._limits = self._env.clip_steps if max_steps is None else np.minimum(self._env.clip_steps, max_steps)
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

    def verdicts(self, failure: np.ndarray, survived: np.ndarray) -> dict[str, Verdicts]:
        """Turns those two entries of some jobs' rows into each rule's verdicts."""
        rules = enumerate(self.config.criteria)
        return {rule.name: Verdicts(self._reasons[failure[:, i]], survived[:, i]) for i, rule in rules}

    def episodes(self, jobs: np.ndarray, rows: dict[str, np.ndarray]) -> Episodes:
        """Turns the rows of finished jobs of one trial, from this rank or any other, into a result's episodes."""
        env, (motion_ids, trials, repeats) = self._env, self.unravel(jobs)
        counts = np.maximum(rows["averaged"][:, None] - self._first_steps + 1, 0)
        accumulators = counts, rows["sums"], rows["maxima"], rows["minima"]
        with shared_stream(self._device):
            keys = torch.empty(len(jobs), dtype=torch.int32, device=self._device)
            bind(_episode_keys, len(jobs), self._device, self.arrays, ints(jobs, self._device), keys)()
            conditions = env.conditions(self.trials[trials[0]].mode, keys)
        episodes = Episodes(
            clips=[env.clips[i] for i in motion_ids],
            motion_ids=motion_ids,
            repeats=repeats,
            clip_steps=env.clip_steps[motion_ids],
            frame_limits=self.limits_of(jobs),
            verdicts=self.verdicts(rows["failure"], rows["survived"]),
            metrics={
                name: MetricColumn(info.unit, *(table[:, i] for table in accumulators))
                for i, (name, info) in enumerate(self.metrics.items())
            },
            failure_bodies=np.array([*env.body_names, ""])[rows["failure_body"]],
            conditions=conditions,
        )
        # The steps of a world that is not finite are never accumulated, so a NaN here comes from the metric itself.
        for name, column in episodes.metrics.items():
            if (broken := np.flatnonzero(~np.isfinite(column.sums))).size:
                clip = episodes.clips[broken[0]].name
                raise InputError(f"metric {name!r} is not finite on clip {clip}; fix its function")
        return episodes


def choose_metrics(config: EpisodeConfig, available: Mapping[str, MetricInfo]) -> dict[str, MetricInfo]:
    """Returns the metrics to measure, out of those that an env has: the env's own first, and then the user's."""
    custom = dict.fromkeys(config.custom_metrics, MetricInfo())
    requested = {*config.extra_metrics, *(metric for rule in config.criteria for metric in rule.limits)}
    if unknown := sorted(requested - {*available, *custom}):
        raise InputError(f"unknown metric {unknown[0]!r}; choose from {', '.join([*available, *custom])}")
    if taken := sorted(custom.keys() & {*available, *VERDICT_COLUMNS, *CLOSING_COLUMNS}):
        raise InputError(f"the name {taken[0]!r} is taken; give your metric another")
    return {name: info for name, info in available.items() if info.default or name in requested} | custom
