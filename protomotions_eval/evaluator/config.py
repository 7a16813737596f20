"""The evaluator's settings, and the success rules that they name."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from motion_lib import packed
from protomotions_eval.env.metrics import METRICS
from protomotions_eval.evaluator.reweighting import ReweightingConfig
from protomotions_eval.model.conditions import NOMINAL, Mode
from protomotions_eval.model.contract import StateFunction
from protomotions_eval.model.state import FALL_HEIGHT_ERROR, FALL_TILT_ERROR
from protomotions_eval.results.result import CLOSING_COLUMNS, VERDICT_COLUMNS
from protomotions_eval.utils.config import CommaSeparated, Config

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
    """Metric name to limit, in the metric's unit. Where several are passed at once, the first is the reason."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value not in RULES:
            raise ValueError(f"unknown rule {value!r}; choose from {', '.join(RULES)}")
        return {"name": value, "limits": RULES[value]}

    @model_validator(mode="after")
    def _keep_known_names_honest(self) -> "Rule":
        if RULES.get(self.name, self.limits) != self.limits:
            raise ValueError(f"the built-in rule {self.name!r} has other limits; give yours a name of its own")
        return self


class Trial(Config):
    """One pass over the clips and their repeats."""

    mode: Mode = NOMINAL
    seed: int = Field(0, ge=0, lt=2**31)


class EvaluatorConfig(Config):
    former_defaults: ClassVar = {
        "criteria": (Rule.model_validate("protomotions-g1"),),
        "repeats": 1,
        "start_nudge": 0.0,
    }
    rollout_metrics: ClassVar[tuple[str, ...]] = ()
    """Metrics that a subclass's rollout takes itself."""

    criteria: Annotated[tuple[Rule, ...], CommaSeparated] = Field(
        (Rule.model_validate("tracking"), Rule.model_validate("protomotions-g1")), min_length=1
    )
    """The rules to judge in one pass. The first is primary: it decides `success` and which steps are averaged."""
    extra_metrics: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Built-in metrics that are off by default."""
    custom_metrics: dict[Annotated[str, Field(pattern=r"^\w+$")], StateFunction] = Field(default_factory=dict)
    """Name to a torch function from a `TrackingState` to [envs]. Rules can set limits on them."""
    max_steps: int | None = Field(None, gt=0, lt=2**31)
    """A cap on each episode's control steps, which results report as a cap. None: whole clips."""
    stop_at_failure: bool = True
    """False plays and averages on after a failure, as ProtoMotions does."""
    mode: Mode = NOMINAL
    """The ranges from which each episode draws its conditions."""
    repeats: int | None = Field(None, gt=0)
    """Episodes of each clip. None: as many as give `MIN_EPISODES` in all."""
    start_nudge: float = Field(1e-4, ge=0, le=0.1)
    """rad. In a mode without `start_joint_pos`, each joint starts off by up to this much in every repeat but the first.

    The dynamics are chaotic, so this shows whether a verdict rests on rounding."""
    seed: int = Field(0, ge=0, lt=2**31)
    action_ema: float | None = Field(None, gt=0, le=1)
    """The newest action's weight in a moving average that replaces the policy's output. None: no smoothing."""
    start_lift: float = Field(0.0, ge=0, le=1)
    """Metres above the reference at which episodes start. ProtoMotions uses 0.05."""
    shrink: bool = True
    """Whether the last episodes move to smaller batches. It changes the time taken and no result."""
    save_rollouts: Path | None = None
    """A `.motionlib` file for what the robots did: each clip's first episode, up to where it ended."""
    reweighting: ReweightingConfig | None = ReweightingConfig()
    """How verdicts move the motion manager's sampling weights. None: they do not."""

    @property
    def trial(self) -> Trial:
        return Trial(mode=self.mode, seed=self.seed)

    def repeats_for(self, num_clips: int) -> int:
        return self.repeats or -(-MIN_EPISODES // num_clips)

    def nudge_in(self, mode: Mode) -> float:
        """The size of the nudge in this mode. One that moves the starting joints itself needs none."""
        return 0.0 if mode.start_joint_pos[1] else self.start_nudge

    @property
    def metric_names(self) -> list[str]:
        """The metrics that are taken: built-in ones first, then the user's."""
        requested = self._requested_metrics()
        return [
            *(name for name, metric in METRICS.items() if metric.default or name in requested),
            *self.custom_metrics,
            *self.rollout_metrics,
        ]

    def _requested_metrics(self) -> set[str]:
        return {*self.extra_metrics, *(metric for rule in self.criteria for metric in rule.limits)}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if unknown := sorted(self._requested_metrics() - {*METRICS, *self.custom_metrics, *self.rollout_metrics}):
            raise ValueError(
                f"unknown metric {unknown[0]!r}; choose from {', '.join([*METRICS, *self.custom_metrics])}"
            )
        if taken := sorted(self.custom_metrics.keys() & {*METRICS, *VERDICT_COLUMNS, *CLOSING_COLUMNS}):
            raise ValueError(f"the name {taken[0]!r} is taken; give your metric another")
        if self.save_rollouts is not None and self.save_rollouts.suffix != packed.SUFFIX:
            raise ValueError(f"save_rollouts must end in {packed.SUFFIX}")
        if len({rule.name for rule in self.criteria}) < len(self.criteria):
            raise ValueError("criteria names a rule twice; name each once")
        return self
