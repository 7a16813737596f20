"""Conventions that files leave unsaid, proved from their data."""

from typing import Literal

import numpy as np
from scipy.spatial.transform import Rotation

from motion_lib.clip import root_rotation
from motion_lib.errors import InputError
from motion_lib.skeleton import ROOT_QPOS, Skeleton

QuatOrder = Literal["xyzw", "wxyz"]

_SAMPLED_FRAMES = 48
_ANKLE_HEIGHT = 0.035  # m, the lowest link of a robot that stands.
_SLIP_INTERVAL = 0.1  # s
_SLIP_WEIGHT = 0.2  # s, turns a speed into a distance.
_NOISE_FLOOR = 0.02  # m
# On 64 real clips the wrong quaternion order was at least 4 times less plausible, and on one-second
# windows of them it never won.
_DECISIVE_RATIO = 2.0
_MAX_LINK_MISMATCH = 0.03  # m. Other models of the G1 differ by 1 cm; a wrong joint order gives 39 cm.


def as_wxyz(rows: np.ndarray, order: QuatOrder) -> np.ndarray:
    """`qpos` from rows of position, quaternion in `order`, and joint angles."""
    qpos = rows.copy()
    if order == "xyzw":
        qpos[:, 3:ROOT_QPOS] = np.roll(rows[:, 3:ROOT_QPOS], 1, axis=1)
    return qpos


def prove_quat_order(rows: np.ndarray, fps: float, skeleton: Skeleton) -> QuatOrder:
    """The reading under which the lowest link rests on the floor, neither floating nor skating.

    Uprightness would not do: the wrong order can look upright, and a crawling clip does not.
    """
    gap = max(1, min(round(fps * _SLIP_INTERVAL), len(rows) - 1))
    first = _spread(len(rows) - gap)
    sample = rows[np.concatenate([first, first + gap])]
    offsets = skeleton.link_offsets(sample[:, ROOT_QPOS:])
    xyzw, wxyz = (_link_positions(as_wxyz(sample, order), offsets) for order in ("xyzw", "wxyz"))
    if _differ_only_in_heading(xyzw, wxyz):
        return "xyzw"
    ratio = _implausibility(wxyz, gap / fps) / _implausibility(xyzw, gap / fps)
    if max(ratio, 1 / ratio) < _DECISIVE_RATIO:
        raise InputError(
            "its motion does not show whether the quaternions are xyzw or wxyz; "
            "pass --quat-order xyzw (Unitree, LAFAN1, G1 Moves) or --quat-order wxyz (Kimodo, MuJoCo)"
        )
    return "xyzw" if ratio > 1 else "wxyz"


def check_links_match_joints(qpos: np.ndarray, link_pos: np.ndarray, skeleton: Skeleton) -> None:
    """Refuses joint angles that do not lead to the file's own link positions [frames, links, 3]."""
    frames = _spread(len(qpos))
    expected = _link_positions(qpos[frames], skeleton.link_offsets(qpos[frames, ROOT_QPOS:]))
    # The median passes over the stale first and last frames that some converters leave.
    mismatch = np.median(np.linalg.norm(expected - link_pos[frames], axis=-1).mean(axis=1))
    if not mismatch <= _MAX_LINK_MISMATCH:
        raise InputError(
            f"its body positions lie {mismatch:.2f} m from where its joint angles put them; "
            "save joints and bodies in MuJoCo's order (not Isaac's) with wxyz quaternions"
        )


def _spread(frames: int) -> np.ndarray:
    return np.unique(np.linspace(0, frames - 1, _SAMPLED_FRAMES).astype(int))


def _link_positions(qpos: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return qpos[:, None, :3] + np.einsum("fij,flj->fli", root_rotation(qpos).as_matrix(), offsets)


def _implausibility(link_pos: np.ndarray, interval: float) -> float:
    """In metres. The second half of `link_pos` [2 * frames, links, 3] is the first half, `interval` s later."""
    before, after = np.split(link_pos, 2)
    lowest = np.arange(len(before)), before[..., 2].argmin(axis=1)
    floor_gap = np.abs(before[lowest][:, 2] - _ANKLE_HEIGHT).mean()
    slip = np.linalg.norm(after[lowest] - before[lowest], axis=1).mean() / interval
    return float(_NOISE_FLOOR + floor_gap + _SLIP_WEIGHT * slip)


def _differ_only_in_heading(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether both readings are one motion, as they are for a robot that stays upright on the spot."""
    first, second = ((link_pos - link_pos[0, 0]).reshape(-1, 3) for link_pos in (first, second))
    heading = np.angle(np.vdot(first[:, 0] + 1j * first[:, 1], second[:, 0] + 1j * second[:, 1]))
    return np.allclose(Rotation.from_rotvec([0, 0, heading]).apply(first), second, atol=1e-4)
