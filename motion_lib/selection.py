"""Parts of a library: by name, by pattern, and by seeded split."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from motion_lib.errors import InputError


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
