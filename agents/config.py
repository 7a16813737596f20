"""The settings of a training run."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from protomotions_eval.evaluator.config import EvaluatorConfig
from protomotions_eval.model.conditions import TRAINING_RANGES, Variations
from protomotions_eval.model.config import MotionsConfig
from protomotions_eval.model.contract import Contract, Term
from protomotions_eval.model.robot import g1
from protomotions_eval.policies.checkpoint import NetworkConfig
from protomotions_eval.sim import SimConfig
from protomotions_eval.utils.config import Config, OneOrMore

_REFERENCE_TERMS = ("ref_base_height", "ref_base_lin_vel_b", "ref_base_ang_vel_b", "ref_gravity_b", "ref_foot_height")

DEFAULT_CONTRACT = Contract.model_validate(
    {
        "observations": [
            *("base_lin_vel", "base_ang_vel", "projected_gravity", "joint_pos", "joint_vel", "actions"),
            *("command", "aligned_body_pos_error_b", "motion_anchor_ori_b"),
            # Whole clips drift further than training episodes do. The bound keeps the input familiar.
            Term(name="motion_anchor_pos_b", clip=(-0.4, 0.4)),
            *_REFERENCE_TERMS,
            *(Term(name=name, lookahead=frames) for frames in (5, 15) for name in ("ref_joint_pos", *_REFERENCE_TERMS)),
        ],
        "action_mode": "reference_residual",
        # As in BeyondMimic, an action of 1 asks for a quarter of the motor's torque.
        "action_scale": (g1().model.actuator_forcerange[:, 1] / g1().model.actuator_gainprm[:, 0] / 4)
        .round(3)
        .tolist(),
    }
)

DEFAULT_VARIATIONS = Variations(**TRAINING_RANGES, episode_seconds=10.0)


class PpoConfig(Config):
    horizon: PositiveInt = 16
    """Control steps of every env in one epoch."""
    passes: PositiveInt = 4
    minibatches: PositiveInt = 4
    gamma: float = Field(0.98, gt=0, le=1)
    gae_lambda: float = Field(0.95, ge=0, le=1)
    clip_ratio: PositiveFloat = 0.2
    entropy_weight: NonNegativeFloat = 0.002
    max_gradient_norm: PositiveFloat = 1.0
    learning_rate: PositiveFloat = 5e-4
    """The rate that the first update tries. Without a `target_kl`, it is the rate of every update."""
    target_kl: PositiveFloat | None = 0.02
    """The KL divergence of the policy in one epoch that the learning rate is adapted to. An update with more than
    twice as much is undone and repeated at a lower rate. None: the rate stays fixed, and nothing is undone."""
    initial_std: PositiveFloat = 0.5


class RewardWeights(Config):
    """Reward weights, per second. A tracking term is weight * exp(-(error / tolerance)^2). The last two are costs."""

    anchor_pos: NonNegativeFloat = 0.5
    anchor_rot: NonNegativeFloat = 0.75
    body_pos: NonNegativeFloat = 1.0
    body_rot: NonNegativeFloat = 1.0
    body_lin_vel: NonNegativeFloat = 1.0
    body_ang_vel: NonNegativeFloat = 0.5
    joint_pos: NonNegativeFloat = 0.5
    alive: NonNegativeFloat = 1.0
    action_rate: NonNegativeFloat = 0.04
    joint_limit: NonNegativeFloat = 5.0


class TrainConfig(SimConfig, MotionsConfig):
    """Every key of `train`. `num_envs` is the number of envs on each rank."""

    epochs: int = Field(2000, ge=0)
    """The number of epochs. Each is a rollout of `ppo.horizon` steps and an update."""
    eval_every: PositiveInt = 200
    save_every: PositiveInt = 50
    seed: int = Field(0, ge=0, lt=2**20)
    """The seed of the initial weights and of all random draws in training."""
    ranks: int | None = Field(None, gt=0, le=1024)
    """Processes on each machine, one a GPU. None: as many as SLURM or torchrun has started, or else one."""
    validation_motions: Annotated[tuple[Path, ...] | None, OneOrMore] = None
    """Clips that are scored at each evaluation and choose the best checkpoint. They change no sampling weight."""
    init_from: Path | None = None
    """A checkpoint to fine-tune. Its network and contract are used."""
    network: NetworkConfig = NetworkConfig()
    contract: Contract = DEFAULT_CONTRACT
    variations: Variations = DEFAULT_VARIATIONS
    rewards: RewardWeights = RewardWeights()
    ppo: PpoConfig = PpoConfig()
    evaluator: EvaluatorConfig = EvaluatorConfig()

    @field_validator("contract")
    @classmethod
    def _fits_in_a_checkpoint(cls, contract: Contract) -> Contract:
        if own := [term.name for term in contract.terms if term.function is not None]:
            raise ValueError(f"a checkpoint cannot hold the function of term {own[0]!r}; train on built-in terms")
        return contract

    @field_validator("variations", mode="before")
    @classmethod
    def _over_the_defaults(cls, given: Any) -> Any:
        """Merges the given variations into the defaults. `null` switches all variations off."""
        if given is None:
            return Variations()
        return dict(DEFAULT_VARIATIONS) | given if isinstance(given, dict) else given
