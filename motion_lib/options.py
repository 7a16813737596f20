"""What the user says about clip files, with flags or in a list: which to take and how to read them."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveFloat

from motion_lib.errors import InputError
from motion_lib.skeleton import JointOrder, Skeleton

QuatOrder = Literal["xyzw", "wxyz"]


@dataclass(frozen=True)
class Names:
    """Clip names, given exactly or by shell pattern."""

    exact: frozenset[str] = frozenset()
    patterns: tuple[str, ...] = ()

    def __contains__(self, name: str) -> bool:
        return name in self.exact or any(_matches(name, pattern) for pattern in self.patterns)

    def missing_from(self, names: Collection[str]) -> list[str]:
        unmatched = (pattern for pattern in self.patterns if not any(_matches(name, pattern) for name in names))
        return [*sorted(self.exact.difference(names)), *unmatched]


@dataclass(frozen=True)
class Selection:
    only: Names | None = None
    """None: every clip."""
    exclude: Names | None = None

    def admits(self, *names: str) -> bool:
        """Whether to keep the clip that goes by these names."""
        return (self.only is None or any(name in self.only for name in names)) and not self.excludes(*names)

    def excludes(self, *names: str) -> bool:
        return self.exclude is not None and any(name in self.exclude for name in names)

    def concerns(self, *names: str) -> bool:
        """Whether the clip has to be read: to be kept, or so that its duplicates can be left out with it."""
        return self.admits(*names) or self.excludes(*names)

    def check_against(self, names: Collection[str]) -> None:
        """A misspelt name would change the score without a word."""
        for flag, given in (("--only", self.only), ("--exclude", self.exclude)):
            if given is not None and (missing := given.missing_from(names)):
                raise InputError(f"{flag}: no clip is named {missing[0]!r}; `inspect` lists the names")


def split(digests: Sequence[str], shares: Mapping[str, float], seed: int) -> dict[str, list[int]]:
    """The indexes of the clips in each part. They depend on the clips' content and the seed, and on nothing else."""
    weights = np.array(list(shares.values()), float)
    if not len(weights) or not (np.isfinite(weights) & (weights > 0)).all():
        raise InputError("a split's shares must be positive numbers, as in train=0.8,test=0.2")
    shuffled = sorted(range(len(digests)), key=lambda i: hashlib.sha256(f"{seed}:{digests[i]}".encode()).digest())
    ends = np.round(weights.cumsum() / weights.sum() * len(digests)).astype(int)
    parts = {name: sorted(part.tolist()) for name, part in zip(shares, np.split(shuffled, ends[:-1]), strict=True)}
    if empty := [name for name, part in parts.items() if not part]:
        raise InputError(f"{len(digests)} clip(s) leave none for {empty[0]!r}; give it a larger share, or add clips")
    return parts


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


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
