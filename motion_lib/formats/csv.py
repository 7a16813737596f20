"""A row per frame: root position (3), root rotation and joint angles."""

import re
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from motion_lib.errors import InputError
from motion_lib.formats.recording import Recording, bare, quaternions
from motion_lib.formats.table import read_table
from motion_lib.options import ReadOptions
from motion_lib.skeleton import ROOT_QPOS

_BONES_SEED_ROOT = [f"root{kind}{axis}" for kind in ("translate", "rotate") for axis in "xyz"]
_METRES_PER_CENTIMETRE = 0.01
_MIN_BONES_SEED_HEIGHT = 3.0  # cm. A pelvis that never rises above this is in metres.
_POSITION_LABEL = "(root|base|pelvis)?(p|pos|position|t|trans)?"
_QUAT_LABEL = "(root|base|pelvis)?(q|quat|rot|ori|orientation)"
_ROOT_LABELS = [*(_POSITION_LABEL + axis for axis in "xyz"), *(_QUAT_LABEL + axis for axis in "wxyz")]


def read(path: Path, options: ReadOptions) -> list[Recording]:
    widths = [ROOT_QPOS + len(skeleton.joint_names) for skeleton in options.skeletons]
    header, rows = read_table(path, widths)
    labels = [bare(label) for label in header]
    if set(labels) >= set(_BONES_SEED_ROOT):
        return [_bones_seed(labels, rows, options)]

    root = _root_columns(labels)
    if root is not None:
        columns = root + [column for column in range(len(labels)) if column not in root]
        labels, rows = [labels[column] for column in columns], rows[:, columns]
    names = _joint_names(labels[ROOT_QPOS:], options)
    if names is None and rows.shape[1] not in widths:
        raise InputError(
            f"it has {rows.shape[1]} columns; expected {widths[-1]}: "
            f"root position (3), quaternion (4) and {widths[-1] - ROOT_QPOS} joint angles"
        )
    root_pos, root_quat, joint_pos = np.hsplit(rows, [3, ROOT_QPOS])
    return [Recording("CSV", root_pos, root_quat, joint_pos, quat_order="wxyz" if root else None, joint_names=names)]


def _bones_seed(labels: list[str], rows: np.ndarray, options: ReadOptions) -> Recording:
    """Centimetres and degrees. The root's angles are about the fixed x, y and z axes, in that order."""
    root_pos, angles = np.hsplit(rows[:, [labels.index(label) for label in _BONES_SEED_ROOT]], 2)
    if np.abs(root_pos[:, 2]).max() < _MIN_BONES_SEED_HEIGHT:
        raise InputError(
            "it has BONES-SEED's header, but its root is too low for centimetres; convert to cm and degrees"
        )
    joints = [column for column, label in enumerate(labels) if label not in _BONES_SEED_ROOT]
    return Recording(
        "BONES-SEED CSV",
        root_pos * _METRES_PER_CENTIMETRE,
        quaternions(angles, lambda finite: Rotation.from_euler("xyz", finite, degrees=True)),
        np.deg2rad(rows[:, joints]),
        quat_order="xyzw",
        is_quat_order_certain=True,
        joint_order="mujoco",
        joint_names=_joint_names([labels[column] for column in joints], options),
    )


def _joint_names(labels: list[str], options: ReadOptions) -> tuple[str, ...] | None:
    """None for labels such as q0, q1."""
    names_a_joint = any(bare(name) in labels for name in options.skeleton.joint_names)
    return tuple(labels) if names_a_joint else None


def _root_columns(labels: list[str]) -> list[int] | None:
    """The columns of x, y, z and a wxyz quaternion, if the labels tell all seven."""
    matches = [[column for column, label in enumerate(labels) if re.fullmatch(it, label)] for it in _ROOT_LABELS]
    return [found[0] for found in matches] if all(len(found) == 1 for found in matches) else None
