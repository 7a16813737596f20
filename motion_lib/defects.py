"""Finds defects of a clip that a score would otherwise count against the policy."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from motion_lib.clip import Clip, link_positions, root_rotation, spread_frames
from motion_lib.errors import InputError
from motion_lib.skeleton import ANKLE_HEIGHT, ROOT_QPOS, Skeleton

_START_SECONDS = 0.1
_MIN_START_INTERVALS = 3
_FOLLOWING = 3  # The number of frame intervals after a jump that give the motion's true velocity.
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

_MIN_ROOT_HEIGHT = 0.01  # m. The root of a robot that lies flat is several times as high.
_MIN_STANDING_HEIGHT = 0.3  # m, for the root.
_ON_FLOOR, _MAX_FLOOR_GAP = 0.04, 0.1  # m. A clip is on the floor below the first gap, and off it above the second.
_BURIED = 0.3  # m under the floor.
_MIN_UPRIGHTNESS = 0.7  # The cosine of a tilt of 45 degrees.
_SAMPLE_FRAMES = 16

_SUDDEN_SPEED = 6.0  # m/s
_SUDDEN_TURN = 12.0  # rad/s
_LIMIT_SLACK = 0.05  # rad
_MAX_JOINT_SPEED = 37.0  # rad/s, the G1's fastest motor.
_MAX_DEPTH = 0.01  # m, for a link's origin. An ankle that deep has its sole 4.5 cm under.
_MAX_CLEARANCE = 0.1  # m, for the lowest origin. An ankle that high has its sole 6.5 cm up.
_FLOOR_INTERVAL = 0.1  # s. Kinematics on every frame would take longer than reading the file.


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
    """Returns the number of frames at a clip's start that `start_jumps` looks at."""
    return max(_MIN_START_INTERVALS, round(_START_SECONDS * fps)) + _FOLLOWING + 1


def start_jumps(heads: np.ndarray, lengths: np.ndarray, fps: float) -> np.ndarray:
    """Returns how far each frame interval's velocity is from that of the next ones, or 0 where it is no jump.

    Args:
        heads: [clips, frames, 7 + joints], the first rows of each clip's `qpos`.
        lengths: [clips], the frames that each clip has. Any rows after them are ignored.

    Returns:
        [clips, intervals, 3]: the jumps in root velocity (m/s), root angular velocity and joint speed (rad/s).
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
    """Returns each change's distance from the median of the next three, or 0 unless it far exceeds their spread."""
    count = max(0, changes.shape[1] - _FOLLOWING)
    own, first, second, third = (changes[:, shift : shift + count] for shift in range(_FOLLOWING + 1))
    median = np.clip(third, np.minimum(first, second), np.maximum(first, second))
    distance, *spreads = (np.linalg.norm(it - median, norm, axis=-1) for it in (own, first, second, third))
    return np.where(distance > _MIN_RATIO * np.maximum.reduce(spreads), distance, 0.0)


def check_has_root_position(root_pos: np.ndarray) -> None:
    if not root_pos.any():
        raise InputError("its root position is all zero; export it with the root's position in the world")


def check_placement(readings: Sequence[np.ndarray], skeleton: Skeleton, *, is_recentred: bool = False) -> None:
    """Raises `InputError` for a motion that stands on the plane y = 0 and not on z = 0, or whose root has no height.

    Args:
        readings: The motion's `qpos` under each quaternion order that is still possible.
        is_recentred: Whether the motion was moved to start at x = y = 0, which has lost any height along y.
    """
    root_pos = readings[0][:, :3]
    check_has_root_position(root_pos)
    # A y-up root always has a positive y, so other clips skip the kinematics.
    may_be_y_up = is_recentred or root_pos[:, 1].min() > _MIN_ROOT_HEIGHT
    if may_be_y_up and _is_y_up(readings, skeleton, is_recentred):
        raise InputError("its up axis is y, and z is expected; convert its root's poses to z up")
    if root_pos[:, 2].max() <= _MIN_ROOT_HEIGHT:
        raise InputError("its root never rises above the floor; export it with the root's height in the world, z up")


def may_be_misplaced(qpos: np.ndarray) -> np.ndarray:
    """Returns whether `check_placement` could refuse each recentred clip, from its first frame [clips, 7 + joints]."""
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
    """Returns the median distance in metres of the lowest link's heights [frames] from a standing robot's."""
    return float(np.median(np.abs(lowest - ANKLE_HEIGHT)))


