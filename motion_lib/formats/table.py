"""Rows of numbers, as scripts and spreadsheets save them."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from motion_lib.errors import InputError
from motion_lib.formats.labels import mentions_joint, words
from motion_lib.formats.recording import Clock, bare, check_size
from motion_lib.skeleton import ROOT_QPOS, Skeleton

_PADDING = ' \t,;"'
_COUNTER_LABEL = re.compile(r"|unnamed0|index|(frames?|step)(id|idx|index|no|num|number)?")
_TICKS_PER_SECOND = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e3),
    **dict.fromkeys(("us", "usec", "micros", "microseconds"), 1e6),
    **dict.fromkeys(("ns", "nsec", "nanos", "nanoseconds"), 1e9),
}
_TIME_LABEL = re.compile(rf"(t|(sim|frame|elapsed)?time(stamp)?|elapsed)?(in)?({'|'.join(_TICKS_PER_SECOND)})?")
_MIN_UNLABELLED_FPS = 4.0  # Times without a unit are in the coarsest one that gives at least this rate.
_MIN_COLUMNS = 3


class Table(NamedTuple):
    labels: list[str]
    """One for each column, or none."""
    rows: np.ndarray
    """[frames, columns], without the columns of frame numbers and times."""
    clock: Clock | None


def read_table(path: Path, skeleton: Skeleton, widths: Collection[int] = ()) -> Table:
    """Reads the numbers and their header.

    Args:
        skeleton: The robot whose joints a header may name.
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

    # NumPy writes a header as a comment.
    header = _header([_fields(line.lstrip("# ")) for _, line in lines[:first]], rows, skeleton)
    counters = _counters(header) if rows.shape[1] > _MIN_COLUMNS else {}
    if not counters and rows.shape[1] - 1 in widths and rows.shape[1] not in widths and _is_even(rows[:, 0]):
        counters = {0: None}
    clock = None
    for column, unit in counters.items():
        if not _is_even(rows[:, column]):
            raise InputError(f"column {column + 1} does not rise in even steps; save every frame once, in order")
        clock = clock or _clock(rows[:, column], unit)
    labels = [label for column, label in enumerate(header) if column not in counters]
    return Table(labels, np.delete(rows, list(counters), axis=1) if counters else rows, clock)


def _header(above: list[list[str]], rows: np.ndarray, skeleton: Skeleton) -> list[str]:
    """The labels among the lines above the rows, which may also be titles and units."""
    width = rows.shape[1]
    # A title may mention a joint or two. A line that mentions many says what the columns are, and must be used.
    mentions = [sum(mentions_joint(field, skeleton) for field in fields) for fields in above]
    if max(mentions, default=0) < len(skeleton.joint_names) / 2:
        return max((it for it in above if len(it) == width), key=lambda it: len(set(it)), default=[])
    header = max(zip(above, mentions, strict=True), key=lambda it: (len(it[0]) == width and it[1], it[1]))[0]
    if len(header) == width - 1 and _is_even(rows[:, 0]):  # R gives its column of row numbers no label.
        return ["", *header]
    if len(header) != width:
        raise InputError(f"its header has {len(header)} labels and its rows {width} columns; label each column once")
    return header


def _counters(header: list[str]) -> dict[int, str | None]:
    """The columns that count frames or time, each with its unit: "frame", "" for a time without one, or None."""
    counters: dict[int, str | None] = {}
    for column, label in enumerate(header):
        text = bare(label)
        if _COUNTER_LABEL.fullmatch(text):
            if column == len(counters):
                counters[column] = "frame" if text.startswith(("frame", "step")) else None
        elif _TIME_LABEL.fullmatch(text):
            units = (word for word in words(label.replace("\N{MICRO SIGN}", "u")) if word in _TICKS_PER_SECOND)
            counters[column] = next(units, "")
    return counters


def _clock(column: np.ndarray, unit: str | None) -> Clock | None:
    """The rate of an evenly rising column, with its unit as `_counters` gives it. None: it counts frames."""
    if len(column) < 2 or unit == "frame":
        return None
    span = float(column[-1] - column[0])
    step = span / (len(column) - 1)
    if unit:
        fps = _TICKS_PER_SECOND[unit] / step
    elif step == 1 or (unit is None and step > 1):
        return None
    else:
        rates = [ticks / step for ticks in _TICKS_PER_SECOND.values()]
        fps = next((rate for rate in rates if rate >= _MIN_UNLABELLED_FPS), rates[0])
    jitter = float(np.abs(column - np.linspace(column[0], column[-1], len(column))).max())
    uncertainty = fps * max(2 * jitter / span, 1e-6)
    return Clock(round(fps) if abs(fps - round(fps)) <= uncertainty else float(f"{fps:.6g}"), uncertainty)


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
