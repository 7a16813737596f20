"""Reads LeRobot datasets without LeRobot: a folder of Parquet files, with a clip for each episode.

The poses are the `qpos` column that `record` writes for a tracker, or else the reference that an action in
HumanoidArena's `semantic_v3` layout describes.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from motion_lib.errors import InputError, NotAClipError, error_context
from motion_lib.formats import LEROBOT_INFO
from motion_lib.formats.recording import Recording, check_size
from motion_lib.options import ReadOptions
from motion_lib.semantic_v3 import JOINT_PREFIX, ROOT_NAMES, decode_root
from motion_lib.skeleton import ROOT_QPOS

try:
    import pyarrow
    from pyarrow import parquet
except ImportError:
    raise InputError("reading a LeRobot dataset needs pyarrow; run pip install pyarrow") from None

_MAX_INFO_BYTES = 16 * 2**20
_MAX_FILE_VALUES = 2**29
_INDICES = "episode_index", "frame_index"


class _Feature(BaseModel):
    names: object = None


class _Info(BaseModel):
    fps: float
    total_frames: int | None = None
    features: dict[str, _Feature]

    def names(self, key: str) -> list[str]:
        names = self.features[key].names if key in self.features else None
        return [str(name) for name in names] if isinstance(names, list) else []


def read(path: Path, options: ReadOptions) -> list[Recording]:
    with error_context(LEROBOT_INFO):
        info = _read_info(path / LEROBOT_INFO)
    if len(info.names("qpos")) > ROOT_QPOS:
        key = "qpos"
    elif info.names("action")[: len(ROOT_NAMES)] == ROOT_NAMES:
        key = "action"
    else:
        raise NotAClipError(
            "this LeRobot dataset has no poses; expected a `qpos` feature, or an `action` with the names of "
            f"HumanoidArena's semantic_v3, from {ROOT_NAMES[0]} on"
        )
    names = info.names(key)
    episodes = _episodes(path, key, len(names))
    frames = sum(map(len, episodes.values()))
    if not frames or info.total_frames not in (None, frames):
        raise InputError(f"data/ has {frames:,} frames and {LEROBOT_INFO} says {info.total_frames}; copy it whole")
    recordings = []
    for index, rows in sorted(episodes.items()):
        qpos, joints = (rows, names[ROOT_QPOS:]) if key == "qpos" else _decode_actions(rows, names)
        recordings.append(Recording.from_qpos(f"LeRobot {key}", qpos, info.fps, joints, name=f"episode_{index:06}"))
    return recordings


def _read_info(file: Path) -> _Info:
    check_size(file, _MAX_INFO_BYTES)
    try:
        return _Info.model_validate_json(file.read_text("utf-8-sig"))
    except ValidationError:
        raise InputError("expected JSON with `fps` and `features`; save the dataset again") from None


def _episodes(folder: Path, key: str, width: int) -> dict[int, np.ndarray]:
    """Returns each episode's rows [frames, width] of one feature. Images and the other features are not read."""
    parts = defaultdict(list)
    for file in sorted(folder.glob("data/*/[!.]*.parquet")):
        with error_context(file.relative_to(folder)):
            episodes, frames, rows = _columns(file, key, width)
        order = np.argsort(episodes, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(episodes[order])) + 1) if len(order) else ():
            parts[int(episodes[own[0]])].append((frames[own], rows[own]))
    whole = {}
    for episode in list(parts):
        frames, rows = map(np.concatenate, zip(*parts.pop(episode), strict=True))
        if (np.diff(np.sort(frames)) != 1).any():
            raise InputError(f"episode {episode} skips or repeats frames; save the dataset again")
        whole[episode] = rows[np.argsort(frames)]
    return whole


def _columns(file: Path, key: str, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    try:
        with parquet.ParquetFile(file) as opened:
            if opened.metadata.num_rows * width > _MAX_FILE_VALUES:
                raise InputError(f"it holds more than the limit of {_MAX_FILE_VALUES:,} numbers; split it")
            table = opened.read([*_INDICES, key])
        episodes, frames = (table[name].cast(pyarrow.int64()).to_numpy() for name in _INDICES)
        rows = table[key].cast(pyarrow.list_(pyarrow.float64(), width)).combine_chunks().flatten()
        return episodes, frames, rows.to_numpy(zero_copy_only=False).reshape(len(episodes), width)
    except InputError:
        raise
    except (pyarrow.ArrowException, KeyError, ValueError):
        expected = f"{', '.join(_INDICES)} and {key} [{width}]"
        raise InputError(f"expected Parquet with {expected}; copy the dataset again, or finalize() it") from None


def _decode_actions(rows: np.ndarray, names: list[str]) -> tuple[np.ndarray, list[str]]:
    """Returns the `qpos` that `semantic_v3` actions describe, and the names of its joints."""
    joints = {i: name.removeprefix(JOINT_PREFIX) for i, name in enumerate(names) if name.startswith(JOINT_PREFIX)}
    return np.hstack([decode_root(rows), rows[:, list(joints)]]), list(joints.values())
