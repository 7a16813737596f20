"""The raw form of a clip that every reader returns, and helpers that read and check a file's fields."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.spatial.transform import Rotation

from motion_lib import JointOrder, QuatOrder
from motion_lib.errors import InputError
from motion_lib.skeleton import ROOT_QPOS

MAX_CLIP_BYTES = 512 * 2**20
"""The largest size of one clip, on disk or unpacked. An hour of the G1 at 120 fps is 150 MB as CSV."""
_RATE_TOLERANCE = 0.01  # A stated 30 fps agrees with a measured 29.85.


class Clock(NamedTuple):
    """The frame rate that a column of times shows."""

    fps: float
    uncertainty: float
    """The error of `fps` that the rounding and jitter of the times allow, in frames a second."""

    def agrees_with(self, fps: float) -> bool:
        return abs(fps - self.fps) <= self.uncertainty + _RATE_TOLERANCE * fps


@dataclass(frozen=True, eq=False)
class Recording:
    """A clip as its file stores it, in metres and radians, z up. A field that the file does not store is None."""

    format: str
    root_pos: np.ndarray
    """[frames, 3]"""
    root_quat: np.ndarray
    """[frames, 4]"""
    joint_pos: np.ndarray
    """[frames, joints]"""
    fps: float | None = None
    quat_order: QuatOrder | None = None
    joint_order: JointOrder | None = None
    joint_names: tuple[str, ...] | None = None
    body_pos: np.ndarray | None = None
    """[frames, bodies, 3], in any order. They serve only to infer the conventions."""
    bodies_in_root_frame: bool = False
    qvel: np.ndarray | None = None
    """[frames, 6 + joints]. It is set only if a policy was trained on exactly these velocities."""
    is_quat_order_certain: bool = False
    """True if the reader computed the quaternions, or if the file's writer supports only one order."""
    name: str | None = None
    """The clip's name within a library file."""
    weight: float = 1.0
    clock: Clock | None = None

    @classmethod
    def from_qpos(cls, format: str, qpos: np.ndarray, fps: float, joint_names: Iterable[str], **fields: Any) -> Self:
        """Builds a recording from rows [frames, 7 + joints] whose quaternions are, by default, known to be wxyz."""
        root_pos, root_quat, joint_pos = np.hsplit(qpos, [3, ROOT_QPOS])
        fields = {"quat_order": "wxyz", "is_quat_order_certain": True, **fields}
        return cls(format, root_pos, root_quat, joint_pos, fps, joint_names=tuple(joint_names), **fields)

    def __post_init__(self) -> None:
        arrays = (self.root_pos, self.root_quat, self.joint_pos, self.body_pos, self.qvel)
        if len(lengths := {len(array) for array in arrays if array is not None}) > 1:
            raise InputError(f"its arrays have {min(lengths)} to {max(lengths)} frames; save them at one length")
        if self.joint_names is not None and len(self.joint_names) != (joints := self.joint_pos.shape[1]):
            raise InputError(f"it names {len(self.joint_names)} joints and has {joints}; save it again")


def check_size(path: Path, limit: int = MAX_CLIP_BYTES) -> None:
    if path.stat().st_size > limit:
        raise InputError(f"it is larger than the limit of {limit >> 20} MiB; split it")


def numbers(fields: Mapping[str, Any], key: str, *shape: int | str) -> np.ndarray:
    """Returns a field as an array of `shape`, in which a string stands for any length. Arrays are not copied."""
    if key not in fields:
        raise InputError(f"it has no {key}; save it again with that field")
    value = fields[key]
    # A small pickle can repeat one row by reference until the array would exhaust the memory.
    if _count(value) * np.float32().nbytes > MAX_CLIP_BYTES and isinstance(value, list | tuple):
        raise InputError(f"{key} unpacks to more than the limit of {MAX_CLIP_BYTES >> 20} MiB; split it")
    try:
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (ValueError, TypeError, RuntimeError):
        array = np.array(None)
    expected = f"[{', '.join(map(str, shape))}]"
    if array.dtype.kind not in "fiu":
        raise InputError(f"{key} is not an array of numbers; expected shape {expected}")
    fits = (size == want or (isinstance(want, str) and size > 0) for size, want in zip(array.shape, shape, strict=True))
    if array.ndim != len(shape) or not all(fits):
        raise InputError(f"{key} has shape {list(array.shape)}; expected {expected}")
    return array


def stored_fps(fields: Mapping[str, Any]) -> float | None:
    if fields.get("fps") is None:
        return None
    rank = getattr(fields["fps"], "ndim", int(isinstance(fields["fps"], list)))
    return float(numbers(fields, "fps", *[1] * rank).item())


def stored_names(fields: Mapping[str, Any], key: str) -> tuple[str, ...] | None:
    names = fields.get(key)
    names = names.tolist() if isinstance(names, np.ndarray) else names
    if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
        return tuple(names)
    return None


def quaternions(angles: np.ndarray, rotation: Callable[[np.ndarray], Rotation]) -> np.ndarray:
    """Converts [frames, 3] to xyzw quaternions. A frame that is not finite becomes NaN, to be trimmed or reported."""
    is_finite = np.isfinite(angles).all(axis=1, keepdims=True)
    return np.where(is_finite, rotation(np.where(is_finite, angles, 0.0)).as_quat(), np.nan)


def bare(name: str) -> str:
    """Returns a joint's or a column's name without its unit and the affixes in which tools differ."""
    return re.sub(r"\(.*\)|\[\D*\]|joint|dof|[\W_]", "", name.lower())


def _count(value: Any, depth: int = 3) -> float:
    """Estimates how many numbers nested lists hold, from their first items."""
    if isinstance(value, list | tuple) and value:
        return len(value) * _count(value[0], depth - 1) if depth else math.inf
    return math.prod(getattr(value, "shape", ()))