def _up_along_y(qpos: np.ndarray) -> np.ndarray:
    """Returns the world's y component of the root's own z axis, [frames]."""
    w, x, y, z = qpos[:, 3:ROOT_QPOS].T
    return 2 * (y * z - w * x)


class Defect(NamedTuple):
    kind: str
    """One of start_glitch, teleport, joint_limit, joint_speed, under_floor and floating."""
    detail: str


def without_start_glitch(clip: Clip, skeleton: Skeleton, trim_start: int | None) -> tuple[Clip, tuple[Defect, ...]]:
    """Returns the clip without the frames of a glitch at its start, and the clip's defects.

    Args:
        trim_start: The frames that the user already trimmed. If given, a glitch is reported but not dropped.
    """
    glitch, first_frame = find_start_glitch(clip), trim_start or 0
    if glitch is None:
        return clip, find_defects(clip, skeleton, first_frame)
    detail = f"{glitch.what} before frame {first_frame + glitch.frame}"
    if trim_start is None:
        first_frame, detail = glitch.frame, f"{detail}, so the clip is played from that frame"
        clip = replace(clip.window(first_frame, len(clip.qpos)), name=clip.name, source=clip.source)
    return clip, (Defect("start_glitch", detail), *find_defects(clip, skeleton, first_frame))


def find_defects(clip: Clip, skeleton: Skeleton, first_frame: int = 0) -> tuple[Defect, ...]:
    """Returns the worst defect of each kind, with frames numbered from `first_frame`, as in the file."""
    found = (*_root_defects(clip), *_joint_defects(clip, skeleton), *_floor_defects(clip, skeleton))
    return tuple(Defect(kind, f"{what} at frame {first_frame + frame}") for kind, what, frame in found)


def _root_defects(clip: Clip) -> Iterator[tuple[str, str, int]]:
    quat = root_rotation(clip.qpos).as_quat()
    moves = np.linalg.norm(np.diff(clip.qpos[:, :3], axis=0), axis=1)
    turns = 2 * np.arccos(np.abs((quat[1:] * quat[:-1]).sum(axis=1)).clip(max=1))
    for steps, speed, unit in ((moves, _SUDDEN_SPEED, "m"), (turns, _SUDDEN_TURN, "rad")):
        # A sprint or a flip is fast for many frames in a row, whereas a teleport is much faster than an adjacent frame.
        padded = np.pad(steps, 1, mode="reflect")
        jumps = steps * ((steps * clip.fps > speed) & (steps > 2 * np.minimum(padded[:-2], padded[2:])))
        if jumps.any():
            yield "teleport", f"the root jumps {jumps.max():.2f} {unit}", int(jumps.argmax()) + 1
            return


def _joint_defects(clip: Clip, skeleton: Skeleton) -> Iterator[tuple[str, str, int]]:
    joint_pos = clip.qpos[:, ROOT_QPOS:]
    speeds = np.abs(np.diff(joint_pos, axis=0, prepend=joint_pos[:1])) * clip.fps
    for kind, values, limit, what in (
        ("joint_limit", skeleton.past_limits(joint_pos), _LIMIT_SLACK, "{} is {:.2f} rad past its limit"),
        ("joint_speed", speeds, _MAX_JOINT_SPEED, "{} turns at {:.0f} rad/s"),
    ):
        frame, joint = divmod(int(values.argmax()), values.shape[1])
        if values[frame, joint] > limit:
            yield kind, what.format(skeleton.joint_names[joint], values[frame, joint]), frame


def _floor_defects(clip: Clip, skeleton: Skeleton) -> Iterator[tuple[str, str, int]]:
    stride = max(1, round(clip.fps * _FLOOR_INTERVAL))
    sample = clip.qpos[::stride]
    heights = link_positions(sample, skeleton.link_offsets(sample[:, ROOT_QPOS:]))[..., 2]
    row, link = divmod(int(heights.argmin()), heights.shape[1])
    lowest, name = heights[row, link], skeleton.link_names[link]
    if lowest < -_MAX_DEPTH:
        yield "under_floor", f"{name} is {-lowest:.2f} m under the floor", row * stride
    elif lowest > _MAX_CLEARANCE:
        yield "floating", f"it comes no nearer to the floor than {lowest:.2f} m,", row * stride
