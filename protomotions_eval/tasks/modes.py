"""The four test modes of a task, after HumanoidArena's."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from protomotions_eval.config import CommaSeparated
from protomotions_eval.env.variations import Mode
from protomotions_eval.evaluator.config import Trial

Lighting = Literal["nominal", "dim", "bright", "tinted", "side"]

TASK_MODES: dict[str, dict[str, Any]] = {
    "base_test": {},
    "execution": {"spread": 1.25},
    "vision": {"lighting": ("dim", "bright", "tinted", "side")},
    "semantic": {"restyle": True, "distractors": True},
}


class TaskMode(Mode):
    """How a task's scene differs from that of its demonstrations. No built-in one changes the robot's dynamics."""

    built_in: ClassVar[dict[str, dict[str, Any]]] = TASK_MODES

    spread: float = Field(1.0, ge=0, le=10)
    """A factor on the width of every placement range, about its middle."""
    lighting: Annotated[tuple[Lighting, ...], CommaSeparated] = Field(("nominal",), min_length=1)
    """Episodes take these in turn."""
    restyle: bool = False
    """Whether props and the floor take their other shapes and materials."""
    distractors: bool = False
    """Whether the scene puts out its look-alikes."""


BASE_TEST = TaskMode(name="base_test")


class TaskTrial(Trial):
    """One pass over a task's episodes."""

    mode: TaskMode = BASE_TEST
