"""A row of a result, and whether a replay is the episode that it records."""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

Columns = Mapping[str, np.ndarray]

# Two episodes that succeed end on the same step whatever they did, so their mean errors are compared too. The
# tolerance lets through a row that a spreadsheet has shortened, and a policy that rounds by its place in the batch.
_COMPARED_METRICS = ("global_pos_error", "local_pos_error", "joint_error")
_TOLERANCE = 1e-3


class Row(NamedTuple):
    """The columns of `episodes.csv` that a video needs."""

    clip: str
    clip_sha256: str
    repeat: int
    failure: str
    failure_body: str
    steps: int
    capped: bool
    errors: tuple[float, ...]

    @classmethod
    def at(cls, columns: Columns, index: int) -> Self:
        errors = tuple(columns[name][index].item() for name in _COMPARED_METRICS)
        return cls(**{name: columns[name][index].item() for name in cls._fields if name != "errors"}, errors=errors)

    @property
    def last_step(self) -> int:
        """The step on which the primary rule failed, or else the last one."""
        return self.steps + bool(self.failure)

    @property
    def ending(self) -> str:
        return f"fails on step {self.last_step} ({self.failure})" if self.failure else f"lasts all {self.steps} steps"

    def difference(self, replayed: Self) -> str | None:
        """How a replay departs from this row. None: it is the same episode."""
        if (self.failure, self.steps) != (replayed.failure, replayed.steps):
            return f"the scored episode {self.ending}, but the replay {replayed.ending}"
        for name, own, other in zip(_COMPARED_METRICS, self.errors, replayed.errors, strict=True):
            if self.steps and not math.isclose(own, other, rel_tol=_TOLERANCE):
                return f"the scored episode has a mean {name} of {own:.5g}, but the replay has {other:.5g}"
        return None
