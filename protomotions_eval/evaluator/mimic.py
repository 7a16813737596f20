"""The evaluator: its phases, its share of the jobs on each rank, and its results."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch

from motion_lib.errors import InputError
from motion_lib.library import MotionLib
from protomotions_eval.env.motion_manager import MimicMotionManager
from protomotions_eval.env.protocol import EvalEnv
from protomotions_eval.evaluator.config import EpisodeConfig, EvaluatorConfig, Trial
from protomotions_eval.evaluator.jobs import JobTable
from protomotions_eval.evaluator.provenance import of_trial, provenance
from protomotions_eval.evaluator.recorder import RolloutWriter
from protomotions_eval.evaluator.reweighting import Reweighter
from protomotions_eval.evaluator.rollout import MakeHook, MimicEpisodeContext, Rollout, check_policy_input
from protomotions_eval.evaluator.scheduler import Progress, Scheduler
from protomotions_eval.policies.policy import Policy, PolicyContext
from protomotions_eval.results.result import Effort, Result
from protomotions_eval.runtime.graph import shared_stream
from protomotions_eval.runtime.rowwise import fixed_arithmetic
from protomotions_eval.runtime.state import makes_state
from protomotions_eval.utils.interrupts import ctrl_c_held

if TYPE_CHECKING:
    from lightning.fabric import Fabric


class Agent(Protocol):
    """What the evaluator borrows from a trainer."""

    @property
    def env(self) -> EvalEnv: ...

    policy: Policy
    policy_context: PolicyContext


class FrozenAgent:
    """An agent that does not learn, for scoring a policy on an env."""

    def __init__(self, policy: Policy, env: EvalEnv) -> None:
        self.env, self.policy = env, policy.to(env.device)
        self.policy_context = PolicyContext(policy, env.episode_keys)


class Ranks(NamedTuple):
    """This process's place among those that share an evaluation. A Lightning Fabric has the same two attributes."""

    global_rank: int = 0
    world_size: int = 1


class BaseEvaluator(ABC):
    """The phases of an evaluation, under ProtoMotions' names.

    Args:
        fabric: The trainer's Lightning Fabric or `Ranks`, or None outside a training loop.
    """

    def __init__(self, agent: Agent, fabric: "Fabric | Ranks | None", config: EpisodeConfig) -> None:
        self.agent, self.fabric, self.config = agent, fabric, EvaluatorConfig.of(config)

    @property
    def env(self) -> EvalEnv:
        return self.agent.env

    def evaluate(self) -> Result:
        """Scores the agent and hands it back as it was, also after an exception or Ctrl-C."""
        try:
            self.initialize_eval()
            self.run_evaluation()
            return self.process_eval_results()
        finally:
            self.cleanup_after_evaluation()

    @abstractmethod
    def initialize_eval(self) -> None:
        """Plans the work and saves the state that evaluation will overwrite."""

    @abstractmethod
    def evaluate_episode(self, env_ids: torch.Tensor, max_steps: int | None) -> None:
        """Plays the planned episodes in `env_ids`, each for at most `max_steps` (None: its whole clip)."""

    @abstractmethod
    def run_evaluation(self) -> None:
        """Chooses the envs and plays everything."""

    @abstractmethod
    def process_eval_results(self) -> Result:
        """Gathers the episodes that were played into a result."""

    @abstractmethod
    def cleanup_after_evaluation(self) -> None:
        """Restores what `initialize_eval` saved."""


