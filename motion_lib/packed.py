"""Stores a whole library in one safetensors file.

Opening it reads only the index. Frames are copied out of the file and compared with their clip's digest before they
are used. They are not memory-mapped, because a map would show whatever is written to the file later.
"""

import hashlib
import json
import math
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, PositiveFloat, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from motion_lib.defects import Defect
from motion_lib.errors import InputError, error_context
from motion_lib.library import ClipInfo, Frames, MotionLib, StoredClip, Tables, first_rows, frames_digest
from motion_lib.options import Entry
from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL

FORMAT_VERSION = 2
"""Version 1 has neither the index's `content` nor the checksum."""
Content = Literal["clips", "rollouts"]
"""What a library was written for: reference clips, or what robots did."""

_VERSION_KEY = "motionlib_version"
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header.
_DTYPES = {"qpos": "<f4", "qvel": "<f4", "steps": "<i8", "has_qvel": "?", "weights": "<f8", "index": "u1"}
_CHECKSUMMED = ("steps", "has_qvel", "weights", "index")
_ROWS_PER_TASK = 2**17
_FIX = "remove it and pack its clips again"
_WRITERS: dict[Content, str] = {"clips": "`pack`", "rollouts": "save_rollouts"}


class _Index(BaseModel):
    """The clips' metadata. It is stored as a tensor of JSON text, because a safetensors header may hold only 100 MB."""

    fps: PositiveFloat
    joint_names: tuple[str, ...]
    clips: list[tuple[Any, str, tuple[Any, ...], tuple[Defect, ...], str]]
    """Name, digest, aliases, defects and reading. Pydantic's `str` would refuse a file name that is not Unicode."""
    content: Content | None = None


def save_packed(library: MotionLib, joint_names: Sequence[str], path: Path, content: Content = "clips") -> None:
    """Writes a library. No path or date is stored, so the same clips give the same bytes."""
    clips = [(clip.name, clip.digest, clip.aliases, clip.defects, clip.reading) for clip in library.clips]
    index = {"fps": float(library.fps), "joint_names": list(joint_names), "clips": clips, "content": content}
    arrays = library.tables._asdict() | {"index": np.frombuffer(json.dumps(index).encode(), np.uint8)}
    tensors = {name: np.ascontiguousarray(array, _DTYPES[name]) for name, array in arrays.items()}
    tensors["checksum"] = _checksum(tensors)
    # safetensors makes a file that only its owner can read, so the umask's usual permissions are restored.
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        save_file(tensors, path, metadata={_VERSION_KEY: str(FORMAT_VERSION)})
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}") from None
    path.chmod(usual_mode)


def open_packed(path: Path) -> tuple[MotionLib, tuple[str, ...]]:
    """Returns the library, and the names of its joints."""
    file = PackedFile(path)
    return file.library(), file.joint_names


def check_replaceable(path: Path, content: Content, inputs: Iterable[Path]) -> None:
    """Raises `InputError` if `path` is an input, or a file that was written for another purpose."""
    if not os.path.lexists(path):
        return
    writer = _WRITERS[content]
    with error_context(path):
        if path.exists() and (same := next((it for it in inputs if it.exists() and path.samefile(it)), None)):
            raise InputError(f"{writer} would overwrite its own input, {same}; choose another file")
        try:
            # An empty file, as mktemp makes, holds nothing to lose.
            is_ours = path.is_file() and (not path.stat().st_size or PackedFile(path).content == content)
        except InputError:
            is_ours = False
        if not is_ours:
            raise InputError(f"it exists and is not known to be written by {writer}; remove it, or choose another file")


