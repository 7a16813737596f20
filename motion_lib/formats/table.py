"""Reads tables of numbers from text files, and matches their column labels to joints."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from motion_lib.errors import InputError
from motion_lib.formats.recording import Clock, bare, check_size
from motion_lib.skeleton import ROOT_QPOS, Skeleton

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_SHORT_SIDES = {"l": "left", "r": "right"}
_FILLERS = {"joint", "joints", "dof"}
_DEGREES = {"deg", "degree", "degrees"}
_ANGLE_WORDS = {"q", "qpos", "pos", "position", "positions", "angle", "angles", "rad", "radian", "radians", *_DEGREES}
_OTHER_QUANTITY = re.compile(
    r"[qj]?vel|vels|velocit.*|speeds?|rates?|v|omega|d|d+q|qd+|q?d?dot|s|sec|rpm|q?acc|accel.*|jerk"
    r"|tau|torques?|trq|efforts?|forces?|qfrc|nm|kp|kd|stiffness|damping|temp|temperature|actions?|err|errors?"
)
_DIRECTIONS = {"roll", "pitch", "yaw"}
_EXACT, _ANGLE, _UNKNOWN = range(3)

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


class JointColumns(NamedTuple):
    names: tuple[str, ...]
    columns: list[int]
    """The column of each joint's angle."""
    in_degrees: list[bool]
    claimed: frozenset[int]
    """Every column that names a joint, whatever quantity it holds."""

    def angles(self, rows: np.ndarray) -> np.ndarray:
        """Returns the joints' angles [frames, joints] in radians, from a table's rows."""
        return np.where(self.in_degrees, np.deg2rad(rows[:, self.columns]), rows[:, self.columns])


class _Candidate(NamedTuple):
    rank: int
    """_EXACT: the label is the joint's name. _ANGLE: its other words say it is an angle. _UNKNOWN: they do not."""
    column: int
    extra: tuple[str, ...]


@lru_cache(maxsize=1024)
def words(label: str) -> tuple[str, ...]:
    """Returns the lower-case words and numbers of a label, whichever separators or capitals set them apart."""
    return tuple(_SHORT_SIDES.get(word, word) for word in map(str.lower, _WORD.findall(label.replace("°", " deg "))))


def names_other_quantity(label_words: Sequence[str]) -> bool:
    """Returns whether these words stand for a velocity, a torque or the like, and so for no position or angle."""
    return any(_OTHER_QUANTITY.fullmatch(word) for word in label_words)


def mentions_joint(label: str, skeleton: Skeleton) -> bool:
    """Returns whether the label has a side or a body part from the joints' names, such as `left` or `knee`."""
    return _body_parts(skeleton.joint_names).search("_".join(words(label))) is not None


def joint_columns(labels: Sequence[str], skeletons: Sequence[Skeleton]) -> JointColumns | None:
    """Finds the angle columns of the first robot whose joints are all named. Returns None if no label names a joint.

    Raises:
        InputError: If the labels mention joints but do not identify one column for each.
    """
    return _joint_columns(tuple(labels), tuple(skeletons))


def in_numbered_order(labels: Sequence[str]) -> list[int]:
    """Returns a column order in which numbered labels, such as q0, q1, q10, q2, are sorted by their numbers."""
    order, series = list(range(len(labels))), defaultdict(list)
    for column, label in enumerate(labels):
        if numbered := re.fullmatch(r"(\D*)(\d{1,4})(\D*)", label):
            series[numbered[1], numbered[3]].append((int(numbered[2]), column))
    for members in series.values():
        for (_, place), (_, column) in zip(members, sorted(members), strict=True):
            order[place] = column
    return order


@lru_cache(maxsize=16)  # The files of one dataset share a header.
def _joint_columns(labels: tuple[str, ...], skeletons: tuple[Skeleton, ...]) -> JointColumns | None:
    candidates, claimed = defaultdict(list), set()
    for column, label in enumerate(labels):
        # The first robot has the joints of all others.
        if (found := _joint_in(label, skeletons[0].joint_names)) is not None:
            joint, extra = found
            claimed.add(column)
            if not names_other_quantity(extra):
                rank = _UNKNOWN if set(extra) - _ANGLE_WORDS else _ANGLE if extra else _EXACT
                candidates[joint].append(_Candidate(rank, column, extra))
    example = next((label for label in labels if mentions_joint(label, skeletons[0])), None)
    if not claimed and example is None:
        return None

    names = next((it for it in skeletons if candidates.keys() >= set(it.joint_names)), skeletons[-1]).joint_names
    if missing := [name for name in names if name not in candidates]:
        raise InputError(
            f"its header names joints, as in {(example or labels[min(claimed)])[:60]!r}, but no column for the angle "
            f"of {missing[0]}; label each angle with its joint's name"
        )
    chosen = [_best(name, candidates[name], labels) for name in names]
    # Unknown words are accepted only if every angle's label has them, as with a robot's name.
    unknown = [set(candidate.extra) - _ANGLE_WORDS for candidate in chosen]
    if odd := next((it for it, extra in zip(chosen, unknown, strict=True) if extra - min(unknown, key=len)), None):
        raise InputError(
            f"its header does not show that {labels[odd.column][:60]!r} is an angle; label all angles alike"
        )
    in_degrees = [not _DEGREES.isdisjoint(candidate.extra) for candidate in chosen]
    return JointColumns(names, [candidate.column for candidate in chosen], in_degrees, frozenset(claimed))


