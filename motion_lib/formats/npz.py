"""mjlab's motion files: joint angles and world-frame body poses, in MuJoCo's order, quaternions wxyz."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from motion_lib.clip import Clip
from motion_lib.conventions import check_links_match_joints
from motion_lib.errors import InputError
from motion_lib.formats.options import MAX_CLIP_BYTES, ReadOptions

_KEYS = ("joint_pos", "body_pos_w", "body_quat_w")


def read(path: Path, options: ReadOptions) -> Clip:
    arrays = _read_arrays(path)
    if missing := [key for key in _KEYS if key not in arrays]:
        reason = "no joint angles" if "joint_pos" in missing else "no body poses"
        raise InputError(f"it has {reason} ({', '.join(missing)}); retarget it to the robot and save it as mjlab does")
    joint_pos, body_pos, body_quat = (arrays[key] for key in _KEYS)
    frames, joints, links = joint_pos.shape[:1], len(options.skeleton.joint_names), len(options.skeleton.link_names)
    for key, shape in zip(_KEYS, [(joints,), (links, 3), (links, 4)], strict=True):
        if arrays[key].shape != frames + shape:
            raise InputError(f"{key} has shape {arrays[key].shape}; mjlab's layout for this robot is {frames + shape}")

    fps = arrays["fps"].item() if "fps" in arrays and arrays["fps"].size == 1 else options.fps
    if fps is None:
        raise InputError("it stores no frame rate; pass --fps")
    clip = Clip(path.stem, np.hstack([body_pos[:, 0], body_quat[:, 0], joint_pos]), fps, source=path)
    check_links_match_joints(clip.qpos, body_pos, options.skeleton)
    return clip


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Only the numeric arrays that are needed, so that pickled side fields are never opened."""
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked <= MAX_CLIP_BYTES:
            with np.load(path, allow_pickle=False) as arrays:
                return {key: arrays[key].astype(np.float64) for key in (*_KEYS, "fps") if key in arrays}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        raise InputError(f"it is not an npz archive of numbers ({error}); save it again with numpy.savez") from None
    raise InputError(f"it unpacks to {unpacked >> 20} MiB and the limit is {MAX_CLIP_BYTES >> 20} MiB; split it")
