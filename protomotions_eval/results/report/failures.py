"""Where in their clips, and at which bodies, episodes failed."""

from collections import Counter
from itertools import cycle
from typing import Any

import numpy as np

_BINS = 20
_COLOURS = (1, 3, 4, 5, 0)  # Of the style sheet's, all but the green.
# Where the figure has the part that a word in a body's name stands for: sideways from its middle, and downwards.
_PARTS = {
    "head": (0, 18),
    "shoulder": (27, 48),
    "elbow": (37, 80),
    "wrist": (43, 110),
    "hand": (43, 110),
    "torso": (0, 62),
    "waist": (0, 88),
    "pelvis": (0, 102),
    "hip": (14, 112),
    "knee": (16, 154),
    "ankle": (17, 196),
    "foot": (17, 196),
}


def failure_charts(columns: dict[str, np.ndarray]) -> dict[str, Any] | None:
    failed = ~columns["success"]
    if not failed.any():
        return None
    reasons, progress = columns["failure"][failed], columns["progress"][failed].clip(0, 1)
    stacks, top = [], np.zeros(_BINS, int)
    for colour, (reason, count) in zip(cycle(_COLOURS), Counter(reasons.tolist()).most_common()):
        bottom, top = top, top + np.histogram(progress[reasons == reason], _BINS, (0, 1))[0]
        bars = list(zip(bottom.tolist(), top.tolist(), strict=True))
        stacks.append({"reason": reason, "count": count, "colour": colour, "bars": bars})
    bodies = Counter(filter(None, columns["failure_body"][failed].tolist()))
    return {
        "count": len(reasons),
        "stacks": stacks,
        "tallest": int(top.max()),
        "bodies": bodies.most_common(),
        "spots": _spots(bodies),
    }


def _spots(bodies: Counter[str]) -> list[tuple[int, int, float]]:
    """(x, y, share of the largest) on a figure that faces the reader. Empty unless it has a place for every body."""
    spots: Counter[tuple[int, int]] = Counter()
    for body, count in bodies.items():
        name = body.lower()
        x, y = next((place for word, place in _PARTS.items() if word in name), (None, 0))
        side = ("left" in name) - ("right" in name)
        if x is None or (x and not side):
            return []
        spots[side * x, y] += count
    return [(x, y, count / max(spots.values())) for (x, y), count in spots.most_common()]
