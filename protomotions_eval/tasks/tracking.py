"""Builds the evaluator of the motion tracking task."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from motion_lib.library import MotionLib
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.config import EpisodeConfig, Trial
from protomotions_eval.evaluator.mimic import FrozenAgent, MimicEvaluator, Ranks
from protomotions_eval.evaluator.rollout import MakeHook
from protomotions_eval.policies.policy import Policy
from protomotions_eval.sim import SimConfig
from protomotions_eval.tasks.config import TrackingConfig

if TYPE_CHECKING:
    from lightning.fabric import Fabric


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
