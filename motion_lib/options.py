"""The user's settings for clip files, from flags or a list: which clips to select and how to read them."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveFloat

from motion_lib import JointOrder, QuatOrder
from motion_lib.errors import InputError
from motion_lib.skeleton import Skeleton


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
    """The clips to keep. None: all."""
    exclude: Names | None = None

    def includes(self, *names: str) -> bool:
        """Returns whether to keep the clip that has these names."""
        return (self.only is None or any(name in self.only for name in names)) and not self.excludes(*names)

    def excludes(self, *names: str) -> bool:
        return self.exclude is not None and any(name in self.exclude for name in names)

    def needs(self, *names: str) -> bool:
        """Returns whether the clip has to be read, either to keep it or to exclude its duplicates with it."""
        return self.includes(*names) or self.excludes(*names)

    def check_against(self, names: Collection[str]) -> None:
        """Raises `InputError` for a name that matches no clip, since a misspelling would silently change the score."""
        for flag, given in (("--only", self.only), ("--exclude", self.exclude)):
            if given is not None and (missing := given.missing_from(names)):
                raise InputError(f"{flag}: no clip is named {missing[0]!r}; `inspect` lists the names")


def split(digests: Sequence[str], shares: Mapping[str, float], seed: int) -> dict[str, list[int]]:
    """Returns the indexes of the clips in each part. They depend only on the clips' content and the seed."""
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


class ReadSettings(BaseModel):
    """Settings for reading a file. A setting that is None was not given."""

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

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    def with_defaults(self, other: "ReadSettings") -> Self:
        """Returns these settings, with the other's in place of those that are None."""
        return self.model_copy(update=other.given() | self.given())


class Entry(ReadSettings):
    """A list's settings for one file. Its orders are trusted even where the data contradicts them."""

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
    defaults: ReadSettings = field(default_factory=ReadSettings)
    """The settings from flags and the top of a manifest. They apply only where a file stores no value of its own."""
    is_named: bool = True
    """False for a file that was found in a folder or by a pattern, and so need not be a clip."""
    is_passed_over: bool = False
    """True for packed copies and rollouts that were found in a folder or by a pattern. They are reported, not read."""

    @property
    def stated(self) -> Entry:
        return self.entry.with_defaults(self.defaults)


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
