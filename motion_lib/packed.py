"""A whole library in one safetensors file, whose frames are mapped and not read."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveFloat, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from motion_lib.defects import Defect
from motion_lib.errors import InputError
from motion_lib.library import ClipInfo, MotionLib, Tables
from motion_lib.options import Entry
from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL

SUFFIX = ".motionlib"
FORMAT_VERSION = 1
_VERSION_KEY = "motionlib_version"
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header.
_DTYPES = {"qpos": "<f4", "qvel": "<f4", "steps": "<i8", "has_qvel": "?", "weights": "<f8", "index": "u1"}


class _Index(BaseModel):
    """It is stored as a tensor of JSON text, because a header may hold only 100 MB."""

    fps: PositiveFloat
    joint_names: tuple[str, ...]
    clips: list[tuple[Any, str, tuple[Any, ...], tuple[Defect, ...], str]]
    """Name, digest, aliases, defects and reading. Pydantic's `str` would refuse a file name that is not Unicode."""


def save_packed(library: MotionLib, joint_names: Sequence[str], path: Path) -> None:
    """The same clips give the same bytes: no path or date is stored."""
    clips = [(clip.name, clip.digest, clip.aliases, clip.defects, clip.reading) for clip in library.clips]
    index = json.dumps({"fps": float(library.fps), "joint_names": list(joint_names), "clips": clips})
    arrays = library.tables._asdict() | {"index": np.frombuffer(index.encode(), np.uint8)}
    tensors = {name: np.ascontiguousarray(array, _DTYPES[name]) for name, array in arrays.items()}
    # safetensors makes a file that only its owner can read. A library is shared like any other file.
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={_VERSION_KEY: str(FORMAT_VERSION)})
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}") from None
    path.chmod(usual_mode)


def open_packed(path: Path) -> tuple[MotionLib, tuple[str, ...]]:
    """The library, and the names of its joints."""
    try:
        arrays = _map_arrays(path)
        index = _Index.model_validate(json.loads(arrays.pop("index").tobytes()))
        tables = Tables(**arrays)
        _check(tables, index)
    except InputError:
        raise
    except (SafetensorError, ValidationError, ValueError, KeyError):
        raise InputError("it is cut short, damaged or not a packed library; pack it again") from None
    clips = [
        ClipInfo(str(name), digest, path, tuple(map(str, aliases)), defects, reading, Entry.model_construct(clip=name))
        for name, digest, aliases, defects, reading in index.clips
    ]
    library = MotionLib.from_tables(clips, tables, index.fps)
    library.file = path
    return library, index.joint_names


def _map_arrays(path: Path) -> dict[str, np.ndarray]:
    # safetensors checks the header against the file's size, but gives NumPy only copies.
    with safe_open(path, "numpy") as file:
        version = (file.metadata() or {})[_VERSION_KEY]
    if version != str(FORMAT_VERSION):
        raise InputError(f"it has format version {version[:20]} and this one is {FORMAT_VERSION}; pack it again")
    # Copy-on-write, because torch takes no read-only arrays.
    content = np.asarray(np.memmap(path, mode="c"))
    data_start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")
    header, data = json.loads(content[_LENGTH_BYTES:data_start].tobytes()), content[data_start:]
    return {
        name: data[slice(*header[name]["data_offsets"])].view(dtype).reshape(header[name]["shape"])
        for name, dtype in _DTYPES.items()
    }


def _check(tables: Tables, index: _Index) -> None:
    """The kernels index the frames by these tables, without bounds checks."""
    if {table.shape for table in (tables.steps, tables.has_qvel, tables.weights)} != {(len(index.clips),)}:
        raise ValueError("the tables differ in length")
    frames, joints = tables.steps + 1, len(index.joint_names)
    is_sound = (
        1 <= tables.steps.min() <= tables.steps.max() < len(tables.qpos)
        and tables.qpos.shape == (frames.sum(), ROOT_QPOS + joints)
        and tables.qvel.shape == (frames[tables.has_qvel].sum(), ROOT_QVEL + joints)
        and 0 <= tables.weights.min() <= tables.weights.max() < math.inf
        and all(len(bytes.fromhex(digest)) == 32 for _, digest, *_ in index.clips)
    )
    if not is_sound:
        raise ValueError("the tables do not fit the frames")