def _best(joint: str, candidates: list[_Candidate], labels: Sequence[str]) -> _Candidate:
    """Chooses the label with the fewest words besides the joint's name: `q_knee` over `q_des_knee`."""
    first, *others = sorted(candidates, key=lambda it: (it.rank, len(it.extra)))
    own = set(first.extra)
    if rivals := [it for it in others if it.rank == first.rank and not own < set(it.extra)]:
        both = " and ".join(repr(labels[it.column][:60]) for it in (first, rivals[0]))
        raise InputError(f"its header has both {both} for {joint}; keep one column of angles for each joint")
    return first


def _joint_in(label: str, joint_names: Sequence[str]) -> tuple[str, tuple[str, ...]] | None:
    """Returns the joint with the longest name in the label, and the label's other words apart from numbers."""
    label_words = words(label)
    text = " ".join(label_words)
    for joint, joint_words, in_one_piece in _patterns(tuple(joint_names)):
        if set(joint_words) <= set(label_words):
            extra = [word for word in label_words if word not in joint_words]
        elif in_one_piece.search(text):
            extra = in_one_piece.sub(" ", text, count=1).split()
        else:
            continue
        return joint, tuple(word for word in extra if word not in _FILLERS and not word.isdigit())
    return None


@lru_cache(maxsize=4)
def _patterns(joint_names: tuple[str, ...]) -> list[tuple[str, list[str], re.Pattern[str]]]:
    """Returns each joint with its name's words, and a pattern that finds them where a label runs them together."""
    split = {joint: [word for word in words(joint) if word not in _FILLERS] or [*words(joint)] for joint in joint_names}
    longest_first = sorted(split.items(), key=lambda item: -len("".join(item[1])))
    return [(joint, it, re.compile(" ?".join(it) + r"(?!\d)(joint)?(dof)?")) for joint, it in longest_first if it]


@lru_cache(maxsize=4)
def _body_parts(joint_names: tuple[str, ...]) -> re.Pattern[str]:
    parts = {word for joint in joint_names for word in words(joint) if len(word) > 2 and not word.isdigit()}
    return re.compile("|".join(sorted(parts - _FILLERS - _DIRECTIONS)) or "(?!)")


class Table(NamedTuple):
    labels: list[str]
    """A label for each column, or an empty list if there is no header."""
    rows: np.ndarray
    """[frames, columns], without the columns of frame numbers and times."""
    clock: Clock | None


def read_table(path: Path, skeleton: Skeleton, widths: Collection[int] = ()) -> Table:
    """Reads the numbers and their header.

    Args:
        skeleton: The robot whose joints a header may name.
        widths: The expected numbers of columns. One more column that rises evenly is taken for a frame counter.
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
    """Chooses the line of labels among the lines above the rows, which may also hold titles and units."""
    width = rows.shape[1]
    # A title may mention a joint or two, but a line that mentions half of them must be the header.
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
    """Maps each column of frame numbers or times to its unit: "frame", "" for a unitless time, None if unknown."""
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
    """Returns the rate of an evenly rising column, or None if it counts frames. `unit` is from `_counters`."""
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
    """Tells comments from rows that start with a spreadsheet's #N/A, which must be reported as broken frames."""
    return line.startswith("#") and sum(map(_is_number, _fields(line))) < ROOT_QPOS


def _is_even(column: np.ndarray) -> bool:
    """Returns whether a column rises in steps within 50% of the median, which allows jitter but no missing frame."""
    if not np.isfinite(column).all():
        return False
    steps = np.diff(column)
    return not len(steps) or bool((np.abs(steps - np.median(steps)) < 0.5 * np.median(steps)).all())


def _separator(line: str) -> str | None:
    return next((mark for mark in ";\t|," if mark in line), None)


def _plain(line: str, separator: str | None) -> str:
    """Returns the line without quotes, a trailing separator or decimal commas."""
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
