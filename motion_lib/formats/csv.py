"""Reads CSV clips, which have a row per frame: root position (3), root rotation and joint angles."""

import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from motion_lib.errors import InputError
from motion_lib.formats.recording import Recording, bare, quaternions
from motion_lib.formats.table import Table, in_numbered_order, joint_columns, names_other_quantity, read_table, words
from motion_lib.options import ReadOptions
from motion_lib.skeleton import ROOT_QPOS

_BONES_SEED_ROOT = [f"root{kind}{axis}" for kind in ("translate", "rotate") for axis in "xyz"]
_METRES_PER_CENTIMETRE = 0.01
_MIN_BONES_SEED_HEIGHT = 3.0  # cm. A pelvis that never rises above this is in metres.
_MIN_Y_UP_HEIGHT = 50.0  # cm
_ROOT = "(world)?(root|base|floatingbase|pelvis|body)?(link)?(world)?"
_POSITION = _ROOT + "(p|pos|position|t|trans|translation)?(w|world)?"
_QUAT = _ROOT + "(rot|ori|orientation)?(q|quat|quaternion|rot|rotation|ori|orientation)(w|world)?"
_POSITION_LABELS = [re.compile(f"{_POSITION}{axis}(m|world)?") for axis in "xyz"]
_QUAT_LABELS = [re.compile(_QUAT + axis) for axis in "wxyz"]


def read(path: Path, options: ReadOptions) -> list[Recording]:
    widths = [ROOT_QPOS + len(skeleton.joint_names) for skeleton in options.skeletons]
    table = read_table(path, options.skeletons[0], widths)
    order = in_numbered_order(table.labels)
    header, rows = [table.labels[column] for column in order], table.rows[:, order] if order else table.rows
    labels, joints = [bare(label) for label in header], joint_columns(header, options.skeletons)
    if set(labels) >= set(_BONES_SEED_ROOT):
        return [_bones_seed(Table(header, rows, table.clock), options)]

    # Columns that the header does not identify are taken in the usual order: position, quaternion, joints.
    position, quat = _labelled(labels, _POSITION_LABELS), _labelled(labels, _QUAT_LABELS)
    labelled = {*position, *quat, *(() if joints is None else joints.claimed)}
    others = (column for column in range(rows.shape[1]) if column not in labelled)
    root = [*(position or islice(others, 3)), *(quat or islice(others, 4))]
    angles = list(others) if joints is None else joints.columns
    if len(root) + len(angles) not in widths:
        raise InputError(
            f"it has {rows.shape[1]} columns; expected {widths[-1]}: "
            f"root position (3), quaternion (4) and {widths[-1] - ROOT_QPOS} joint angles"
        )
    unnamed = [header[column] for column in root + angles if header and column not in labelled]
    if odd := [label for label in unnamed if names_other_quantity(words(label))]:
        raise InputError(
            f"its column {odd[0][:60]!r} is where a position or an angle is expected; label those, or remove it"
        )
    joint_pos = rows[:, angles] if joints is None else joints.angles(rows)
    recording = Recording("CSV", rows[:, root[:3]], rows[:, root[3:]], joint_pos, clock=table.clock)
    return [replace(recording, quat_order="wxyz" if quat else None, joint_names=joints.names if joints else None)]


def _bones_seed(table: Table, options: ReadOptions) -> Recording:
    """Reads BONES-SEED's layout: centimetres, degrees, and root angles about the fixed x, then y, then z axis."""
    header, rows, clock = table
    labels, joints = [bare(label) for label in header], joint_columns(header, options.skeletons)
    root_pos, angles = np.hsplit(rows[:, [labels.index(label) for label in _BONES_SEED_ROOT]], 2)
    # A root that has no height, or stays high along y, is refused later for its real cause.
    is_low = 0 < np.abs(root_pos[:, 2]).max() < _MIN_BONES_SEED_HEIGHT
    if is_low and not (root_pos[:, 1].min() > _MIN_Y_UP_HEIGHT):
        raise InputError(
            "it has BONES-SEED's header, but its root is too low for centimetres; convert to cm and degrees"
        )
    others = [column for column, label in enumerate(labels) if label not in _BONES_SEED_ROOT]
    return Recording(
        "BONES-SEED CSV",
        root_pos * _METRES_PER_CENTIMETRE,
        quaternions(angles, lambda finite: Rotation.from_euler("xyz", finite, degrees=True)),
        np.deg2rad(rows[:, others if joints is None else joints.columns]),
        quat_order="xyzw",
        is_quat_order_certain=True,
        joint_order="mujoco",
        joint_names=joints.names if joints else None,
        clock=clock,
    )


def _labelled(labels: list[str], patterns: list[re.Pattern[str]]) -> list[int]:
    """Returns the column that matches each pattern, or no columns unless each has exactly one."""
    matches = [[column for column, label in enumerate(labels) if it.fullmatch(label)] for it in patterns]
    return [found[0] for found in matches] if all(len(found) == 1 for found in matches) else []
