"""The motion tracking task: its settings, and the function that builds its evaluator."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from motion_lib.library import MotionLib
from protomotions_eval.env.metric_manager import metric_infos
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.config import EpisodeConfig, RolloutsConfig, Trial
from protomotions_eval.evaluator.mimic import FrozenAgent, MimicEvaluator, Ranks
from protomotions_eval.evaluator.rollout import MakeHook
from protomotions_eval.model.motions import MotionsConfig
from protomotions_eval.model.robot import Robot, g1
from protomotions_eval.policies.policy import Policy
from protomotions_eval.sim import SimConfig

if TYPE_CHECKING:
    from lightning.fabric import Fabric


class TrackingConfig(EpisodeConfig, SimConfig, MotionsConfig):
    """The keys that every command that scores a tracker shares."""

    contract: Path | None = None
    """A contract file, a run's folder, or a built-in contract's name. None: what the policy's own files say."""
    robot: Path | None = None
    """A robot's description, or its MJCF with the description beside it. None: the G1."""

    def load_robot(self) -> Robot:
        return g1() if self.robot is None else Robot(self.robot)

    @model_validator(mode="after")
    def _check_metrics(self) -> Self:
        self.chosen_metrics(metric_infos(control_fps=50))  # The rate decides no name.
        return self


class ScoreConfig(RolloutsConfig, TrackingConfig):
    """Every key of `score`. The keys are the same in YAML, on the command line and in Python."""


def build_evaluator(
    policy: Policy,
    motion_lib: MotionLib,
    config: EpisodeConfig,
    *,
    sim: SimConfig | None = None,
    trials: Sequence[Trial] = (),
    hooks: Sequence[MakeHook] = (),
    fabric: "Fabric | Ranks | None" = None,
    max_envs: int | None = None,
    steps_after_failure: int = 0,
) -> MimicEvaluator:
    """Builds a `TrackingEnv` for the policy, and an evaluator on it. The other arguments are `MimicEvaluator`'s.

    Args:
        sim: The simulator's settings, if `config` is not a `TrackingConfig`, which has them and names the robot.
        max_envs: None: this rank's share of the episodes.
    """
    trials, robot = trials or [config.trial], None
    if isinstance(config, TrackingConfig):
        sim, robot = config, config.load_robot()
    episodes = len(motion_lib) * len(trials) * config.repeats_for(len(motion_lib))
    max_envs = max_envs or -(-episodes // (fabric or Ranks()).world_size)
    modes = [trial.mode for trial in trials]
    env = TrackingEnv(motion_lib, policy.contract, sim, robot=robot, modes=modes, seed=config.seed, max_envs=max_envs)
    return MimicEvaluator(FrozenAgent(policy, env), fabric, config, trials, hooks, steps_after_failure)