class MimicEvaluator(BaseEvaluator):
    """Scores each distinct clip on the agent's own env, and leaves the agent exactly as it was.

    Args:
        trials: The modes and seeds that can be played. By default, the config's own.
        hooks: Each is called with every batch's `Rollout`, and returns a `StepHook` for it.
        steps_after_failure: Steps for which a failed episode plays on, without being averaged.

    Attributes:
        table: The jobs: every repeat of every clip in each trial.
        on_progress: Called between steps with a `Progress`.
        reweighter: The state behind the sampling weights, for checkpoints. None if there is no reweighting.
    """

    @makes_state
    def __init__(
        self,
        agent: Agent,
        fabric: "Fabric | Ranks | None",
        config: EpisodeConfig,
        trials: Sequence[Trial] = (),
        hooks: Sequence[MakeHook] = (),
        steps_after_failure: int = 0,
    ) -> None:
        super().__init__(agent, fabric, config)
        env, config = self.env, self.config
        self.on_progress: Callable[[Progress], None] = lambda progress: None
        self.table = JobTable(env, config, trials or [config.trial], steps_after_failure)
        self._hooks, self._ranks = list(hooks), fabric or Ranks()
        self._built: tuple[list[int], Scheduler] | None = None
        self._undo = ExitStack()
        self._jobs = np.empty(0, int)
        self._share: _Share | None = None
        self._awaited = False  # Whether the other ranks are still waiting for this rank's share.
        self._writer = self.reweighter = None
        if (path := config.save_rollouts) is not None:
            if self._ranks.world_size > 1:
                path = path.with_suffix(f".rank{self._ranks.global_rank}{path.suffix}")
            self._writer = RolloutWriter(env, len(self.table.trials) * self.table.repeats, path)
            self._hooks.append(self._writer.make_hook)
        if config.reweighting is not None and env.motion_manager is not None:
            self.reweighter = Reweighter(env.clips, env.motion_manager, config.reweighting)

    @property
    def motion_lib(self) -> MotionLib:
        """The library of an env that has one, as a `TrackingEnv` does."""
        return self.env.motion_lib  # type: ignore[attr-defined]

    @property
    def motion_manager(self) -> MimicMotionManager:
        assert self.env.motion_manager is not None, "this env samples no training clips"
        return self.env.motion_manager

    @property
    def episode_context(self) -> MimicEpisodeContext:
        """What each env of the running batch is playing."""
        return self._scheduler().current.episode

    def evaluate_jobs(self, jobs: np.ndarray) -> dict[int, Result]:
        """Evaluates only these jobs of the table, in one batch. Returns a result for each trial among them."""
        try:
            self.initialize_eval()
            self._jobs, self._env_ids = self._share_of(jobs)
            self.run_evaluation()
            return self._results()
        finally:
            self.cleanup_after_evaluation()

    def initialize_eval(self) -> None:
        """Saves the env with its clip assignment, the policy's rollout context, buffers and train/eval flags, and
        the global random generators. With several ranks, all of them must call each phase."""
        self._share, self._awaited = None, True
        self._jobs, self._env_ids = self._plan()
        policy, device, undo = self.agent.policy, self.env.device, self._undo
        for part in (self.env, self.agent.policy_context):
            undo.callback(part.restore_state, part.save_state())
        for buffer in policy.buffers():
            # Inference mode may write to any tensor, whichever mode the policy was loaded in.
            undo.callback(torch.inference_mode()(buffer.data.copy_), buffer.detach().clone())
        for module in policy.modules():
            undo.callback(setattr, module, "training", module.training)
        # The evaluator draws from none of these generators, but a user's metric or callback might.
        undo.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(random.setstate, random.getstate())
        policy.eval()

    def run_evaluation(self) -> None:
        self.evaluate_episode(self._env_ids, self.config.max_steps)

    @makes_state
    def evaluate_episode(self, env_ids: torch.Tensor, max_steps: int | None) -> None:
        """Drains the job queue over `env_ids`, with the policy's own actions.

        An env whose job ends takes the next one at once. Every other env replays training clips, restarts when it
        falls or finishes, and is never scored. Each env that is reset gets a fresh policy context.
        """
        if not self._awaited:
            raise RuntimeError("nothing is planned; call initialize_eval first")
        env_ids = torch.as_tensor(env_ids, dtype=torch.long, device=self.env.device)
        if (
            not len(env_ids)
            or len(env_ids.unique()) < len(env_ids)
            or not 0 <= env_ids.min() <= env_ids.max() < self.env.num_envs
        ):
            raise InputError(f"env_ids must be distinct envs from 0 to {self.env.num_envs - 1}, at least one")
        if max_steps is not None and max_steps < 1:
            raise InputError("max_steps must be at least 1, or None for whole clips")
        self._share, started = None, time.perf_counter()
        if self._writer is not None:
            self._writer.begin()
        with shared_stream(self.env.device), fixed_arithmetic(self.env.device):
            scheduler = self._scheduler()
            self.table.cap(max_steps)
            if self.fabric is not None or self.reweighter is not None:  # In training, more evaluations will follow.
                scheduler.prepare(len(self._jobs))
            scheduler.drain(self._jobs, env_ids, self.on_progress)
        steps = scheduler.scored_steps, scheduler.simulated_steps
        effort = Effort(time.perf_counter() - started, *steps, scheduler.redone)
        if self._writer is not None:
            self._writer.save()
        self._share = _Share(self._jobs, self.table.rows(self._jobs), effort, scheduler.repeatable)

    def process_eval_results(self) -> Result:
        """Gathers all ranks' episodes and, as the last thing, updates the sampling weights."""
        result = self._results()[0]
        if self.reweighter is not None:
            self.reweighter.update(result.episodes)
        return result

    def cleanup_after_evaluation(self) -> None:
        """Flushes the simulator's contact memory and writes back what was saved, so that training goes on."""
        awaited, self._awaited, self._share = self._awaited, False, None
        try:
            with ctrl_c_held():
                self._undo.close()
        finally:
            if awaited:  # This rank gave no result, and the others must not wait for one.
                _exchange(self._ranks.world_size, None)

    def _results(self) -> dict[int, Result]:
        if self._share is None or not self._awaited:
            raise RuntimeError("nothing was scored since the last result; call run_evaluation first")
        # This comes before the ranks meet. An error here may be this rank's alone, and the others must learn of it.
        played = {"max_steps": self.table.max_steps, "repeats": self.table.repeats}
        origin = provenance(self.env, self.agent.policy, self._ranks.world_size)
        self._awaited = False
        whole = _merged(_exchange(self._ranks.world_size, self._share))
        trials, results = self.table.unravel(whole.jobs)[1], {}
        for trial in np.unique(trials).tolist():
            own = trials == trial
            episodes = self.table.episodes(whole.jobs[own], {name: rows[own] for name, rows in whole.rows.items()})
            config = self.config.model_copy(update=played | dict(self.table.trials[trial]))
            results[trial] = Result(episodes, whole.effort, of_trial(origin, config, whole.repeatable))
        return results

    def _share_of(self, jobs: np.ndarray) -> tuple[np.ndarray, torch.Tensor]:
        own = self.table.longest_first(jobs)[self._ranks.global_rank :: self._ranks.world_size]
        return own, torch.arange(self.env.num_envs)

    def _plan(self) -> tuple[np.ndarray, torch.Tensor]:
        """Returns this rank's jobs in the order of play, and the envs in which the first of them start."""
        manager = self.env.motion_manager
        if manager is None or ((pinned := manager.pinned_ids.cpu().numpy()) < 0).all():
            return self._share_of(self.table.jobs_of(np.arange(len(self.env.clips))))
        motion_ids, first_envs = np.unique(pinned, return_index=True)
        return self.table.jobs_of(motion_ids[motion_ids >= 0]), torch.as_tensor(first_envs[motion_ids >= 0])

    def _scheduler(self) -> Scheduler:
        """Builds the scheduler once, and again if a policy tensor has moved, since a graph would read the old one."""
        policy = self.agent.policy
        addresses = [id(policy), *(tensor.data_ptr() for tensor in (*policy.parameters(), *policy.buffers()))]
        if self._built is None or self._built[0] != addresses:
            check_policy_input(policy, self.env)
            rollout = Rollout(self.env, policy, self.agent.policy_context, self.table, self._hooks)
            self._built = addresses, Scheduler(rollout, self.table, self.config.shrink)
        return self._built[1]


