"""A row per frame: root position (3), root quaternion (4) and joint angles."""

import re
from pathlib import Path

import numpy as np

from motion_lib.clip import Clip, check_frames
from motion_lib.conventions import as_wxyz, prove_quat_order
from motion_lib.errors import InputError
from motion_lib.formats.options import ReadOptions
from motion_lib.skeleton import ROOT_QPOS, Skeleton

_PADDING = ' \t,;"'


def read(path: Path, options: ReadOptions) -> Clip:
    skeleton = options.skeleton
    header, rows = _read_table(path, width=ROOT_QPOS + len(skeleton.joint_names))
    check_frames(rows)
    if options.fps is None:
        raise InputError("a CSV stores no frame rate; pass --fps (G1 Moves: 60, LAFAN1 and Kimodo: 30)")
    rows[:, ROOT_QPOS:] = rows[:, _joint_columns(header, skeleton)]
    order = options.quat_order or prove_quat_order(rows, options.fps, skeleton)
    return Clip(path.stem, as_wxyz(rows, order), options.fps, source=path)


def _read_table(path: Path, width: int) -> tuple[list[str], np.ndarray]:
    """The fields of the last line above the numbers, and the numbers [frames, width]."""
    lines = {
        number: line
        for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), start=1)
        if line.strip(_PADDING) and not line.startswith("#")
    }
    header: list[str] = []
    for number, line in list(lines.items()):
        separator = next((mark for mark in ";\t," if mark in line), None)
        fields = _fields(line, separator)
        # pandas and NumPy write the column numbers as a header when columns have no names.
        if fields != [str(column) for column in range(width)] and 2 * sum(map(_is_number, fields)) > width:
            break
        header = fields
        del lines[number]
    else:
        raise InputError(f"it has no rows of {width} numbers: root position (3), quaternion (4) and joint angles")

    try:
        rows = np.loadtxt([_plain(line, separator) for line in lines.values()], delimiter=separator, ndmin=2)
    except ValueError:
        rows = np.empty((0, 0))
    if rows.shape[1] != width:
        raise InputError(_first_bad_line(lines, separator, width))
    return header, rows


def _plain(line: str, separator: str | None) -> str:
    """The line without quotes, a trailing separator or decimal commas."""
    line = line.replace('"', "").rstrip(_PADDING)
    return line if separator == "," else line.replace(",", ".")


def _fields(line: str, separator: str | None) -> list[str]:
    return [field.strip() for field in _plain(line, separator).split(separator)]


def _is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _first_bad_line(lines: dict[int, str], separator: str | None, width: int) -> str:
    for number, line in lines.items():
        fields = _fields(line, separator)
        if len(fields) != width:
            return (
                f"line {number} has {len(fields)} columns; expected {width}: "
                f"root position (3), quaternion (4) and {width - ROOT_QPOS} joint angles"
            )
        for column, field in enumerate(fields, start=1):
            if not _is_number(field):
                return f"line {number}, column {column} holds {field[:20]!r}; write a number there"
    return "its numbers cannot be read; write them as plain decimals"


def _joint_columns(header: list[str], skeleton: Skeleton) -> list[int]:
    """Each joint's column: by name where the header names joints, else in the robot's order."""
    in_order = list(range(ROOT_QPOS, ROOT_QPOS + len(skeleton.joint_names)))
    if len(header) != in_order[-1] + 1:
        return in_order
    named = {_bare(header[column]): column for column in in_order}
    missing = [name for name in skeleton.joint_names if _bare(name) not in named]
    if len(missing) == len(in_order):
        return in_order
    if missing:
        raise InputError(f"its header names joints but not {missing[0]}; name all of them or none")
    return [named[_bare(name)] for name in skeleton.joint_names]


def _bare(name: str) -> str:
    return re.sub(r"joint|dof|[\W_]", "", name.lower())
