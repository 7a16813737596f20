"""Reads the npz files of mjlab, BeyondMimic and holosoma: joint angles and world-frame body poses."""

import contextlib
import zipfile
from pathlib import Path

import numpy as np

from motion_lib.errors import InputError
from motion_lib.formats.recording import MAX_CLIP_BYTES, Recording, numbers, stored_fps, stored_names
from motion_lib.options import ReadOptions
from motion_lib.skeleton import ROOT_QPOS

_POSE_KEYS = ("joint_pos", "body_pos_w", "body_quat_w")
_SIDE_KEYS = ("fps", "joint_names", "body_names")


def read(path: Path, options: ReadOptions) -> list[Recording]:
    """Leaves the joint order open: mjlab and BeyondMimic differ in it, and it is inferred from the body positions."""
    arrays = _read_arrays(path)
    if missing := [key for key in _POSE_KEYS if key not in arrays]:
        reason = "no joint angles" if "joint_pos" in missing else "no body poses"
        raise InputError(f"it has {reason} ({', '.join(missing)}); retarget it to the robot and save it as mjlab does")
    joint_pos = numbers(arrays, "joint_pos", "frames", "joints")
    body_pos = numbers(arrays, "body_pos_w", "frames", "bodies", 3)
    body_quat = numbers(arrays, "body_quat_w", "frames", body_pos.shape[1], 4)
    joint_names, body_names = stored_names(arrays, "joint_names"), stored_names(arrays, "body_names") or ()

    joint_counts = [len(joint_names or skeleton.joint_names) for skeleton in options.skeletons]
    if joint_pos.shape[1] - ROOT_QPOS in joint_counts and joint_pos.shape[1] not in joint_counts:
        layout, (root_pos, root_quat, joint_pos) = "holosoma npz", np.hsplit(joint_pos, [3, ROOT_QPOS])
    else:
        root = _root_body(body_pos, body_names, options.skeleton.link_names[0])
        layout, root_pos, root_quat = "npz", body_pos[:, root], body_quat[:, root]
    fps = stored_fps(arrays)
    return [Recording(layout, root_pos, root_quat, joint_pos, fps, "wxyz", joint_names=joint_names, body_pos=body_pos)]


def _root_body(body_pos: np.ndarray, body_names: tuple[str, ...], root_name: str) -> int:
    if len(body_names) == body_pos.shape[1]:
        if root_name not in body_names:
            raise InputError(f"its body_names lack the root, {root_name}; save it with that body")
        return body_names.index(root_name)
    starts_with_world = body_pos.shape[1] > 1 and not body_pos[:, 0].any()
    return int(starts_with_world)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Loads only the arrays that are needed, and never a pickled one."""
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked <= MAX_CLIP_BYTES:
            with np.load(path, allow_pickle=False) as stored:
                arrays = {key: stored[key] for key in _POSE_KEYS if key in stored}
                for key in _SIDE_KEYS:
                    with contextlib.suppress(KeyError, ValueError):
                        arrays[key] = stored[key]
                return arrays
    except Exception as error:  # zipfile, zlib and NumPy's header parser each raise their own types.
        raise InputError(f"it is not an npz archive of numbers ({error}); save it again with numpy.savez") from None
    raise InputError(f"it unpacks to {unpacked >> 20} MiB and the limit is {MAX_CLIP_BYTES >> 20} MiB; split it")
