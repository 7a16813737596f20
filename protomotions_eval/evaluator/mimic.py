"""The evaluator: its phases, its share of the jobs on each rank, and its results."""

import copy
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import torch

from motion_lib.errors import InputError
from motion_lib.library import MotionLib
from protomotions_eval.env.motion_manager import MimicMotionManager
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.config import EvaluatorConfig, Trial
from protomotions_eval.evaluator.jobs import JobTable
from protomotions_eval.evaluator.provenance import provenance, settings
from protomotions_eval.evaluator.recorder import Recording, check_rollouts_path
from protomotions_eval.evaluator.reweighting import Reweighter
from protomotions_eval.evaluator.rollout import MimicEpisodeContext, Rollout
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
    env: TrackingEnv
    motion_lib: MotionLib
    policy: Policy
    policy_context: PolicyContext


class FrozenAgent:
    """An agent that does not learn: all that is needed to score a policy."""

    def __init__(self, policy: Policy, env: TrackingEnv) -> None:
        self.env = env
        self.motion_lib = env.motion_lib
        self.policy = policy.to(env.device)
        self.policy_context = PolicyContext(policy, env.motion_manager.episode_keys)


class BaseEvaluator(ABC):
    """`fabric` is the trainer's Lightning Fabric, or None outside a training loop."""

    def __init__(self, agent: Agent, fabric: "Fabric | None", config: EvaluatorConfig) -> None:
        self.agent = agent
        self.fabric = fabric
        self.config = config

    @property
    def env(self) -> TrackingEnv:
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
        """Gathers what was played."""

    @abstractmethod
    def cleanup_after_evaluation(self) -> None:
        """Restores what `initialize_eval` saved."""


class Share(NamedTuple):
    """What one rank played."""

    jobs: np.ndarray
    rows: dict[str, np.ndarray]
    effort: Effort
    repeatable: bool


def exchange(fabric: "Fabric | None", share: Share | None) -> list[Share | None]:
    """Every rank's share, with None for a rank whose evaluation failed. Each rank calls it once an evaluation."""
    if fabric is None or fabric.world_size == 1:
        return [share]
    shares: list[Share | None] = [None] * fabric.world_size
    torch.distributed.all_gather_object(shares, share)
    return shares


def merged(shares: list[Share | None]) -> Share:
    """All jobs in order. One that two ranks played, as pinned clips can be, counts once."""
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
    return Share(jobs, rows, effort, all(share.repeatable for share in whole))


