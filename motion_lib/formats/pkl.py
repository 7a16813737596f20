"""Reads the pickled dicts of GMR, TWIST2 and MimicKit."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from motion_lib.errors import InputError
from motion_lib.formats.pickles import load_pickle
from motion_lib.formats.recording import Recording, numbers, quaternions, stored_fps, stored_names
from motion_lib.options import ReadOptions

_MIMICKIT_ROOT = 6  # Position and rotation vector.


def read(path: Path, options: ReadOptions) -> list[Recording]:
    fields = load_pickle(path)
    if isinstance(fields, dict) and "frames" in fields and "dof_pos" not in fields:
        return [_mimickit(fields)]
    if isinstance(fields, dict) and "root_pos" in fields:
        return [_gmr(fields)]
    raise InputError("it is no dict of GMR (root_pos, root_rot, dof_pos) or MimicKit (frames); save it as one of them")


def _gmr(fields: dict[str, Any]) -> Recording:
    has_bodies = fields.get("local_body_pos") is not None
    return Recording(
        "GMR pkl",
        numbers(fields, "root_pos", "frames", 3),
        numbers(fields, "root_rot", "frames", 4),
        numbers(fields, "dof_pos", "frames", "joints"),
        stored_fps(fields),
        "xyzw",
        "mujoco",
        stored_names(fields, "joint_names") or stored_names(fields, "dof_names"),
        body_pos=numbers(fields, "local_body_pos", "frames", "bodies", 3) if has_bodies else None,
        bodies_in_root_frame=True,
    )


def _mimickit(fields: dict[str, Any]) -> Recording:
    frames = numbers(fields, "frames", "frames", "6 + joints")
    if frames.shape[1] <= _MIMICKIT_ROOT:
        raise InputError(f"frames has {frames.shape[1]} columns; expected position (3), rotation (3) and joint angles")
    root_pos, rotvec, joint_pos = np.hsplit(frames, [3, _MIMICKIT_ROOT])
    root_quat = quaternions(rotvec, Rotation.from_rotvec)
    fps = stored_fps(fields)
    return Recording("MimicKit pkl", root_pos, root_quat, joint_pos, fps, "xyzw", "mujoco", is_quat_order_certain=True)
