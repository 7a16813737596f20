"""Refuses clips that are not placed on a z-up floor. No policy can follow one, so its score would say nothing."""

from collections.abc import Sequence

import numpy as np

from motion_lib.clip import link_positions, spread_frames
from motion_lib.errors import InputError
from motion_lib.skeleton import ANKLE_HEIGHT, ROOT_QPOS, Skeleton

_MIN_ROOT_HEIGHT = 0.01  # m. The root of a robot that lies flat is several times as high.
_MIN_STANDING_HEIGHT = 0.3  # m, for the root.
_ON_FLOOR, _MAX_FLOOR_GAP = 0.04, 0.1  # m. A floor gap below the first is on the floor, and one over the second is not.
_BURIED = 0.3  # m under the floor.
_MIN_UPRIGHTNESS = 0.7  # The cosine of a tilt of 45 degrees.
_SAMPLE_FRAMES = 16


def check_has_root_position(root_pos: np.ndarray) -> None:
    if not root_pos.any():
        raise InputError("its root position is all zero; export it with the root's position in the world")


def check_placement(readings: Sequence[np.ndarray], skeleton: Skeleton, *, is_recentred: bool = False) -> None:
    """Refuses a motion that stands on the plane y = 0 and not on z = 0, or whose root has no height.

    Args:
        readings: The motion's `qpos` under each quaternion order that is still possible.
        is_recentred: Whether the motion was moved to start at x = y = 0, which has lost any height along y.
    """
    root_pos = readings[0][:, :3]
    check_has_root_position(root_pos)
    # A clip that starts near the origin is spared the kinematics.
    may_be_y_up = is_recentred or root_pos[:, 1].min() > _MIN_ROOT_HEIGHT
    if may_be_y_up and _is_y_up(readings, skeleton, is_recentred):
        raise InputError("its up axis is y, and z is expected; convert its root's poses to z up")
    if root_pos[:, 2].max() <= _MIN_ROOT_HEIGHT:
        raise InputError("its root never rises above the floor; export it with the root's height in the world, z up")


def may_be_misplaced(qpos: np.ndarray) -> np.ndarray:
    """For each first frame [clips, 7 + joints] of a recentred clip, whether `check_placement` could refuse the clip."""
    return (qpos[:, 2] <= _MIN_ROOT_HEIGHT) | (_up_along_y(qpos) > _MIN_UPRIGHTNESS)


def _is_y_up(readings: Sequence[np.ndarray], skeleton: Skeleton, is_recentred: bool) -> bool:
    frames = spread_frames(len(readings[0]), _SAMPLE_FRAMES)
    samples = [reading[frames] for reading in readings]
    _, root_y, root_z = samples[0][:, :3].T
    offsets = skeleton.link_offsets(samples[0][:, ROOT_QPOS:])
    _, lowest_y, lowest_z = np.array([link_positions(qpos, offsets).min(axis=1) for qpos in samples]).transpose(2, 0, 1)
    z_gap = min(map(_floor_gap, lowest_z))
    if z_gap < _ON_FLOOR:
        return False
    if is_recentred:
        is_off_floor = z_gap > _MAX_FLOOR_GAP or root_z.min() <= _MIN_ROOT_HEIGHT
        return bool(is_off_floor and np.median(_up_along_y(samples[0])) > _MIN_UPRIGHTNESS)
    # Some converters swap the position's axes and leave the rotation z-up, which buries the legs.
    swapped = [lowest - root_z + root_y for lowest in lowest_z if lowest.min() < -_BURIED]
    y_gap = min(map(_floor_gap, [*lowest_y, *swapped]))
    return bool(y_gap < min(_MAX_FLOOR_GAP, z_gap / 2) and np.median(root_y) > _MIN_STANDING_HEIGHT)


def _floor_gap(lowest: np.ndarray) -> float:
    """How far the lowest link's heights [frames] usually are from that of a robot that stands, in metres."""
    return float(np.median(np.abs(lowest - ANKLE_HEIGHT)))


def _up_along_y(qpos: np.ndarray) -> np.ndarray:
    """The world's y component of the root's own z axis, [frames]."""
    w, x, y, z = qpos[:, 3:ROOT_QPOS].T
    return 2 * (y * z - w * x)
