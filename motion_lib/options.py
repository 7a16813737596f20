"""What the user says about clip files, with flags or in a list."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveFloat

from motion_lib.selection import Selection
from motion_lib.skeleton import JointOrder, Skeleton

QuatOrder = Literal["xyzw", "wxyz"]


class Stated(BaseModel):
    """How to read a file. None: nothing is said."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    fps: PositiveFloat | None = None
    """The frame rate, unless the file stores one."""
    quat_order: QuatOrder | None = None
    joint_order: JointOrder | None = None
    """The order of joints, unless the file names them."""
    trim_start: NonNegativeInt | None = None
    """Frames to drop, at the file's own rate. None: those of a glitch at the start, if there is one."""
    trim_end: NonNegativeInt | None = None
    frame_per_step: bool | None = None
    """Whether to play one frame a control step, whatever the file's rate."""

    def said(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def over(self, other: "Stated") -> Self:
        """These settings, with the other's where they say nothing."""
        return self.model_copy(update=other.said() | self.said())


class Entry(Stated):
    """What a list says about one file. Its orders are taken at their word, whatever the data suggests."""

    name: str | None = None
    """The clip's name in results. None: the file's stem."""
    clip: str | None = None
    """The one clip to take from a library file. None: all of them."""
    weight: NonNegativeFloat | None = None
    """The initial sampling weight, times the one that a library file stores. None: 1."""


@dataclass(frozen=True)
class Source:
    """A file to read, a SONIC folder or a LeRobot dataset."""

    path: Path
    entry: Entry = field(default_factory=Entry)
    defaults: Stated = field(default_factory=Stated)
    """From flags and the top of a manifest. They meet many files, so they only fill in what a file leaves open."""
    is_named: bool = True
    """False for what a folder or a pattern turned up, which need not be a clip."""
    is_passed_over: bool = False
    """True for a copy or a rollout of clips that a folder or a pattern turned up. It is reported and not read."""

    @property
    def stated(self) -> Entry:
        return self.entry.over(self.defaults)


@dataclass(frozen=True)
class ReadOptions:
    skeleton: Skeleton
    control_fps: float
    fuller_skeleton: Skeleton | None = None
    """A robot with all of the skeleton's joints and more. Its clips are read by dropping the others."""
    selection: Selection = field(default_factory=Selection)

    @property
    def skeletons(self) -> list[Skeleton]:
        """The robots whose clips can be read."""
        fuller = self.fuller_skeleton
        if fuller is not None and set(fuller.joint_names) > set(self.skeleton.joint_names):
            return [fuller, self.skeleton]
        return [self.skeleton]
