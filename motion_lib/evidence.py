"""Infers the quaternion order and the joint order from a clip's data, where its file does not state them."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from motion_lib import JointOrder, QuatOrder
from motion_lib.clip import link_positions, spread_frames
from motion_lib.skeleton import ANKLE_HEIGHT, ROOT_QPOS, Skeleton

QUAT_ORDERS: tuple[QuatOrder, ...] = ("xyzw", "wxyz")
_JOINT_ORDERS: tuple[JointOrder, ...] = ("mujoco", "isaac")
# On 64 real clips the wrong quaternion order was at least 4 times less plausible, and on one-second
# windows of them it never won.
_DECISIVE_RATIO = 2.0

_FLOOR_FRAMES = 48
_SLIP_INTERVAL = 0.1  # s
_SLIP_WEIGHT = 0.2  # s. It converts a slip speed to a distance.
_FLOOR_NOISE = 0.02  # m
_AT_REST = 0.3  # m. 75 real clips scored 0.03 to 0.28 when read in the right order.

MIN_BODIES = 4  # Fewer stored bodies than this are no evidence.
_BODY_FRAMES = 16
_BODY_NOISE = 1e-4  # m
_MAX_BODY_GAP = 0.03  # m. Other models of the G1 differ by 1 cm.

_LIMIT_NOISE = 0.002  # rad, summed over the joints of a mean frame.


class FloorEvidence(NamedTuple):
    order: QuatOrder | None
    """The more plausible order, or None if neither is clearly so."""
    is_strong: bool = False
    """Whether that order fits well enough to contradict the user or a format."""


class BodyEvidence(NamedTuple):
    """The orders that the stored body positions show. Each is None if the bodies fit both of its alternatives."""

    quat_order: QuatOrder | None
    joint_order: JointOrder | None


def as_wxyz(rows: np.ndarray, order: QuatOrder) -> np.ndarray:
    """Returns `qpos` from rows of position, quaternion in `order`, and joint angles."""
    qpos = rows.copy()
    if order == "xyzw":
        qpos[:, 3:ROOT_QPOS] = np.roll(rows[:, 3:ROOT_QPOS], 1, axis=1)
    return qpos


def joint_columns(skeleton: Skeleton, order: JointOrder) -> list[int]:
    """Returns the column of each of the robot's joints, among angles that are stored in `order`."""
    stored = skeleton.joints_in(order)
    return [stored.index(name) for name in skeleton.joint_names]


def infer_from_floor(rows: np.ndarray, fps: float, skeleton: Skeleton) -> FloorEvidence:
    """Returns the quaternion order under which the lowest link rests on the floor, neither floating nor skating.

    Uprightness is no evidence: a clip can be upright in the wrong order, and a crawling clip is not in either.
    """
    gap = max(1, min(round(fps * _SLIP_INTERVAL), len(rows) - 1))
    first = spread_frames(len(rows) - gap, _FLOOR_FRAMES)
    sample = rows[np.concatenate([first, first + gap])]
    offsets = skeleton.link_offsets(sample[:, ROOT_QPOS:])
    readings = [link_positions(as_wxyz(sample, order), offsets) for order in QUAT_ORDERS]
    if _differ_only_in_heading(*readings):
        return FloorEvidence("xyzw")
    scores = np.array([_implausibility(link_pos, gap / fps) for link_pos in readings])
    if not _is_decisive(scores):
        return FloorEvidence(None)
    return FloorEvidence(QUAT_ORDERS[scores.argmin()], bool(scores.min() < _AT_REST))


def infer_from_bodies(
    rows: np.ndarray, body_pos: np.ndarray, in_root_frame: bool, skeleton: Skeleton
) -> BodyEvidence | None:
    """Returns the orders under which kinematics give the stored positions [frames, bodies, 3], or None if none do."""
    frames = spread_frames(len(rows), _BODY_FRAMES)
    sample, stored = rows[frames], body_pos[frames].astype(np.float64)
    gaps = np.empty((len(QUAT_ORDERS), len(_JOINT_ORDERS), len(frames)))
    for j, joint_order in enumerate(_JOINT_ORDERS):
        offsets = skeleton.link_offsets(sample[:, ROOT_QPOS:][:, joint_columns(skeleton, joint_order)])
        for q, quat_order in enumerate(QUAT_ORDERS):
            links = offsets if in_root_frame else link_positions(as_wxyz(sample, quat_order), offsets)
            gaps[q, j] = _gaps(links, stored)
    # Some converters leave stale bodies in the first and last frames, so frames that fit no order are ignored.
    fits = gaps.min(axis=(0, 1)) <= _MAX_BODY_GAP
    if fits.mean() < 0.25:
        return None
    scores = gaps[..., fits].mean(axis=-1) + _BODY_NOISE
    by_quat, by_joints = scores.min(axis=1), scores.min(axis=0)
    return BodyEvidence(
        QUAT_ORDERS[by_quat.argmin()] if _is_decisive(by_quat) else None,
        _JOINT_ORDERS[by_joints.argmin()] if _is_decisive(by_joints) else None,
    )


def order_within_limits(joint_pos: np.ndarray, skeleton: Skeleton) -> JointOrder | None:
    """Returns the only joint order that keeps the angles in range, or None. A defective clip can mislead this check."""
    excess = np.array([skeleton.past_limits(joint_pos[:, joint_columns(skeleton, it)]).sum() for it in _JOINT_ORDERS])
    scores = excess / len(joint_pos) + _LIMIT_NOISE
    return _JOINT_ORDERS[scores.argmin()] if _is_decisive(scores) else None


def _is_decisive(scores: np.ndarray) -> bool:
    return bool(scores.max() >= _DECISIVE_RATIO * scores.min())


def _gaps(links: np.ndarray, bodies: np.ndarray) -> np.ndarray:
    """Returns the distance in metres between two sets of points [frames, points, 3], for each frame.

    Each point of the smaller set is paired with its nearest, so a file may list its bodies in any order, leave some
    out and add its own. The worst tenth of the pairs is ignored, for files that both omit and add bodies.
    """
    fewer, more = sorted((links, bodies), key=lambda points: points.shape[1])
    with np.errstate(all="ignore"):
        squared = sum((fewer[:, :, None, axis] - more[:, None, :, axis]) ** 2 for axis in range(3))
    nearest = np.sqrt(np.fmin.reduce(squared, axis=2, initial=np.inf))
    return np.sort(nearest, axis=1)[:, -1 - nearest.shape[1] // 10]


def _implausibility(link_pos: np.ndarray, interval: float) -> float:
    """Scores floating and slipping in metres. The second half of `link_pos` is the first half, `interval` s later."""
    before, after = np.split(link_pos, 2)
    lowest = np.arange(len(before)), before[..., 2].argmin(axis=1)
    floor_gap = np.abs(before[lowest][:, 2] - ANKLE_HEIGHT).mean()
    slip = np.linalg.norm(after[lowest] - before[lowest], axis=1).mean() / interval
    return float(_FLOOR_NOISE + floor_gap + _SLIP_WEIGHT * slip)


def _differ_only_in_heading(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether two motions are equal apart from heading, as when a robot stays upright on the spot."""
    first, second = ((link_pos - link_pos[0, 0]).reshape(-1, 3) for link_pos in (first, second))
    heading = np.angle(np.vdot(first[:, 0] + 1j * first[:, 1], second[:, 0] + 1j * second[:, 1]))
    return np.allclose(Rotation.from_rotvec([0, 0, heading]).apply(first), second, atol=1e-4)
