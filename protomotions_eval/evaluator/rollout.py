"""One batch of envs that works on the job queue. Its control step is the evaluator's whole inner loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from motion_lib.errors import InputError
from protomotions_eval.env.protocol import NO_JOB, EvalEnv, Starts
from protomotions_eval.evaluator.jobs import JobTable
from protomotions_eval.evaluator.termination import MeasureArrays, Slots, assign_jobs, score_step
from protomotions_eval.policies.policy import Policy, PolicyContext
from protomotions_eval.runtime.graph import CapturedStep
from protomotions_eval.runtime.kernels import bind, pack
from protomotions_eval.runtime.rowwise import RowwiseCall
from protomotions_eval.runtime.state import State, nested, prefixed

STEPS_PER_READ = {"cuda": 16, "cpu": 1}
"""Control steps between host reads of the queue's counters. Each read makes the host wait for the device."""


@dataclass(frozen=True)
class MimicEpisodeContext:
    """What each env is playing. The tensors are int32 [envs], and change in place as envs take new jobs."""

    motion_ids: torch.Tensor
    frame_limits: torch.Tensor
    """The most steps that the env's job will last. 0 for a background env."""


class StepHook:
    """Adds work to a rollout, such as recording. Each batch gets its own instance, made by calling with the rollout.

    `before_step` and `after_step` are recorded into the CUDA graph, so they must work in place and never wait for the
    device. The other methods run on the host. A hook should not keep the rollout, or neither would be freed promptly.
    """

    def reset(self, rollout: "Rollout") -> None:
        """Runs before all envs are started."""

    def before_steps(self, rollout: "Rollout") -> int | None:
        """Runs before each stretch of steps, and may return the most steps that the stretch can have."""

    def before_step(self, rollout: "Rollout") -> None:
        """Runs before the policy is called."""

    def after_step(self, rollout: "Rollout") -> None:
        """Runs after a step has been measured, before it is scored and before any env restarts."""

    def after_steps(self, rollout: "Rollout") -> None:
        """Runs after each stretch of steps."""

    def live_state(self) -> State:
        """Returns the tensors [envs, ...] that must move with an episode to a smaller batch."""
        return {}


MakeHook = Callable[["Rollout"], StepHook]


