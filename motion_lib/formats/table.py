"""Rows of numbers, as scripts and spreadsheets save them."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from motion_lib.errors import InputError
from motion_lib.formats.recording import bare, check_size
from motion_lib.skeleton import ROOT_QPOS

_PADDING = ' \t,;"'
_COUNTER_LABELS = (
    "",
    "unnamed0",
    "index",
    "frame",
    "frames",
    "frameid",
    "frameindex",
    "step",
    "t",
    "time",
    "timestamp",
)
_MIN_COLUMNS = 3


def read_table(path: Path, widths: Collection[int] = ()) -> tuple[list[str], np.ndarray]:
    """The column labels (none, or one for each) and the numbers [rows, columns], less a leading counter or clock.

    Args:
        widths: The numbers of columns that the caller expects, by which a counter without a label is known.
    """
    check_size(path)
    text = path.read_text(encoding="utf-8-sig")
    lines = [(number, line) for number, line in enumerate(text.splitlines(), start=1) if line.strip(_PADDING)]
    first = next((i for i, (_, line) in enumerate(lines) if _is_row(line)), None)
    if first is None:
        raise InputError("it has no rows of numbers; expected one row a frame")
    body = {number: line for number, line in lines[first:] if not _is_comment(line)}
    separator = _separator(lines[first][1])
    plain = [_plain(line, separator) for line in body.values()]
    try:
        rows = np.loadtxt(plain, delimiter=separator, comments=None, ndmin=2)
    except ValueError:
        raise InputError(_first_bad_line(body, separator)) from None

    # NumPy writes a header as a comment, and a row of units may follow a header.
    above = (_fields(line.lstrip("# ")) for _, line in lines[:first])
    header = max((it for it in above if len(it) == rows.shape[1]), key=lambda it: len(set(it)), default=[])
    if header and bare(header[0]) in _COUNTER_LABELS and rows.shape[1] > _MIN_COLUMNS:
        if not _is_even(rows[:, 0]):
            raise InputError("its first column does not rise in even steps; save every frame once, in order")
        return header[1:], rows[:, 1:]
    if rows.shape[1] - 1 in widths and rows.shape[1] not in widths and _is_even(rows[:, 0]):
        return header[1:], rows[:, 1:]
    return header, rows


def _is_row(line: str) -> bool:
    fields = _fields(line)
    # pandas writes the column numbers as a header when columns have no names.
    labels = [field for field in fields if field]
    if _is_comment(line) or labels == [str(column) for column in range(len(labels))]:
        return False
    return sum(map(_is_number, fields)) >= max(_MIN_COLUMNS, len(fields) / 2)


def _is_comment(line: str) -> bool:
    """A row that starts with a spreadsheet's #N/A is a broken frame, which must not vanish."""
    return line.startswith("#") and sum(map(_is_number, _fields(line))) < ROOT_QPOS


def _is_even(column: np.ndarray) -> bool:
    """Loosely, because clocks are rounded and jitter. A missing frame doubles a step."""
    if not np.isfinite(column).all():
        return False
    steps = np.diff(column)
    return not len(steps) or bool((np.abs(steps - np.median(steps)) < 0.5 * np.median(steps)).all())


def _separator(line: str) -> str | None:
    return next((mark for mark in ";\t|," if mark in line), None)


def _plain(line: str, separator: str | None) -> str:
    """The line without quotes, a trailing separator or decimal commas."""
    line = line.replace('"', "").rstrip(_PADDING)
    return line if separator == "," else line.replace(",", ".")


def _fields(line: str) -> list[str]:
    separator = _separator(line)
    return [field.strip() for field in _plain(line, separator).split(separator)]


def _is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _first_bad_line(lines: dict[int, str], separator: str | None) -> str:
    rows = ((number, _plain(line, separator).split(separator)) for number, line in lines.items())
    first = next(iter(lines))
    width = len(_fields(lines[first]))
    for number, fields in rows:
        if len(fields) != width:
            return f"line {number} has {len(fields)} columns and line {first} has {width}; complete or remove the line"
        for column, field in enumerate(fields, start=1):
            if not _is_number(field):
                return f"line {number}, column {column} holds {field.strip()[:20]!r}; write a number there"
    return "its numbers cannot be read; write them as plain decimals"