class PackedFile:
    """An open library. The file stays open, so it may be renamed, removed or replaced by another meanwhile.

    Attributes:
        content: What the file was written for. None if it has version 1 and its clips were not read from files.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        try:
            self.version = _version(path)
            index = self._read_index()
        except InputError:
            raise
        except (SafetensorError, ValidationError, ValueError, KeyError):
            raise InputError(f"it is cut short, damaged or not a packed library; {_FIX}") from None
        self.fps, self.joint_names = index.fps, index.joint_names
        self.clips = [
            ClipInfo(str(name), digest, path, tuple(map(str, aliases)), defects, how, Entry.model_construct(clip=name))
            for name, digest, aliases, defects, how in index.clips
        ]
        self.content = index.content or ("clips" if any(clip.reading for clip in self.clips) else None)
        self._starts, self._qvel_starts = first_rows(self.steps, self._has_qvel)

    def library(self, replaced: Mapping[int, StoredClip] | None = None) -> MotionLib:
        """Returns all clips, with `replaced` substituted by motion id. Frames are read on first use."""
        replaced, clips, steps = replaced or {}, list(self.clips), self.steps.copy()
        for motion_id, clip in replaced.items():
            clips[motion_id], steps[motion_id] = clip.info, len(clip.qpos) - 1

        def read_frames() -> Frames:
            with error_context(self.path):
                return self._read_frames(np.arange(len(clips)), steps, replaced)

        tables = Tables(np.empty(0), np.empty(0), steps, self._has_qvel, self._weights)
        library = MotionLib.from_tables(clips, tables, self.fps, read_frames)
        library.file = None if replaced else self.path
        return library

    def read(self, motion_ids: Sequence[int]) -> list[StoredClip]:
        """Reads and checks the frames of these clips only."""
        ids = np.array(motion_ids, int)
        steps = self.steps[ids]
        tables = Tables(*self._read_frames(ids, steps, {}), steps, self._has_qvel[ids], self._weights[ids])
        part = MotionLib.from_tables([self.clips[i] for i in ids], tables, self.fps)
        return [part.stored(i) for i in range(len(part))]

    def heads(self, motion_ids: Sequence[int], frames: int) -> np.ndarray:
        """Reads the first rows [clips, frames, 7 + joints] of these clips, unchecked. Zeros pad a shorter clip."""
        heads = np.zeros((len(motion_ids), frames, ROOT_QPOS + len(self.joint_names)), np.float32)
        for head, i in zip(heads, motion_ids, strict=True):
            self._read_rows("qpos", self._starts[i], head[: self.steps[i] + 1])
        return heads

    def _read_index(self) -> _Index:
        length = int.from_bytes(os.pread(self._descriptor, _LENGTH_BYTES, 0), "little")
        header = json.loads(os.pread(self._descriptor, length, _LENGTH_BYTES))
        header.pop("__metadata__")
        self._offsets = {name: _LENGTH_BYTES + length + it["data_offsets"][0] for name, it in header.items()}
        small = {name: np.empty(header[name]["shape"], _DTYPES[name]) for name in _CHECKSUMMED}
        for name, array in small.items():
            self._fill(array, self._offsets[name])
        if self.version > 1:
            expected = _checksum(small).tobytes()
            if os.pread(self._descriptor, len(expected), self._offsets["checksum"]) != expected:
                raise ValueError("the checksum differs")
        self.steps, self._has_qvel, self._weights = small["steps"], small["has_qvel"], small["weights"]
        index = _Index.model_validate(json.loads(small["index"].tobytes()))
        self._check(index, header["qpos"]["shape"], header["qvel"]["shape"])
        return index

    def _check(self, index: _Index, qpos_shape: list[int], qvel_shape: list[int]) -> None:
        """Checks the tables against the frames, since kernels index the frames by them without bounds checks."""
        if {table.shape for table in (self.steps, self._has_qvel, self._weights)} != {(len(index.clips),)}:
            raise ValueError("the tables differ in length")
        frames, joints = self.steps + 1, len(index.joint_names)
        is_valid = (
            qpos_shape == [frames.sum(), ROOT_QPOS + joints]
            and 1 <= self.steps.min() <= self.steps.max() < qpos_shape[0]
            and qvel_shape == [frames[self._has_qvel].sum(), ROOT_QVEL + joints]
            and 0 <= self._weights.min() <= self._weights.max() < math.inf
            and all(len(bytes.fromhex(digest)) == 32 for _, digest, *_ in index.clips)
        )
        if not is_valid:
            raise ValueError("the tables do not fit the frames")

    def _read_frames(self, ids: np.ndarray, steps: np.ndarray, replaced: Mapping[int, StoredClip]) -> Frames:
        """Reads these clips' frames end to end. Reading and hashing release the GIL, so threads share the work."""
        frames, has_qvel, joints = steps + 1, self._has_qvel[ids], len(self.joint_names)
        qpos = np.empty((frames.sum(), ROOT_QPOS + joints), np.float32)
        qvel = np.empty((frames[has_qvel].sum(), ROOT_QVEL + joints), np.float32)
        starts, qvel_starts = first_rows(steps, has_qvel)

        def read_clips(places: np.ndarray) -> None:
            for place in places:
                own_qpos = qpos[starts[place] :][: frames[place]]
                own_qvel = qvel[qvel_starts[place] :][: frames[place]] if has_qvel[place] else None
                if (clip := replaced.get(ids[place])) is None:
                    self._read_clip(ids[place], own_qpos, own_qvel)
                    continue
                own_qpos[:] = clip.qpos
                if own_qvel is not None:
                    own_qvel[:] = clip.qvel

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(read_clips, np.array_split(np.arange(len(ids)), 1 + len(qpos) // _ROWS_PER_TASK)))
        return qpos, qvel

    def _read_clip(self, motion_id: int, qpos: np.ndarray, qvel: np.ndarray | None) -> None:
        """Fills the arrays with a clip's frames, and checks them."""
        clip = self.clips[motion_id]
        self._read_rows("qpos", self._starts[motion_id], qpos)
        if qvel is not None:
            self._read_rows("qvel", self._qvel_starts[motion_id], qvel)
        if frames_digest(qpos, qvel) != clip.digest:
            raise InputError(
                f"the frames of clip {clip.name} do not match their hash, so the file is damaged or was rewritten "
                f"while open; {_FIX}"
            )

    def _read_rows(self, tensor: str, first_row: int, rows: np.ndarray) -> None:
        self._fill(rows, self._offsets[tensor] + int(first_row) * rows.strides[0])

    def _fill(self, array: np.ndarray, offset: int) -> None:
        if os.preadv(self._descriptor, [array.data], offset) != array.nbytes:
            raise InputError(f"it is cut short or was rewritten while open; {_FIX}")


def _version(path: Path) -> int:
    """Returns the format version. Opening the file also checks its header against its size."""
    with safe_open(path, "numpy") as file:
        version = (file.metadata() or {})[_VERSION_KEY]
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise InputError(f"it has format version {version[:20]} and this release reads up to {FORMAT_VERSION}; upgrade")
    return int(version)


def _checksum(tensors: dict[str, np.ndarray]) -> np.ndarray:
    """Returns the 32-byte SHA-256 of the tensors that the clips' own digests do not cover."""
    return np.frombuffer(hashlib.sha256(b"".join(tensors[name].tobytes() for name in _CHECKSUMMED)).digest(), np.uint8)