class Rollout:
    """Steps a batch of envs under a policy. Envs that have a job are scored, and the others run in the background.

    Attributes:
        jobs: int32 [envs], each env's job, or `NO_JOB`.
        steps: int32 [envs], the steps of that job that have been scored.
        faults, outcomes: Those of the env's `Measures`, or zeros if it has none.
    """

    def __init__(
        self, env: EvalEnv, policy: Policy, context: PolicyContext, table: JobTable, hooks: Sequence[MakeHook] = ()
    ) -> None:
        self.env, self.context, self.table = env, context, table
        self._policy, self._make_hooks = policy, hooks
        envs, device, config = env.num_envs, env.device, table.config

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(envs, *shape, dtype=dtype, device=device)

        self.jobs, self.steps, limits = zeros() + NO_JOB, zeros(), zeros()
        mask, nudges = zeros(dtype=torch.bool), zeros(dtype=torch.float32)
        self._starts = Starts(mask, self.jobs, zeros(), zeros(), zeros(), nudges, config.start_lift)
        self._slots = {name: getattr(self._starts, name) for name in Starts._fields[:-1]}
        self._slots |= {"steps": self.steps, "frame_limits": limits}
        clips = self._starts.clips if env.motion_manager is None else env.motion_manager.motion_ids
        self.episode = MimicEpisodeContext(clips, limits)

        self._action = zeros(env.action_size, dtype=torch.float32)
        self._smoothed = self._action if config.action_ema is None else torch.zeros_like(self._action)
        inputs, outputs = [env.observation, context.values], [self._action, context.values]
        self._act = RowwiseCall("the policy", policy, inputs, outputs, env.threads)

        own_metrics = [name for name in table.metrics if name not in config.custom_metrics]
        self._measures = measures = env.make_measures(own_metrics, config.custom_metrics, [*config.criteria[0].limits])
        if measures.values.shape != (envs, len(table.metrics)):
            raise InputError(f"{type(env).__name__} must measure {', '.join(table.metrics)}, a column for each")
        self.faults, self.outcomes = (zeros() if it is None else it for it in (measures.faults, measures.outcomes))
        filled: dict[str, Any] = {"faults": self.faults, "outcomes": self.outcomes}
        filled |= {"bodies": zeros(0) if measures.bodies is None else measures.bodies}
        measured = pack(MeasureArrays, **vars(measures) | filled, has_goal=measures.outcomes is not None)
        self._score_step = bind(score_step, envs, device, table.arrays, pack(Slots, **self._slots), measured)
        self._assign_jobs = bind(assign_jobs, envs, device, table.arrays, pack(Slots, **self._slots))
        self._captured_step = CapturedStep(self._step, device) if env.capturable else None
        self._hooks = [make_hook(self) for make_hook in hooks]

    def resized(self, num_envs: int, room: Any) -> "Rollout":
        """Returns another batch on the same jobs, with no more envs than this one. Only one of the two may play."""
        env = self.env.resized(num_envs, room)
        return Rollout(env, self._policy, PolicyContext(self._policy, env.episode_keys), self.table, self._make_hooks)

    def start(self, env_ids: torch.Tensor, jobs: torch.Tensor) -> None:
        """Resets every env: `env_ids` to these jobs, and the others to background episodes."""
        for hook in self._hooks:
            hook.reset(self)
        self.jobs.fill_(NO_JOB)
        self.jobs[env_ids] = jobs
        self._starts.mask.fill_(True)
        self._restart()

    def advance(self) -> int:
        """Plays a stretch of steps, after which the host reads the counters. Returns the number of steps."""
        limits = [limit for hook in self._hooks if (limit := hook.before_steps(self)) is not None]
        steps = min(limits, default=STEPS_PER_READ[self.env.device.type])
        for _ in range(steps):
            self.step()
        for hook in self._hooks:
            hook.after_steps(self)
        return steps

    def step(self) -> None:
        (self._captured_step or self._step)()

    def take_over(self, other: "Rollout") -> None:
        """Carries on with the other rollout's running jobs, from exactly where they are."""
        running = torch.nonzero(other.jobs != NO_JOB).flatten()
        # Both are copied first, since the two batches may share memory.
        env_state = other.env.save_state(running)
        own_state = {name: tensor[running] for name, tensor in other.live_state().items()}
        self.start(running[:0], other.jobs[:0])
        self.env.restore_state(env_state, slice(0, len(running)))
        for name, tensor in self.live_state().items():
            tensor[: len(running)] = own_state[name]

    @property
    def repeatable(self) -> bool:
        return self.env.repeatable and all(call.repeatable for call in (self._act, *self._measures.calls))

    def live_state(self) -> State:
        """Returns the tensors [envs, ...] that an episode needs besides the env's own state."""
        hooks = {f"hook_{index}": hook.live_state() for index, hook in enumerate(self._hooks)}
        parts = prefixed(slots=self._slots, history=self._measures.history, **hooks)
        return nested(context=self.context) | parts | {"action": self._smoothed}

    def _step(self) -> None:
        for hook in self._hooks:
            hook.before_step(self)
        self._act()
        if (weight := self.table.config.action_ema) is not None:
            average = weight * self._action + (1 - weight) * self._smoothed
            torch.where(self.steps[:, None] == 0, self._action, average, out=self._smoothed)
        self.env.step(self._smoothed)
        self._measures.update()
        for hook in self._hooks:
            hook.after_step(self)
        self._score_step()
        # On a GPU the restart always runs under its mask, because testing the mask would make the host wait.
        if self._starts.mask.is_cuda or self._starts.mask.any():
            self._restart()

    def _restart(self) -> None:
        self._assign_jobs()
        self.env.start(self._starts)
        self.context.reset(self._starts.mask)


def check_policy_input(policy: Policy, env: EvalEnv) -> None:
    """Tries the policy on one observation, so that a wrong width is reported with the terms that make it up."""
    try:
        policy(env.observation[:1].clone(), env.observation.new_zeros(1, policy.context_size))
    except RuntimeError as error:
        terms = ", ".join(f"{name} {width}" for name, width in env.observation_terms)
        raise InputError(
            f"{policy.source or 'the policy'}: it fails on the {env.observation.shape[1]} numbers that its contract "
            f"describes ({terms}): {str(error).splitlines()[0]}; correct the contract"
        ) from error
