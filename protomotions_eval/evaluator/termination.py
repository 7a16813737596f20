"""The kernels that score each step and assign jobs, so that a control step needs nothing from the host."""

import warp as wp

from protomotions_eval.env.protocol import NO_JOB, SUCCEEDED, WAITING
from protomotions_eval.evaluator.jobs import (
    ENDED,
    FAILED_NON_FINITE,
    NOT_FAILED,
    QUEUED,
    SCORED_STEPS,
    TAKEN,
    TIMED_OUT,
    JobArrays,
    clip_of,
    episode_key,
    trial_of,
)
from protomotions_eval.model.state import OVERFLOW

wp.set_module_options({"enable_backward": False})


@wp.struct
class Slots:
    """What each env is playing. Arrays are [envs], and all but the last two are those of `Starts`."""

    mask: wp.array[bool]
    jobs: wp.array[int]
    clips: wp.array[int]
    keys: wp.array[int]
    modes: wp.array[int]
    nudges: wp.array[float]
    steps: wp.array[int]
    frame_limits: wp.array[int]


@wp.struct
class MeasureArrays:
    """The tensors of `Measures`. `bodies` has no columns if the env locates no failures."""

    values: wp.array2d[float]
    done: wp.array[bool]
    faults: wp.array[int]
    outcomes: wp.array[int]
    bodies: wp.array2d[int]
    has_goal: bool


@wp.func
def _apply_rules(table: JobArrays, job: int, step: int, values: wp.array[float]) -> int:
    """Records each rule's first failure. Returns the last step on which any rule held."""
    for limit in range(table.limit_value.shape[0]):
        rule, metric = table.limit_rule[limit], table.limit_metric[limit]
        exceeded = step >= table.first_steps[metric] and values[metric] > table.limit_value[limit]
        if exceeded and table.failure[job, rule] == NOT_FAILED:
            table.failure[job, rule] = limit
    last_held = int(0)
    for rule in range(table.failure.shape[1]):
        if table.failure[job, rule] == NOT_FAILED:
            table.survived[job, rule] = step
        last_held = wp.max(last_held, table.survived[job, rule])
    return last_held


@wp.func
def _fail_remaining_rules(table: JobArrays, job: int, reason: int) -> None:
    for rule in range(table.failure.shape[1]):
        if table.failure[job, rule] == NOT_FAILED:
            table.failure[job, rule] = reason


@wp.func
def _accumulate(table: JobArrays, job: int, step: int, values: wp.array[float], is_averaged: bool) -> None:
    if is_averaged:
        table.averaged[job] = step
    for metric in range(values.shape[0]):
        value = values[metric]
        # NaN exceeds no limit. It is added even on a step that is not averaged, so that the sum reveals it.
        if step >= table.first_steps[metric] and (is_averaged or wp.isnan(value)):
            table.sums[job, metric] = table.sums[job, metric] + wp.float64(value)
            table.maxima[job, metric] = wp.max(table.maxima[job, metric], value)
            table.minima[job, metric] = wp.min(table.minima[job, metric], value)


@wp.kernel
def score_step(table: JobArrays, slots: Slots, measures: MeasureArrays) -> None:
    """Scores the step just taken, and marks the envs that must restart. An env that ends a job takes the next one."""
    env = wp.tid()
    job = slots.jobs[env]
    faults = measures.faults[env]
    if job == NO_JOB:
        slots.mask[env] = measures.done[env] or faults != 0
        return
    if measures.outcomes[env] == WAITING:
        slots.mask[env] = True
        return

    step = slots.steps[env] + 1
    slots.steps[env] = step
    succeeded = measures.outcomes[env] == SUCCEEDED
    ended = faults != 0 or succeeded or step >= slots.frame_limits[env]
    if (faults & OVERFLOW) != 0:  # This is checked first, because lost constraints can cause NaN.
        table.overflow[job] = faults & OVERFLOW
    elif faults != 0:
        _fail_remaining_rules(table, job, FAILED_NON_FINITE)
    else:
        last_held = _apply_rules(table, job, step, measures.values[env])
        failure = table.failure[job, 0]
        if failure != NOT_FAILED and table.failure_body[job] < 0 and measures.bodies.shape[1] > 0:
            table.failure_body[job] = measures.bodies[env, failure]
        _accumulate(table, job, step, measures.values[env], failure == NOT_FAILED or not table.stop_at_failure)
        if ended and measures.has_goal and not succeeded:
            _fail_remaining_rules(table, job, TIMED_OUT)
        ended = ended or (table.stop_at_failure and step > last_held + table.steps_after_failure)

    wp.atomic_add(table.counters, SCORED_STEPS, wp.int64(1))
    slots.mask[env] = ended
    if ended:
        wp.atomic_add(table.counters, ENDED, wp.int64(1))
        # Thread timing decides which env gets which job. No result depends on it.
        place = wp.atomic_add(table.counters, TAKEN, wp.int64(1))
        slots.jobs[env] = NO_JOB
        if place < table.counters[QUEUED]:
            slots.jobs[env] = table.queue[int(place)]


@wp.kernel
def assign_jobs(table: JobArrays, slots: Slots) -> None:
    """Fills in the clip, key, mode and length of the job that each restarting env holds."""
    env = wp.tid()
    job = slots.jobs[env]
    if not slots.mask[env]:
        return
    slots.steps[env] = 0
    slots.clips[env] = -1
    slots.modes[env] = 0
    slots.frame_limits[env] = 0
    if job != NO_JOB:
        clip, trial = clip_of(table, job), trial_of(table, job)
        slots.clips[env] = clip
        slots.keys[env] = episode_key(table, job)
        slots.modes[env] = table.trial_modes[trial]
        slots.nudges[env] = wp.where(job % table.repeats == 0, 0.0, table.trial_nudges[trial])
        slots.frame_limits[env] = table.frame_limits[clip]
