"""Success rules. "Success" has at least five meanings in the field, so every result names its rule."""

from typing import Any

from pydantic import Field, model_validator

from protomotions_eval.config import Config
from protomotions_eval.env.tracking import FALL_HEIGHT_ERROR, FALL_TILT_ERROR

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
