"""The conditions of an episode: start noise, pushes, sensor noise, changes to the physics and action delay."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from motion_lib.paths import user_path
from protomotions_eval.utils.config import Config, read_yaml

MAX_DELAY = 0.5  # s

# The limits on `anchor_height_error` and `anchor_ori` beyond which a robot has fallen.
FALL_HEIGHT_ERROR = 0.25  # m
FALL_TILT_ERROR = 0.8


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower bound first")
    return bounds


def _range_of(number: Any) -> Any:
    """Returns the pydantic type of a (low, high) range of `number`, for which a single value may stand."""
    widen = BeforeValidator(lambda value: (value, value) if isinstance(value, int | float) else value)
    return Annotated[tuple[number, number], widen, AfterValidator(_ordered)]


_Range: Any = _range_of(float)
_Size: Any = _range_of(NonNegativeFloat)
_Factor: Any = _range_of(PositiveFloat)
_Delay: Any = _range_of(Annotated[float, Field(ge=0, le=MAX_DELAY)])


class Ranges(Config):
    """Each episode draws uniformly from each range. One number is a fixed value. The defaults vary nothing."""

    start_joint_pos: _Size = (0.0, 0.0)
    """The largest offset of each joint's starting angle, in rad."""
    start_velocity: _Size = (0.0, 0.0)
    """The largest offset of each axis of the root's starting velocity, in m/s and rad/s."""
    push_velocity: _Size = (0.0, 0.0)
    """The largest change that a push makes to the root's x and y velocity, in m/s."""
    push_interval: PositiveFloat = 3.0
    """The mean time between pushes, in seconds."""
    sensor_noise: dict[str, NonNegativeFloat] = {}  # noqa: RUF012
    """The largest noise on each named observation term, in the term's unit. It is multiplied by `noise_scale`."""
    noise_scale: _Size = (1.0, 1.0)
    friction: _Factor = (1.0, 1.0)
    """A factor on every surface's sliding friction."""
    mass: _Factor = (1.0, 1.0)
    """A factor on every link's mass and inertia."""
    payload: _Range = (0.0, 0.0)
    """The mass that is added to the anchor body, in kg."""
    com_shift: NonNegativeFloat = 0.0
    """The largest shift of the anchor body's centre of mass on each axis, in m."""
    motor_strength: _Factor = (1.0, 1.0)
    """A factor on every servo's stiffness and damping."""
    action_delay: _Delay = (0.0, 0.0)
    """The delay of the servos' targets in seconds, which is rounded to physics steps."""

    @property
    def varies(self) -> bool:
        return self._changes(*Ranges.model_fields)

    @property
    def changes_model(self) -> bool:
        return self._changes("friction", "mass", "payload", "com_shift", "motor_strength")

    def _changes(self, *fields: str) -> bool:
        return any(getattr(self, field) != Ranges.model_fields[field].default for field in fields)


class Variations(Ranges):
    """The ranges from which training episodes draw their conditions, and the episodes' length."""

    episode_seconds: PositiveFloat | None = None
    """The longest episode, in seconds. None: an episode ends only with its clip or a fall."""


TRAINING_RANGES: dict[str, Any] = {
    "start_joint_pos": 0.05,
    "start_velocity": 0.2,
    "push_velocity": 0.3,
    "sensor_noise": {"base_lin_vel": 0.05, "base_ang_vel": 0.1, "joint_pos": 0.01, "joint_vel": 0.3},
    "friction": (0.8, 1.6),
    "payload": (-0.5, 1.0),
    "com_shift": 0.02,
    "motor_strength": (0.9, 1.1),
}


def _drawn_sizes(widening: float) -> dict[str, tuple[float, float]]:
    """Returns ranges from zero to `widening` times the training bounds, so that success can be plotted against each."""
    bounds = {name: TRAINING_RANGES[name] for name in ("start_joint_pos", "start_velocity", "push_velocity")}
    return {name: (0.0, widening * bound) for name, bound in (bounds | {"noise_scale": 1.0}).items()}


MODES: dict[str, dict[str, Any]] = {
    "nominal": {},
    "base_test": TRAINING_RANGES | _drawn_sizes(1),
    "execution": TRAINING_RANGES
    | _drawn_sizes(2)
    | {
        "friction": (0.5, 2.0),
        "mass": (0.9, 1.1),
        "payload": (-1.0, 3.0),
        "com_shift": 0.04,
        "motor_strength": (0.8, 1.2),
        "action_delay": (0.0, 0.02),
    },
}


class Mode(Ranges):
    """Named conditions for scored episodes. A string stands for a built-in mode, or for a YAML file of these keys."""

    built_in: ClassVar[dict[str, dict[str, Any]]] = MODES

    name: str = Field(pattern=r"^\w[\w.-]*$", max_length=100)

    @model_validator(mode="wrap")
    @classmethod
    def _from_name_or_file(cls, value: Any, validate: Any) -> Self:
        if isinstance(value, str) and value in cls.built_in:
            return validate({"name": value} | cls.built_in[value])
        if not isinstance(value, str | Path):
            return validate(value)
        file = user_path(value)
        if file.suffix.lower() not in (".yaml", ".yml"):
            raise ValueError(f"unknown mode {str(value)!r}; choose from {', '.join(cls.built_in)}, or give a YAML file")
        return cls.load(file, {"name": read_yaml(file, typed=False).get("name", file.stem)})

    @model_validator(mode="after")
    def _check_built_in_name(self) -> Self:
        known = self.built_in.get(self.name)
        if known is not None and dict(self) | {"name": "_"} != dict(type(self)(name="_", **known)):
            raise ValueError(f"the built-in mode {self.name!r} has other ranges; give yours a name of its own")
        return self


NOMINAL = Mode(name="nominal")
