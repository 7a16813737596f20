"""The kernels that judge episodes and hand out jobs, so that a control step needs nothing from the host."""

import warp as wp

from protomotions_eval.env.metrics import MetricInputs, blamed_body
from protomotions_eval.evaluator.jobs import (
    ENDED,
    FAILED_NON_FINITE,
    NO_JOB,
    NOT_FAILED,
    QUEUED,
    SCORED_STEPS,
    TAKEN,
    JobArrays,
    clip_of,
    episode_key,
    trial_of,
)
from protomotions_eval.model.state import OVERFLOW, StateArrays

wp.set_module_options({"enable_backward": False})


@wp.struct
class Slots:
    """Arrays are [envs]."""

    jobs: wp.array[int]
    restarting: wp.array[bool]
    frame_limits: wp.array[int]
    # The env's and its motion manager's.
    age: wp.array[int]
    faults: wp.array[int]
    done: wp.array[bool]
    varied: wp.array[int]
    start_nudges: wp.array[float]
    motion_ids: wp.array[int]
    frames: wp.array[int]
    episode_keys: wp.array[int]


@wp.func
def _apply_rules(table: JobArrays, job: int, step: int, values: wp.array[float]) -> bool:
    """A rule's verdict freezes when it fails. Returns whether any rule still holds."""
    for limit in range(table.limit_value.shape[0]):
        rule, metric = table.limit_rule[limit], table.limit_metric[limit]
        passed = step >= table.first_steps[metric] and values[metric] > table.limit_value[limit]
        if passed and table.failure[job, rule] == NOT_FAILED:
            table.failure[job, rule] = limit
    holding = bool(False)
    for rule in range(table.failure.shape[1]):
        if table.failure[job, rule] == NOT_FAILED:
            table.survived[job, rule] = step
            holding = True
    return holding


@wp.func
def _accumulate(table: JobArrays, job: int, step: int, values: wp.array[float], counts: bool) -> None:
    if counts:
        table.averaged[job] = step
    for metric in range(values.shape[0]):
        value = values[metric]
        # NaN passes every limit, so it goes into the sum even on a step that does not count, and is found there.
        if step >= table.first_steps[metric] and (counts or wp.isnan(value)):
            table.sums[job, metric] = table.sums[job, metric] + wp.float64(value)
            table.maxima[job, metric] = wp.max(table.maxima[job, metric], value)
            table.minima[job, metric] = wp.min(table.minima[job, metric], value)


@wp.kernel
def judge(table: JobArrays, slots: Slots, values: wp.array2d[float], state: StateArrays, robot: MetricInputs) -> None:
    """Scores the step just taken and marks the envs that start anew. One that ends a job takes the next."""
    env = wp.tid()
    job = slots.jobs[env]
    step = slots.age[env]
    faults = slots.faults[env]
    if job == NO_JOB:
        slots.restarting[env] = slots.done[env]
        return
    if step == 0:  # The env was held back, as that of a camera task is until its policy is next asked.
        slots.restarting[env] = True
        return

    ended = faults != 0 or step >= slots.frame_limits[env]
    if (faults & OVERFLOW) != 0:  # Before NaN, which lost constraints can cause.
        table.overflow[job] = faults & OVERFLOW
    elif faults != 0:
        for rule in range(table.failure.shape[1]):
            if table.failure[job, rule] == NOT_FAILED:
                table.failure[job, rule] = FAILED_NON_FINITE
    else:
        holding = _apply_rules(table, job, step, values[env])
        if table.failure[job, 0] != NOT_FAILED and table.failure_body[job] < 0:
            table.failure_body[job] = blamed_body(table.limit_blame[table.failure[job, 0]], state, robot, env)
        _accumulate(table, job, step, values[env], table.failure[job, 0] == NOT_FAILED or not table.stop_at_failure)
        ended = ended or (table.stop_at_failure and not holding)

    wp.atomic_add(table.counters, SCORED_STEPS, wp.int64(1))
    slots.restarting[env] = ended
    if ended:
        wp.atomic_add(table.counters, ENDED, wp.int64(1))
        # Thread timing decides which env gets which job. No result depends on it.
        place = wp.atomic_add(table.counters, TAKEN, wp.int64(1))
        slots.jobs[env] = NO_JOB
        if place < table.counters[QUEUED]:
            slots.jobs[env] = table.queue[int(place)]


@wp.kernel
def cue(table: JobArrays, slots: Slots, background_ranges: int) -> None:
    """Points each restarting env that has a job at its clip's first frame, and gives each its ranges."""
    env = wp.tid()
    job = slots.jobs[env]
    if not slots.restarting[env]:
        return
    slots.frame_limits[env] = 0
    slots.varied[env] = background_ranges
    if job != NO_JOB:
        clip = clip_of(table, job)
        slots.motion_ids[env] = clip
        slots.frames[env] = 0
        slots.frame_limits[env] = table.frame_limits[clip]
        slots.episode_keys[env] = episode_key(table, job)
        slots.varied[env] = table.trial_ranges[trial_of(table, job)]
        slots.start_nudges[env] = wp.where(job % table.repeats == 0, 0.0, table.trial_nudges[trial_of(table, job)])
