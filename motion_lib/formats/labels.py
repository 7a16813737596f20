"""What the labels in a table's header say about which column holds which joint's angle."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from motion_lib.errors import InputError
from motion_lib.skeleton import Skeleton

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


class JointColumns(NamedTuple):
    names: tuple[str, ...]
    columns: list[int]
    """The column of each joint's angle."""
    in_degrees: list[bool]
    claimed: frozenset[int]
    """Every column that names a joint, whatever quantity it holds."""

    def angles(self, rows: np.ndarray) -> np.ndarray:
        """The joints' angles [frames, joints] in radians, from a table's rows."""
        return np.where(self.in_degrees, np.deg2rad(rows[:, self.columns]), rows[:, self.columns])


class _Candidate(NamedTuple):
    rank: int
    """_EXACT: the label is the joint's name. _ANGLE: its other words say it is an angle. _UNKNOWN: they do not."""
    column: int
    extra: tuple[str, ...]


@lru_cache(maxsize=1024)
def words(label: str) -> tuple[str, ...]:
    """The lower-case words and numbers of a label, whichever separators or capitals set them apart."""
    return tuple(_SHORT_SIDES.get(word, word) for word in map(str.lower, _WORD.findall(label.replace("°", " deg "))))


def names_other_quantity(label_words: Sequence[str]) -> bool:
    """Whether these words stand for a velocity, a torque or the like, and so for no position or angle."""
    return any(_OTHER_QUANTITY.fullmatch(word) for word in label_words)


def mentions_joint(label: str, skeleton: Skeleton) -> bool:
    """Whether the label has a side or a body part from the joints' names, such as `left` or `knee`."""
    return _body_parts(skeleton.joint_names).search("_".join(words(label))) is not None


def joint_columns(labels: Sequence[str], skeletons: Sequence[Skeleton]) -> JointColumns | None:
    """The columns of the angles of the first robot whose joints are all named. None: no label mentions a joint.

    Raises:
        InputError: If the labels mention joints and do not tell one column for each.
    """
    return _joint_columns(tuple(labels), tuple(skeletons))


def in_numbered_order(labels: Sequence[str]) -> list[int]:
    """The columns, with those whose labels differ only in a number put in its order, as q0, q1, q10, q2 need."""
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
    # Words that are not understood are harmless only if every angle has them, as it has a robot's name.
    unknown = [set(candidate.extra) - _ANGLE_WORDS for candidate in chosen]
    if odd := next((it for it, extra in zip(chosen, unknown, strict=True) if extra - min(unknown, key=len)), None):
        raise InputError(
            f"its header does not show that {labels[odd.column][:60]!r} is an angle; label all angles alike"
        )
    in_degrees = [not _DEGREES.isdisjoint(candidate.extra) for candidate in chosen]
    return JointColumns(names, [candidate.column for candidate in chosen], in_degrees, frozenset(claimed))


def _best(joint: str, candidates: list[_Candidate], labels: Sequence[str]) -> _Candidate:
    """The label that says least besides the joint's name: `q_knee` is chosen over `q_des_knee`."""
    first, *others = sorted(candidates, key=lambda it: (it.rank, len(it.extra)))
    own = set(first.extra)
    if rivals := [it for it in others if it.rank == first.rank and not own < set(it.extra)]:
        both = " and ".join(repr(labels[it.column][:60]) for it in (first, rivals[0]))
        raise InputError(f"its header has both {both} for {joint}; keep one column of angles for each joint")
    return first


def _joint_in(label: str, joint_names: Sequence[str]) -> tuple[str, tuple[str, ...]] | None:
    """The joint that a label names, the longest name first, and the label's other words apart from numbers."""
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
    """Each joint with its name's words, and a pattern that finds them where a label runs them together."""
    split = {joint: [word for word in words(joint) if word not in _FILLERS] or [*words(joint)] for joint in joint_names}
    longest_first = sorted(split.items(), key=lambda item: -len("".join(item[1])))
    return [(joint, it, re.compile(" ?".join(it) + r"(?!\d)(joint)?(dof)?")) for joint, it in longest_first if it]


@lru_cache(maxsize=4)
def _body_parts(joint_names: tuple[str, ...]) -> re.Pattern[str]:
    parts = {word for joint in joint_names for word in words(joint) if len(word) > 2 and not word.isdigit()}
    return re.compile("|".join(sorted(parts - _FILLERS - _DIRECTIONS)) or "(?!)")
