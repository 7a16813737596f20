"""The settings of motion tracking and of camera tasks.

The commands' flags are generated from them. Slow modules are therefore imported on use, so that `--help` is quick.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from protomotions_eval.evaluator.config import EpisodeConfig, RolloutsConfig, Trial
from protomotions_eval.model.conditions import Mode
from protomotions_eval.model.config import MotionsConfig
from protomotions_eval.sim import SimConfig
from protomotions_eval.utils.config import CommaSeparated
from protomotions_eval.utils.files import is_url

if TYPE_CHECKING:
    from protomotions_eval.model.robot import Robot

Lookahead = Literal["chunk", "hold"]

MAX_EPISODES = 100_000
DEFAULT_IMAGE_SIZE = (224, 224)

Lighting = Literal["nominal", "dim", "bright", "tinted", "side"]
TASK_MODES: dict[str, dict[str, Any]] = {
    "base_test": {},
    "execution": {"spread": 1.25},
    "vision": {"lighting": ("dim", "bright", "tinted", "side")},
    "semantic": {"restyle": True, "distractors": True},
}


class TrackingConfig(EpisodeConfig, SimConfig, MotionsConfig):
    """The keys that every command that scores a tracker shares."""

    contract: Path | None = None
    """A contract file, a run's folder, or a built-in contract's name. None: what the policy's own files say."""
    robot: Path | None = None
    """A robot's description, or its MJCF with the description beside it. None: the G1."""

    def load_robot(self) -> "Robot":
        from protomotions_eval.model.robot import Robot, g1

        return g1() if self.robot is None else Robot(self.robot)

    @model_validator(mode="after")
    def _check_metrics(self) -> Self:
        from protomotions_eval.env.metric_manager import metric_infos
        from protomotions_eval.evaluator.jobs import choose_metrics

        choose_metrics(self, metric_infos(control_fps=50))  # The rate decides no name.
        return self


class ScoreConfig(RolloutsConfig, TrackingConfig):
    """Every key of `score`. The keys are the same in YAML, on the command line and in Python."""


class TaskMode(Mode):
    """How a task's scene differs from that of its demonstrations. No built-in one changes the robot's dynamics."""

    built_in: ClassVar[dict[str, dict[str, Any]]] = TASK_MODES

    spread: float = Field(1.0, ge=0, le=10)
    """A factor on the width of every placement range, about its middle."""
    lighting: Annotated[tuple[Lighting, ...], CommaSeparated] = Field(("nominal",), min_length=1)
    """The kinds of light, which episodes take in turn."""
    restyle: bool = False
    """Whether props and the floor take their other shapes and materials."""
    distractors: bool = False
    """Whether the scene adds props that look like the goal."""


BASE_TEST = TaskMode(name="base_test")


class TaskTrial(Trial):
    """One pass over a task's episodes."""

    mode: TaskMode = BASE_TEST


def _as_height_and_width(value: Any) -> Any:
    sides = re.split(r"\s*[xX,]\s*", str(value)) if isinstance(value, str | int) else value
    return sides * 2 if isinstance(sides, list) and len(sides) == 1 else sides


def _not_a_url(value: Any) -> Any:
    if is_url(value):
        raise ValueError("a task runs it in process; give its file, not a URL")
    return value


_File = Annotated[Path, BeforeValidator(_not_a_url)]
_Side = Annotated[int, Field(ge=8, le=2048)]


class TaskConfig(SimConfig):
    """Every key of `task`: the same in YAML, on the command line and in Python. `num_envs` is 1,024 on a GPU."""

    task: str
    """`touch`, `navigate`, or a task that another package has registered."""
    mode: TaskMode = BASE_TEST
    """How the scene varies: base_test, execution, vision, semantic, or a YAML file."""
    episodes: int = Field(60, gt=0, le=MAX_EPISODES)
    """The number of episodes."""
    seed: int = Field(0, ge=0, lt=2**31)
    """The seed from which each episode's own is derived."""
    tracker: _File | None = None
    """The tracker that follows `semantic_v3` actions. None: the shipped one."""
    decoder: _File | None = None
    """An ONNX decoder in SONIC's layout. It takes the tracker's place, for `latent64` actions."""
    contract: Path | None = None
    """The contract of the tracker or the decoder, given as for `score`."""
    lookahead: Lookahead = "chunk"
    """What a tracker sees of future frames: the chunk's later rows (`chunk`), or the current row (`hold`)."""
    chunk_steps: PositiveInt | None = None
    """The policy is asked again after this many steps of a chunk. None: when all of it is played."""
    image_size: Annotated[tuple[_Side, _Side], BeforeValidator(_as_height_and_width)] | None = None
    """Height and width, or one number for both. None: the policy's, or else 224."""
    blind: bool = False
    """Whether the policy gets black images, as a control."""
    stateless: bool = False
    """Declares that a HumanoidArena server's reply depends on the request alone, so that it can serve many envs."""
    max_steps: int | None = Field(None, gt=0, lt=2**31)
    """An earlier time-out than the task's, which results report as a cap."""
    extra_metrics: Annotated[tuple[str, ...], CommaSeparated] = ()
    """Built-in metrics to measure that are off by default."""
    shrink: bool = True
    """Whether the last episodes move to smaller batches."""
    media: bool = True
    """Whether a result's folder gets pictures and videos."""

    @property
    def trial(self) -> TaskTrial:
        return TaskTrial(mode=self.mode, seed=self.seed)

    @model_validator(mode="after")
    def _check_task_keys(self) -> Self:
        from protomotions_eval.env.metrics import METRICS

        if self.sim == "isaaclab" or self.isaac_scene is not None:
            raise ValueError("Isaac Lab's scene has no props; run tasks with sim mujoco or warp")
        if unknown := [name for name in self.extra_metrics if name not in METRICS]:
            raise ValueError(f"unknown metric {unknown[0]!r}; choose from {', '.join(METRICS)}")
        if self.tracker is not None and self.decoder is not None:
            raise ValueError("a decoder takes the tracker's place; give one of the two")
        return self