class MimicEvaluator(BaseEvaluator):
    """Scores each distinct clip of the agent's library on the agent's own env, and leaves no trace in it.

    Attributes:
        table: The jobs: every repeat of every clip in each of `trials`, by default the config's own.
        on_progress: Called between steps with a `Progress`.
        reweighter: The state behind the sampling weights, for checkpoints. None if reweighting is off.
    """

    @makes_state
    def __init__(
        self, agent: Agent, fabric: "Fabric | None", config: EvaluatorConfig, trials: Sequence[Trial] = ()
    ) -> None:
        super().__init__(agent, fabric, config)
        self.on_progress: Callable[[Progress], None] = lambda progress: None
        self.table = self._make_table(trials or [config.trial])
        self._built: tuple[list[int], Scheduler] | None = None
        self._undo = ExitStack()
        self._jobs = np.empty(0, int)
        self._share: Share | None = None
        self._awaited = False  # Whether the other ranks have yet to hear of this evaluation.
        self._rank, self._world_size = (0, 1) if fabric is None else (fabric.global_rank, fabric.world_size)
        if path := self._rollouts_path():  # Now, since a failed evaluation does not stop training.
            check_rollouts_path(path, self.motion_lib)
        self.reweighter = None
        if config.reweighting is not None:
            self.reweighter = Reweighter(self.motion_lib, self.motion_manager, config.reweighting)

    @property
    def motion_lib(self) -> MotionLib:
        return self.agent.motion_lib

    @property
    def motion_manager(self) -> MimicMotionManager:
        return self.env.motion_manager

    @property
    def episode_context(self) -> MimicEpisodeContext:
        """The live table of the batch that is running."""
        return self._scheduler().current.episode

    def evaluate_jobs(self, jobs: np.ndarray) -> dict[int, Result]:
        """Like `evaluate`, for these jobs of the table. They share one batch, and each trial gets a result."""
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
        # We draw from none of these, but a user's metric or callback might.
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
        self._share, started, recording = None, time.perf_counter(), self._start_recording()

        def report(progress: Progress) -> None:
            if recording is not None and progress.rollout.tape is not None:
                recording.take(progress.rollout.tape)
            self.on_progress(progress)

        with shared_stream(self.env.device), fixed_arithmetic(self.env.device):
            scheduler = self._scheduler()
            self.table.cap(max_steps)
            if self.fabric is not None or self.reweighter is not None:  # In training, so more evaluations follow.
                scheduler.prepare(len(self._jobs))
            scheduler.drain(self._jobs, env_ids, report)
        effort = Effort(
            time.perf_counter() - started, scheduler.scored_steps, scheduler.simulated_steps, scheduler.redone
        )
        if recording is not None:
            recording.save()
        self._share = Share(self._jobs, self.table.rows(self._jobs), effort, scheduler.repeatable)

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
                exchange(self.fabric, None)

    def _results(self) -> dict[int, Result]:
        if self._share is None or not self._awaited:
            raise RuntimeError("nothing was scored since the last result; call run_evaluation first")
        # Before the ranks meet: an error here may be this rank's alone, and the others must hear of it.
        origin = provenance(self.env, self.agent.policy, self._world_size)
        self._awaited = False
        whole = merged(exchange(self.fabric, self._share))
        trials, results = self.table.unravel(whole.jobs)[1], {}
        for trial in np.unique(trials).tolist():
            own = trials == trial
            episodes = self.table.episodes(whole.jobs[own], {name: rows[own] for name, rows in whole.rows.items()})
            played = {"max_steps": self.table.max_steps, "repeats": self.table.repeats}
            config = self.config.model_copy(update=played | dict(self.table.trials[trial]))
            own_origin = copy.deepcopy(origin) | settings(config) | {"repeatable": whole.repeatable}
            results[trial] = Result(episodes, whole.effort, own_origin)
        return results

    def _share_of(self, jobs: np.ndarray) -> tuple[np.ndarray, torch.Tensor]:
        return self.table.longest_first(jobs)[self._rank :: self._world_size], torch.arange(self.env.num_envs)

    def _plan(self) -> tuple[np.ndarray, torch.Tensor]:
        """This rank's jobs in the order of play, and the envs in which the first of them start."""
        pinned = self.motion_manager.pinned_ids.cpu().numpy()
        if (pinned < 0).all():
            return self._share_of(self.table.jobs_of(np.arange(len(self.motion_lib))))
        motion_ids, first_envs = np.unique(pinned, return_index=True)
        return self.table.jobs_of(motion_ids[motion_ids >= 0]), torch.as_tensor(first_envs[motion_ids >= 0])

    def _rollouts_path(self) -> Path | None:
        path = self.config.save_rollouts
        return path if path is None or self._world_size == 1 else path.with_suffix(f".rank{self._rank}{path.suffix}")

    def _start_recording(self) -> Recording | None:
        path = self._rollouts_path()
        return None if path is None else Recording(self.env, len(self.table.trials) * self.table.repeats, path)

    def _scheduler(self) -> Scheduler:
        """Built once, and again only if a policy tensor has moved: a recorded graph would still read the old one."""
        policy = self.agent.policy
        addresses = [id(policy), *(tensor.data_ptr() for tensor in (*policy.parameters(), *policy.buffers()))]
        if self._built is None or self._built[0] != addresses:
            self._built = addresses, Scheduler(self._make_rollout(), self.table, self.config.shrink)
        return self._built[1]

    def _make_table(self, trials: Sequence[Trial]) -> JobTable:
        return JobTable(self.env, self.config, trials)

    def _make_rollout(self) -> Rollout:
        return Rollout(self.env, self.agent.policy, self.agent.policy_context, self.table, self.config)
