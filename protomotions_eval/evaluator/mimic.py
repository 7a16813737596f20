"""The evaluator of motion trackers."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np
import torch

from motion_lib.errors import InputError
from motion_lib.library import MotionLib
from protomotions_eval.env.motion_manager import MimicMotionManager
from protomotions_eval.evaluator.base import Agent, BaseEvaluator
from protomotions_eval.evaluator.config import EvaluatorConfig
from protomotions_eval.evaluator.jobs import JobTable
from protomotions_eval.evaluator.provenance import provenance
from protomotions_eval.evaluator.rollout import MimicEpisodeContext, Rollout
from protomotions_eval.evaluator.scheduler import Progress, Scheduler
from protomotions_eval.results.result import Effort, Result
from protomotions_eval.runtime.graph import shared_stream
from protomotions_eval.runtime.rowwise import fixed_arithmetic

if TYPE_CHECKING:
    from lightning.fabric import Fabric


class MimicEvaluator(BaseEvaluator):
    """Scores each distinct clip of the agent's library on the agent's own env, and leaves no trace in it.

    Attributes:
        on_progress: Called between steps with a `Progress`.
    """

    def __init__(self, agent: Agent, fabric: "Fabric | None", config: EvaluatorConfig) -> None:
        super().__init__(agent, fabric, config)
        self.on_progress: Callable[[Progress], None] = lambda progress: None
        self._table = JobTable(self.env, config)
        self._built: tuple[list[int], Scheduler] | None = None
        self._undo = ExitStack()
        self._jobs = np.empty(0, int)
        self._effort: Effort | None = None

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

    def initialize_eval(self) -> None:
        """Saves the env with its clip assignment, the policy's rollout context and its train/eval flags."""
        self._jobs, self._env_ids = self._plan()
        self._effort = None
        with ExitStack() as undo:
            for part in (self.env, self.agent.policy_context):
                undo.callback(part.restore_state, part.save_state())
            for module in self.agent.policy.modules():
                undo.callback(setattr, module, "training", module.training)
            self.agent.policy.eval()
            self._undo.enter_context(undo.pop_all())

    def run_evaluation(self) -> None:
        self.evaluate_episode(self._env_ids, self.config.max_steps)

    def evaluate_episode(self, env_ids: torch.Tensor, max_steps: int | None) -> None:
        """Drains the job queue over `env_ids`, with the policy's own actions.

        An env whose job ends takes the next one at once. Every other env replays training clips, restarts when it
        falls or finishes, and is never scored. Each env that is reset gets a fresh policy context.
        """
        if not len(self._jobs):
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
        self._effort, started = None, time.perf_counter()
        with shared_stream(self.env.device), fixed_arithmetic(self.env.device):
            scheduler = self._scheduler()
            self._table.cap(max_steps)
            scheduler.drain(self._jobs, env_ids, self.on_progress)
        seconds = time.perf_counter() - started
        self._effort = Effort(seconds, scheduler.scored_steps, scheduler.simulated_steps, scheduler.redone)

    def process_eval_results(self) -> Result:
        if self._effort is None:
            raise RuntimeError("nothing was scored; call run_evaluation first")
        config = self.config.model_copy(update={"max_steps": self._table.max_steps})
        origin = provenance(self.env, self.agent.policy, config, self._scheduler().repeatable)
        return Result(self._table.episodes(self._jobs), self._effort, origin)

    def cleanup_after_evaluation(self) -> None:
        """Flushes the simulator's contact memory and writes back what was saved, so that training goes on."""
        self._jobs, self._effort = self._jobs[:0], None
        self._undo.close()

    def _plan(self) -> tuple[np.ndarray, torch.Tensor]:
        """The jobs in the order of play, and the envs in which the first of them start."""
        pinned = self.motion_manager.pinned_ids.cpu().numpy()
        if (pinned < 0).all():
            jobs = self._table.longest_first(self._table.jobs_of(np.arange(len(self.motion_lib))))
            return jobs, torch.arange(self.env.num_envs)
        motion_ids, first_envs = np.unique(pinned, return_index=True)
        return self._table.jobs_of(motion_ids[motion_ids >= 0]), torch.as_tensor(first_envs[motion_ids >= 0])

    def _scheduler(self) -> Scheduler:
        """Built once, and again only if a policy tensor has moved: a recorded graph would still read the old one."""
        policy = self.agent.policy
        addresses = [id(policy), *(tensor.data_ptr() for tensor in (*policy.parameters(), *policy.buffers()))]
        if self._built is None or self._built[0] != addresses:
            rollout = Rollout(self.env, policy, self.agent.policy_context, self._table, self.config)
            self._built = addresses, Scheduler(rollout, self._table, self.config.shrink)
        return self._built[1]
