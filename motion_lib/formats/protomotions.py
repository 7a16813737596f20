"""Reads ProtoMotions' files: one clip in a `.motion`, or many, end to end, in a `.pt`. Quaternions are xyzw."""

import zipfile
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from motion_lib.errors import InputError, NotAClipError
from motion_lib.formats.pickles import load_torch
from motion_lib.formats.recording import Recording, numbers, stored_fps, stored_names
from motion_lib.options import ReadOptions
from motion_lib.paths import distinct_names


def read(path: Path, options: ReadOptions) -> list[Recording]:
    fields = None if _is_torchscript(path) else load_torch(path, mapped=True)
    if isinstance(fields, dict) and "gts" in fields:
        return _library(fields, path.stem)
    if isinstance(fields, dict) and "rigid_body_pos" in fields:
        poses = _poses(fields, "rigid_body_pos", "rigid_body_rot", "dof_pos")
        return [_recording("ProtoMotions .motion", *poses, fps=stored_fps(fields))]
    kind = NotAClipError if path.suffix.lower() == ".pt" else InputError
    raise kind("it holds no ProtoMotions clip (rigid_body_pos) or library (gts); give one of those")


def _library(fields: dict[str, Any], stem: str) -> list[Recording]:
    poses = _poses(fields, "gts", "grs", "dps")
    starts = numbers(fields, "length_starts", "clips")
    count = len(starts)
    lengths, intervals = (numbers(fields, key, count) for key in ("motion_num_frames", "motion_dt"))
    weights = numbers(fields, "motion_weights", count) if "motion_weights" in fields else np.ones(count)
    ends = starts + lengths
    is_inside = (starts >= 0) & (starts <= ends) & (ends <= len(poses[0]))
    if not is_inside.all() or lengths.sum() > len(poses[0]) or not (intervals > 0).all():
        raise InputError("its length_starts, motion_num_frames and motion_dt do not fit its frames; pack it again")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError("its motion_weights must be finite and not negative; pack it again")
    names = _names(stored_names(fields, "motion_files") or (), count, stem)
    # The interval is float32, whose inverse for 30 fps is 29.999998.
    rates = [float(f"{1 / float(interval):.6g}") for interval in intervals]
    clips = ([array[int(start) : int(end)] for array in poses] for start, end in zip(starts, ends, strict=True))
    return [
        _recording("ProtoMotions .pt", *clip, fps=fps, name=name, weight=float(weight))
        for clip, fps, name, weight in zip(clips, rates, names, weights, strict=True)
    ]


def _names(files: tuple[str, ...], count: int, stem: str) -> list[str]:
    if len(files) != count:
        return [f"{stem}#{index}" for index in range(count)]
    # A Windows path takes either slash.
    paths = [PureWindowsPath(file) for file in files]
    return distinct_names([(path.stem, path.parts) for path in paths])


def _poses(fields: dict[str, Any], pos_key: str, rot_key: str, joints_key: str) -> tuple[np.ndarray, ...]:
    body_pos = numbers(fields, pos_key, "frames", "bodies", 3)
    frames, bodies, _ = body_pos.shape
    return body_pos, numbers(fields, rot_key, frames, bodies, 4), numbers(fields, joints_key, frames, "joints")


def _recording(layout: str, *poses: np.ndarray, **fields: Any) -> Recording:
    body_pos, body_rot, joint_pos = poses
    root = body_pos[:, 0], body_rot[:, 0]
    return Recording(layout, *root, joint_pos, quat_order="xyzw", joint_order="mujoco", body_pos=body_pos, **fields)


def _is_torchscript(path: Path) -> bool:
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
    return False
