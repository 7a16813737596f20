"""The evaluator's settings, and the success rules that they name."""

from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field, SerializeAsAny, field_validator, model_validator

from motion_lib import PACKED_SUFFIX
from protomotions_eval.model.conditions import FALL_HEIGHT_ERROR, FALL_TILT_ERROR, NOMINAL, Mode
from protomotions_eval.utils.config import CommaSeparated, Config, OneOrMoreNames, StateFunction

_FALL = {"anchor_height_error": FALL_HEIGHT_ERROR, "anchor_ori": FALL_TILT_ERROR}
RULES = {
    "tracking": {"anchor_height_error": 0.25, "aligned_body_pos": 0.5},
    "protomotions-g1": {"anchor_height_error": 0.25, "relative_body_pos": 0.5},
    "protomotions": {"gt_error": 0.5},
    "phc": {"mpjpe_g": 500.0},
    "sonic": {"root_height_error": 0.25, "end_effector_height_error": 0.25, "root_rot_error": 1.0},
    "beyondmimic": _FALL | {"end_effector_height_error": 0.25},
    "fall": _FALL,
}

MIN_EPISODES = 32
"""By default each clip is repeated until there are this many episodes in all."""


class Rule(Config):
    """An episode fails on the first step on which a metric is above its limit. A string stands for a built-in rule."""

    name: str = Field(pattern=r"^\w[\w.-]*$")
    limits: dict[str, float] = Field(min_length=1)
    """Metric name to limit, in the metric's unit. Where several are exceeded at once, the first is the reason."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value not in RULES:
            raise ValueError(f"unknown rule {value!r}; choose from {', '.join(RULES)}")
        return {"name": value, "limits": RULES[value]}

    @model_validator(mode="after")
    def _check_built_in_name(self) -> "Rule":
        if RULES.get(self.name, self.limits) != self.limits:
            raise ValueError(f"the built-in rule {self.name!r} has other limits; give yours a name of its own")
        return self


class Trial(Config):
    """One pass over all clips and their repeats, in one mode and with one seed."""

    mode: Mode = NOMINAL
    seed: int = Field(0, ge=0, lt=2**31)


class EpisodeConfig(Config):
    """The keys that decide which episodes are played, and how they are judged."""

    former_defaults: ClassVar = {
        "criteria": (Rule.model_validate("protomotions-g1"),),
        "repeats": 1,
        "start_nudge": 0.0,
    }

    criteria: Annotated[tuple[Rule, ...], CommaSeparated] = Field(
        (Rule.model_validate("tracking"), Rule.model_validate("protomotions-g1")), min_length=1
    )
    """The rules to judge, of which the first decides `success` and which steps are averaged. The built-in ones are
    tracking, protomotions-g1, protomotions, phc, sonic, beyondmimic and fall."""
    extra_metrics: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Built-in metrics to measure that are off by default."""
    custom_metrics: dict[Annotated[str, Field(pattern=r"^\w+$")], StateFunction] = Field(default_factory=dict)
    """Your own metrics by name, as torch functions from a `TrackingState` to [envs]. Rules can set limits on them."""
    max_steps: int | None = Field(None, gt=0, lt=2**31)
    """A cap on each episode's control steps, which results report as a cap. None: whole clips."""
    stop_at_failure: bool = True
    """Whether an episode ends once all its rules have failed. False plays and averages on, as ProtoMotions does."""
    mode: SerializeAsAny[Mode] = NOMINAL
    """The ranges from which each episode draws its conditions: nominal, base_test, execution, or a YAML file."""
    repeats: int | None = Field(None, gt=0)
    """Episodes of each clip. None: as many as give 32 in all."""
    start_nudge: float = Field(1e-4, ge=0, le=0.1)
    """Radians by which each joint may start off in every repeat but the first, unless the mode has start noise."""
    seed: int = Field(0, ge=0, lt=2**31)
    """The seed of all that is random in an episode."""
    action_ema: float | None = Field(None, gt=0, le=1)
    """The newest action's weight in a moving average that replaces the policy's output. None: no smoothing."""
    start_lift: float = Field(0.0, ge=0, le=1)
    """Metres above the reference at which episodes start. ProtoMotions uses 0.05."""
    shrink: bool = True
    """Whether the last episodes move to smaller batches. It changes the time taken and no result."""

    @property
    def trial(self) -> Trial:
        return Trial(mode=self.mode, seed=self.seed)

    def repeats_for(self, num_clips: int) -> int:
        return self.repeats or -(-MIN_EPISODES // num_clips)

    def nudge_in(self, mode: Mode) -> float:
        """Returns the size of the nudge in this mode. A mode that has start noise of its own needs none."""
        return 0.0 if mode.start_joint_pos[1] else self.start_nudge

    @field_validator("criteria")
    @classmethod
    def _check_distinct(cls, criteria: tuple[Rule, ...]) -> tuple[Rule, ...]:
        if len({rule.name for rule in criteria}) < len(criteria):
            raise ValueError("it names a rule twice; name each once")
        return criteria


def _check_suffix(path: Path) -> Path:
    if path.suffix != PACKED_SUFFIX:
        raise ValueError(f"it must end in {PACKED_SUFFIX}")
    return path


class RolloutsConfig(Config):
    """The key that saves what the robots did."""

    save_rollouts: Annotated[Path, AfterValidator(_check_suffix)] | None = None
    """A `.motionlib` file for the robots' poses in each clip's first episode, up to where it ended."""


class ReweightingConfig(Config):
    """How an evaluation changes the sampling weights of the training clips."""

    success_discount: float = Field(0.999, gt=0, le=1)
    """ProtoMotions' s: a clip that succeeds has its weight multiplied by s^K."""
    failure_discount: float = Field(0.0, ge=0, le=1)
    """ProtoMotions' f: a clip that fails has its weight divided by f^K, or set to 1 if f is 0."""
    epochs: int = Field(200, gt=0)
    """ProtoMotions' K, which there is the number of epochs between evaluations."""
    uniform_share: float = Field(0.1, ge=0, le=1)
    """The share of episodes that ignores the verdicts, so that every clip keeps being sampled."""
    stubborn_after: int = Field(5, gt=0)
    """A clip is stubborn once it has failed this many evaluations in a row."""
    stubborn_share: float = Field(0.2, gt=0, le=1)
    """Stubborn clips together get at most this share, or twice their share without reweighting if that is more."""
    time_bins: bool = False
    """Whether episodes tend to start in the second before the one in which their clip failed."""
    exclude: Annotated[tuple[str, ...], OneOrMoreNames] = ()
    """Clips that are scored but never trained on: names, patterns, lists, or a run's folder for its newest failures."""


class EvaluatorConfig(RolloutsConfig, EpisodeConfig):
    """The settings of a `MimicEvaluator`."""

    reweighting: ReweightingConfig | None = ReweightingConfig()
    """How verdicts change the motion manager's sampling weights. None: they do not."""

    @classmethod
    def of(cls, config: EpisodeConfig) -> "EvaluatorConfig":
        """Picks the evaluator's keys out of a command's config. One that lacks `reweighting` gets none."""
        given: dict[str, Any] = {"reweighting": None} | {key: it for key, it in config if key in cls.model_fields}
        return cls.model_construct(**given)
