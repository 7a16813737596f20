"""What stands around the robot, and how each episode sets it out. The robot starts at the origin and faces +x."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from motion_lib.errors import InputError
from protomotions_eval.tasks.modes import TaskMode

Vector = tuple[float, float, float]

PARKED = (0.0, 0.0, -3.0)
"""Where a prop stays that an episode does not use: under the floor."""


class Look(NamedTuple):
    shape: Literal["sphere", "box", "capsule", "cylinder", "ellipsoid"]
    size: tuple[float, ...]
    """MuJoCo's radii and half lengths, in metres."""
    colour: Vector


class Prop(NamedTuple):
    """A thing that stays where it is put."""

    looks: dict[str, Look]
    """By name. The first is the usual one, and a restyled episode draws one of the others."""
    solid: bool = False
    """Whether the robot collides with it, always in its first look."""


class Floor(NamedTuple):
    colour: Vector
    tile: float
    """Metres."""


_FLOORS = {
    "grey": Floor((0.62, 0.62, 0.64), 0.5),
    "wood": Floor((0.66, 0.5, 0.34), 0.2),
    "slate": Floor((0.4, 0.47, 0.58), 1.0),
}


@dataclass(frozen=True)
class Scene:
    props: dict[str, Prop]
    arrange: Callable[["Stage"], None]
    """Puts out the props of one episode."""
    floors: dict[str, Floor] = field(default_factory=_FLOORS.copy)
    """By name, like a prop's looks."""


def prop_index(names: Sequence[str], name: str) -> int:
    if name not in names:
        raise InputError(f"the scene has no prop {name!r}; choose from {', '.join(names)}")
    return names.index(name)


class Stage:
    """One episode's scene while it is being set out.

    A draw follows from the episode's seed and the draw's name alone, so it is the same quantile in every mode.

    Attributes:
        draws: What is logged as the episode's conditions.
        places, headings, looks: Of each prop, in the scene's order.
        floor: An index of the scene's floors.
    """

    def __init__(self, scene: Scene, mode: TaskMode, seed: int) -> None:
        self.mode = mode
        self._scene, self._seed = scene, seed
        self.draws: dict[str, float | str] = {}
        self.places: list[Sequence[float]] = [PARKED] * len(scene.props)
        self.headings, self.looks = [0.0] * len(scene.props), [0] * len(scene.props)
        self.floor = self._style("floor", list(scene.floors))
        scene.arrange(self)

    def quantile(self, name: str) -> float:
        """From 0 to 1, and not logged."""
        return int.from_bytes(hashlib.sha256(f"{self._seed}|{name}".encode()).digest()[:6]) / 2**48

    def uniform(self, name: str, low: float, high: float) -> float:
        """A logged draw from a placement range, which the mode may widen."""
        self.draws[name] = value = (low + high) / 2 + (self.quantile(name) - 0.5) * (high - low) * self.mode.spread
        return value

    def put(self, prop: str, position: Sequence[float], heading: float = 0.0) -> None:
        """Puts a prop's centre at x, y and z, turned about z."""
        index = prop_index(list(self._scene.props), prop)
        if len(position) != 3:
            raise InputError(f"the scene puts {prop} at {len(position)} coordinates; give x, y and z")
        self.places[index], self.headings[index] = position, heading
        self.looks[index] = self._style(prop, list(self._scene.props[prop].looks))

    def _style(self, thing: str, looks: list[str]) -> int:
        if not self.mode.restyle or len(looks) == 1:
            return 0
        index = 1 + int(self.quantile(f"{thing}_look") * (len(looks) - 1))
        self.draws[f"{thing}_look"] = looks[index]
        return index
