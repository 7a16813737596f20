"""The phases of an evaluation, and what it asks of the agent."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Protocol

import torch

from motion_lib.library import MotionLib
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.config import EvaluatorConfig
from protomotions_eval.policies.context import PolicyContext
from protomotions_eval.policies.policy import Policy
from protomotions_eval.results.result import Result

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