class _Share(NamedTuple):
    """What one rank played."""

    jobs: np.ndarray
    rows: dict[str, np.ndarray]
    effort: Effort
    repeatable: bool


def _exchange(world_size: int, share: _Share | None) -> list[_Share | None]:
    """Returns every rank's share, with None for a rank that failed. Each rank calls this once an evaluation."""
    if world_size == 1:
        return [share]
    shares: list[_Share | None] = [None] * world_size
    torch.distributed.all_gather_object(shares, share)
    return shares


def _merged(shares: list[_Share | None]) -> _Share:
    """Merges the shares in job order. A job that two ranks played, as that of a pinned clip can be, counts once."""
    if failed := [rank for rank, share in enumerate(shares) if share is None]:
        raise RuntimeError(f"the evaluation failed on rank {failed[0]}")
    whole = [share for share in shares if share is not None]
    jobs, first = np.unique(np.concatenate([share.jobs for share in whole]), return_index=True)
    rows = {name: np.concatenate([share.rows[name] for share in whole])[first] for name in whole[0].rows}
    effort = Effort(
        seconds=max(share.effort.seconds for share in whole),
        scored_steps=sum(share.effort.scored_steps for share in whole),
        simulated_steps=sum(share.effort.simulated_steps for share in whole),
        episodes_redone=sum(share.effort.episodes_redone for share in whole),
    )
    return _Share(jobs, rows, effort, all(share.repeatable for share in whole))
