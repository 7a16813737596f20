"""Reads SONIC's reference folders: a CSV for each quantity, at 50 Hz, in Isaac's joint order, quaternions wxyz."""

import re
from dataclasses import replace
from pathlib import Path

from motion_lib.errors import InputError, error_context
from motion_lib.formats.recording import Recording
from motion_lib.formats.table import Table, in_numbered_order, joint_columns, read_table
from motion_lib.options import ReadOptions

_FPS = 50.0


def read(path: Path, options: ReadOptions) -> list[Recording]:
    tables = [_table(path / f"{name}.csv", options) for name in ("joint_pos", "body_pos", "body_quat")]
    (labels, joint_pos, clock), body_pos, body_quat = tables[0], tables[1].rows, tables[2].rows
    with error_context("joint_pos.csv"):
        joints = joint_columns(labels, options.skeletons)
    if joints is not None:
        joint_pos = joints.angles(joint_pos)
    elif labels:
        joint_pos = joint_pos[:, in_numbered_order(labels)]
    if body_pos.shape[1] % 3 or body_quat.shape[1] % 4:
        raise InputError("body_pos.csv needs 3 columns for each body and body_quat.csv 4; export it again")
    body_pos, body_quat = body_pos.reshape(len(body_pos), -1, 3), body_quat.reshape(len(body_quat), -1, 4)

    metadata = path / "metadata.txt"
    text = metadata.read_text("utf-8-sig") if metadata.exists() else ""
    listed = re.search(r"Body part indexes:\s*\[([\d\s,]*)\]", text)
    bodies = re.findall(r"\d+", listed[1]) if listed else ["0"]
    if "0" not in bodies[: min(body_pos.shape[1], body_quat.shape[1])]:
        raise InputError("metadata.txt does not list the root, body 0, among its bodies; export it with that body")
    root = bodies.index("0")
    rate = re.search(r"^fps:\s*(\d+\.?\d*)", text, re.IGNORECASE | re.MULTILINE)
    fps = float(rate[1]) if rate else _FPS if clock is None or clock.agrees_with(_FPS) else clock.fps
    root_pos, root_quat = body_pos[:, root], body_quat[:, root]
    recording = Recording("SONIC folder", root_pos, root_quat, joint_pos, fps, "wxyz", "isaac", body_pos=body_pos)
    return [replace(recording, joint_names=joints.names if joints else None, clock=clock)]


def _table(file: Path, options: ReadOptions) -> Table:
    with error_context(file.name):
        return read_table(file, options.skeletons[0])
