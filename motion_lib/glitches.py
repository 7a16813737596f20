"""Jumps in a clip's first frames, which retargeters leave while their solver converges.

The robot starts with the reference's velocity, so such a jump would throw it whatever the policy does.
"""

from typing import NamedTuple

import numpy as np

from motion_lib.clip import Clip
from motion_lib.skeleton import ROOT_QPOS

_START_SECONDS = 0.1
_MIN_START_INTERVALS = 3
_FOLLOWING = 3  # The frame intervals after a jump from which the motion's own velocity is taken.
_MIN_RATIO = 2.0  # A jump is at least this many times the spread of the following velocities.
# Resampling spreads a jump between closer frames over a whole control step, so higher rates count as this one.
_MAX_RATE = 50.0
# A dance tracker fell from a false start velocity of 2.8 m/s and TWIST2 from one of 18 rad/s about the root. Real
# clips that start with 0.4 m/s, 4.6 rad/s about the root and 8.5 rad/s at a joint are followed without trouble.
_QUANTITIES = (
    ("the root's velocity", 1.5, "m/s"),
    ("the root's angular velocity", 6.0, "rad/s"),
    ("a joint's speed", 20.0, "rad/s"),
)
_LIMITS = np.array([limit for _, limit, _ in _QUANTITIES])


class StartGlitch(NamedTuple):
    frame: int
    """The first frame after the last jump."""
    what: str


def find_start_glitch(clip: Clip) -> StartGlitch | None:
    head = clip.qpos[: head_length(clip.fps)]
    jumps = start_jumps(head[None], np.array([len(head)]), clip.fps)[0]
    if not jumps.any():
        return None
    interval = int(np.flatnonzero(jumps.any(axis=1))[-1])
    quantity = int((jumps[interval] / _LIMITS).argmax())
    name, _, unit = _QUANTITIES[quantity]
    # A stored velocity is a central difference, so that of the frame after the jump still holds half of it.
    frame = interval + 1 + (clip.qvel is not None)
    return StartGlitch(frame, f"{name} jumps by {jumps[interval, quantity]:.1f} {unit}")


def head_length(fps: float) -> int:
    """The number of frames at a clip's start that `start_jumps` looks at."""
    return max(_MIN_START_INTERVALS, round(_START_SECONDS * fps)) + _FOLLOWING + 1


def start_jumps(heads: np.ndarray, lengths: np.ndarray, fps: float) -> np.ndarray:
    """By how much each interval's velocity differs from the motion that follows it, or 0 where that is no jump.

    Args:
        heads: [clips, frames, 7 + joints], the first rows of each clip's `qpos`.
        lengths: [clips], the frames that each clip has. Any rows after them are ignored.

    Returns:
        [clips, intervals, 3]: of the root's velocity (m/s), its angular velocity and the joints' speeds (rad/s).
    """
    quat = heads[..., 3:ROOT_QPOS]
    signs = np.where((quat[:, 1:] * quat[:, :-1]).sum(axis=-1, keepdims=True) < 0, -1, 1).cumprod(axis=1)
    # Between unit quaternions of one sign, twice the difference is about the angle turned.
    turns = 2 * np.diff(np.concatenate([quat[:, :1], quat[:, 1:] * signs], axis=1), axis=1)
    moves = np.diff(heads, axis=1)
    parts = (moves[..., :3], 2), (turns, 2), (moves[..., ROOT_QPOS:], np.inf)
    sizes = np.stack([_outliers(changes, norm) for changes, norm in parts], axis=-1)
    is_large = sizes * min(fps, _MAX_RATE) > _LIMITS
    is_inside = np.arange(sizes.shape[1]) + _FOLLOWING + 1 < lengths[:, None]
    return np.where(is_large & is_inside[..., None], sizes * fps, 0.0)


def _outliers(changes: np.ndarray, norm: float) -> np.ndarray:
    """How far each change [clips, intervals, width] is from the median of the next three, where they agree on it."""
    count = max(0, changes.shape[1] - _FOLLOWING)
    own, first, second, third = (changes[:, shift : shift + count] for shift in range(_FOLLOWING + 1))
    median = np.clip(third, np.minimum(first, second), np.maximum(first, second))
    distance, *spreads = (np.linalg.norm(it - median, norm, axis=-1) for it in (own, first, second, third))
    return np.where(distance > _MIN_RATIO * np.maximum.reduce(spreads), distance, 0.0)
