"""One batch of envs working on the job queue. Its control step is the evaluator's whole inner loop."""

import copy
from dataclasses import dataclass
from typing import Self

import torch

from motion_lib.errors import InputError
from protomotions_eval.env.history import BodyHistory
from protomotions_eval.env.metric_manager import MetricManager
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.config import EvaluatorConfig
from protomotions_eval.evaluator.jobs import NO_JOB, JobTable
from protomotions_eval.evaluator.recorder import TrajectoryBuffer
from protomotions_eval.evaluator.termination import Slots, cue, judge
from protomotions_eval.policies.policy import Policy, PolicyContext
from protomotions_eval.runtime.graph import CapturedStep
from protomotions_eval.runtime.kernels import bind, pack
from protomotions_eval.runtime.rowwise import RowwiseCall
from protomotions_eval.runtime.state import State, Stateful, nested
from protomotions_eval.sim.simulator import Room

STEPS_PER_READ = {"cuda": 16, "cpu": 1}
"""Control steps between two looks at a rollout, each of which makes the host wait."""


@dataclass(frozen=True)
class MimicEpisodeContext:
    """What each env is playing. The tensors are int32 [envs] and live: they change as jobs refill."""

    motion_ids: torch.Tensor
    frame_limits: torch.Tensor
    """The steps that the env's job will last at most. 0 for a background env."""


class Rollout(Stateful):
    """Envs that have a job are scored. The others replay training clips and restart as in training."""

    def __init__(
        self, env: TrackingEnv, policy: Policy, context: PolicyContext, table: JobTable, config: EvaluatorConfig
    ) -> None:
        check_policy_input(policy, env)
        self._policy, self._table, self._config = policy, table, config
        self._allocate(env, context, BodyHistory(env))

    def resized(self, num_envs: int, room: Room) -> Self:
        """Another batch on the same jobs, of no more envs. The two share a trail, so only one may be playing."""
        other, env = copy.copy(self), self.env.resized(num_envs, room)
        context = PolicyContext(self._policy, env.motion_manager.episode_keys)
        other._allocate(env, context, BodyHistory(env, within=self._meter.trail))
        return other

    def start(self, env_ids: torch.Tensor, jobs: torch.Tensor) -> None:
        """Resets every env: `env_ids` to these jobs, the others to training clips."""
        self.jobs.fill_(NO_JOB)
        self.jobs[env_ids] = jobs
        self._restarting.fill_(True)
        self._restart()

    def advance(self) -> int:
        """Plays the steps up to the host's next look, and returns their number."""
        steps = STEPS_PER_READ[self.env.device.type]
        for _ in range(steps):
            self.step()
        return steps

    def take_over(self, other: "Rollout") -> None:
        """Carries on with the other rollout's running jobs, from exactly where they are."""
        running = torch.nonzero(other.jobs != NO_JOB).flatten()
        saved = other.save_state(running)
        self.start(running[:0], other.jobs[:0])
        self.restore_state(saved, slice(0, len(running)))

    @property
    def repeatable(self) -> bool:
        calls = [self._act, *self._meter.calls, *self.env.observer.calls]
        return self.env.sim.repeatable and all(call.repeatable for call in calls)

    def live_state(self) -> State:
        parts = nested(env=self.env, context=self._context, trail=self._meter.trail)
        return parts | {"jobs": self.jobs, "frame_limits": self.episode.frame_limits}

    def _allocate(self, env: TrackingEnv, context: PolicyContext, trail: BodyHistory) -> None:
        """Makes all that has a row for each env."""
        self.env, self._context = env, context
        manager, policy, table, config = env.motion_manager, self._policy, self._table, self._config
        self.jobs = torch.full_like(manager.motion_ids, NO_JOB)
        self.episode = MimicEpisodeContext(manager.motion_ids, torch.zeros_like(self.jobs))
        self._restarting = torch.zeros_like(env.done)
        self._action = torch.zeros_like(env.state.action)
        self._act = RowwiseCall(
            "the policy", policy, [env.observation, context.values], [self._action, context.values], env.sim.threads
        )
        self._meter = MetricManager(env, config, trail)
        slots = pack(
            Slots,
            jobs=self.jobs,
            restarting=self._restarting,
            frame_limits=self.episode.frame_limits,
            age=env.state.age,
            faults=env.sim.faults,
            done=env.done,
            varied=env.varied,
            start_nudges=env.start_nudges,
            **manager.live_state(),
        )
        measured = self._meter.values, env.arrays, self._meter.subject
        self._judge = bind(judge, env.num_envs, env.device, table.arrays, slots, *measured)
        self._cue = bind(cue, env.num_envs, env.device, table.arrays, slots, env.ranges_index(env.variations))
        self.tape = TrajectoryBuffer(env, self.jobs, STEPS_PER_READ[env.device.type]) if config.save_rollouts else None
        self.step = CapturedStep(self._step, env.device)

    def _step(self) -> None:
        self._act()
        self.env.step(self._smoothed(self._action))
        self._measure()
        if self.tape is not None:
            self.tape.record()
        self._judge()
        # A GPU masks the work instead: asking would make the host wait.
        if self._restarting.is_cuda or self._restarting.any():
            self._restart()

    def _measure(self) -> None:
        self._meter.measure()

    def _restart(self) -> None:
        self.env.motion_manager.sample(self._restarting)
        self._cue()
        self.env.reset(self._restarting, self._config.start_lift)
        self._context.reset(self._restarting)

    def _smoothed(self, action: torch.Tensor) -> torch.Tensor:
        weight, state = self._config.action_ema, self.env.state
        if weight is None:
            return action
        return torch.where(state.age[:, None] == 0, action, weight * action + (1 - weight) * state.action)


def check_policy_input(policy: Policy, env: TrackingEnv) -> None:
    """Tries the policy on one observation, so that a wrong width is reported term by term."""
    try:
        policy(env.observation[:1].clone(), env.observation.new_zeros(1, policy.context_size))
    except RuntimeError as error:
        terms = ", ".join(f"{name} {width}" for name, width in env.observer.widths)
        raise InputError(
            f"{policy.source or 'the policy'}: it fails on the {env.observation.shape[1]} numbers that its contract "
            f"describes ({terms}): {str(error).splitlines()[0]}; correct the contract"
        ) from error
