"""Converts a recording to a clip. Each convention is read from the file, inferred, or else asked of the user."""

from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from motion_lib import JointOrder, QuatOrder, evidence
from motion_lib.clip import Clip, check_fps, check_frames
from motion_lib.defects import check_has_root_position, check_placement
from motion_lib.errors import InputError
from motion_lib.evidence import MIN_BODIES, QUAT_ORDERS, BodyEvidence, FloorEvidence, as_wxyz
from motion_lib.formats.recording import MAX_CLIP_BYTES, Recording, bare
from motion_lib.options import ReadOptions, ReadSettings, Source
from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL, Skeleton

_STORED, _STATED, _BY_FORMAT, _BY_BODIES, _BY_FLOOR = "stored", "stated", "format", "bodies", "floor"
_NO_EVIDENCE = BodyEvidence(None, None)

Value = TypeVar("Value")


class _Convention(NamedTuple, Generic[Value]):
    value: Value
    basis: str


class Interpreted(NamedTuple):
    clip: Clip
    reading: str
    """Describes the file's format and conventions, and how each convention was determined."""
    relied_on: ReadSettings
    """The settings that the user has to give to get this clip again."""


def interpret(recording: Recording, source: Source, options: ReadOptions) -> Interpreted:
    stated = source.stated
    skeleton, recording = _match_skeleton(recording, options)
    rows, recording = _trimmed(recording, stated)
    check_frames(rows)
    fps = _fps(recording, stated)
    check_has_root_position(recording.root_pos)

    bodies: BodyEvidence | None = _NO_EVIDENCE
    if recording.body_pos is not None and recording.body_pos.shape[1] >= MIN_BODIES:
        bodies = evidence.infer_from_bodies(rows, recording.body_pos, recording.bodies_in_root_frame, skeleton)
    joint_order = _joint_order(recording, source, bodies, rows[:, ROOT_QPOS:], skeleton)
    stored_columns = np.array(evidence.joint_columns(skeleton, joint_order.value))
    rows[:, ROOT_QPOS:] = rows[:, ROOT_QPOS + stored_columns]
    # Placement is checked first, because the floor shows the quaternion order only of a motion that is on it.
    known = recording.quat_order if recording.is_quat_order_certain else (bodies or _NO_EVIDENCE).quat_order
    check_placement([as_wxyz(rows, order) for order in QUAT_ORDERS if known in (None, order)], skeleton)
    quat_order = _quat_order(recording, source, bodies or _NO_EVIDENCE, rows, fps.value, skeleton)

    kept = np.array([skeleton.joint_names.index(name) for name in options.skeleton.joint_names])
    qpos = _with_joints(as_wxyz(rows, quat_order.value), ROOT_QPOS, kept)
    qvel = None if recording.qvel is None else _with_joints(recording.qvel, ROOT_QVEL, stored_columns[kept])
    joints = "named joints" if joint_order.basis == _STORED else "{} order ({})".format(*joint_order)
    found = {"fps": fps, "quat_order": quat_order, "joint_order": joint_order}
    return Interpreted(
        Clip(recording.name or source.path.stem, qpos, fps.value, qvel, source.path),
        f"{recording.format}, {fps.value:.5g} fps ({fps.basis}), {quat_order.value} ({quat_order.basis}), {joints}",
        ReadSettings(
            trim_start=stated.trim_start,
            trim_end=stated.trim_end or None,
            frame_per_step=(stated.frame_per_step and fps.value != options.control_fps) or None,
            **{key: value for key, (value, basis) in found.items() if basis == _STATED},
        ),
    )


def _with_joints(table: np.ndarray, root_width: int, joints: np.ndarray | list[int]) -> np.ndarray:
    return np.hstack([table[:, :root_width], table[:, root_width:][:, joints]])


def _match_skeleton(recording: Recording, options: ReadOptions) -> tuple[Skeleton, Recording]:
    """Returns the robot that matches the recording, and the recording with any named joints in that robot's order."""
    if recording.joint_pos.size * np.float32().nbytes > MAX_CLIP_BYTES:
        raise InputError(f"it unpacks to more than the limit of {MAX_CLIP_BYTES >> 20} MiB; split it")
    count, wanted = recording.joint_pos.shape[1], options.skeleton.joint_names
    if recording.joint_names is None:
        for skeleton in options.skeletons:
            if len(skeleton.joint_names) == count:
                return skeleton, recording
        raise InputError(f"it has {count} joints and the robot has {len(wanted)}; retarget it to this robot")

    named = [bare(name) for name in recording.joint_names]
    for skeleton in options.skeletons:
        if all(named.count(bare(name)) == 1 for name in skeleton.joint_names):
            columns = [named.index(bare(name)) for name in skeleton.joint_names]
            qvel = None if recording.qvel is None else _with_joints(recording.qvel, ROOT_QVEL, columns)
            joint_pos = recording.joint_pos[:, columns]
            return skeleton, replace(recording, joint_pos=joint_pos, joint_names=skeleton.joint_names, qvel=qvel)
    odd = next(name for name in wanted if named.count(bare(name)) != 1)
    raise InputError(f"it names {odd} {named.count(bare(odd))} times; name each of the robot's joints once")


def _trimmed(recording: Recording, stated: ReadSettings) -> tuple[np.ndarray, Recording]:
    """Returns the trimmed float64 rows of position, quaternion and joint angles, and the trimmed recording."""
    frames, start, end = len(recording.root_pos), stated.trim_start or 0, stated.trim_end or 0
    if start + end and frames - start - end < 2:
        raise InputError(f"trimming {start + end} of its {frames} frames leaves fewer than 2; trim less")
    kept = slice(start, frames - end)
    with np.errstate(invalid="ignore"):
        rows = np.hstack([recording.root_pos, recording.root_quat, recording.joint_pos], dtype=np.float64)[kept]
    body_pos, qvel = (None if array is None else array[kept] for array in (recording.body_pos, recording.qvel))
    root_pos, root_quat, joint_pos = np.hsplit(rows, [3, ROOT_QPOS])
    cut = replace(recording, root_pos=root_pos, root_quat=root_quat, joint_pos=joint_pos, body_pos=body_pos, qvel=qvel)
    return rows, cut


def _fps(recording: Recording, stated: ReadSettings) -> _Convention[float]:
    clock = recording.clock
    if recording.fps is not None:
        found = _Convention(recording.fps, _STORED)
    elif stated.fps is not None:
        found = _Convention(stated.fps, _STATED)
    elif clock is not None:
        found = _Convention(clock.fps, _STORED)
    else:
        kind = "a CSV" if "CSV" in recording.format else "it"
        raise InputError(f"{kind} stores no frame rate; pass --fps (G1 Moves: 60, LAFAN1, Kimodo: 30, BONES-SEED: 120)")
    check_fps(found.value)
    if clock is not None and not clock.agrees_with(found.value):
        fix = "leave out --fps, or set fps for it in a manifest" if found.basis == _STATED else "correct one of them"
        raise InputError(
            f"its time column gives {clock.fps:g} fps and the {found.basis} rate is {found.value:g} fps; {fix}"
        )
    return found


def _joint_order(
    recording: Recording, source: Source, bodies: BodyEvidence | None, joint_pos: np.ndarray, skeleton: Skeleton
) -> _Convention[JointOrder]:
    flagged = source.defaults.joint_order
    if recording.joint_names is not None:
        return _Convention("mujoco", _STORED)
    if source.entry.joint_order is not None:
        return _Convention(source.entry.joint_order, _STATED)
    if bodies is None and flagged is None:
        raise InputError(
            "its body positions are not where its joint angles put them, in MuJoCo's order or in Isaac's; "
            "check that it is for this robot, and pass --joint-order to trust the angles"
        )
    if bodies is not None and bodies.joint_order is not None:
        return _Convention(bodies.joint_order, _BY_BODIES)

    usual, in_range = recording.joint_order, evidence.order_within_limits(joint_pos, skeleton)
    # A flag may be meant for other files, so it overrides a format's order only if the data contradicts that order.
    if flagged is not None and (usual is None or bodies is None or in_range == flagged):
        chosen = _Convention(flagged, _STATED)
    else:
        chosen = _Convention(usual or "mujoco", _BY_FORMAT)
    if in_range not in (None, chosen.value):
        raise InputError(_conflict("its joints exceed their limits", "joint_order", chosen.value, in_range, flagged))
    return chosen


def _quat_order(
    recording: Recording, source: Source, bodies: BodyEvidence, rows: np.ndarray, fps: float, skeleton: Skeleton
) -> _Convention[QuatOrder]:
    if source.entry.quat_order is not None and not recording.is_quat_order_certain:
        return _Convention(source.entry.quat_order, _STATED)
    if bodies.quat_order is not None:
        return _Convention(bodies.quat_order, _BY_BODIES)

    usual, flagged = recording.quat_order, source.defaults.quat_order
    floor = FloorEvidence(None) if recording.is_quat_order_certain else evidence.infer_from_floor(rows, fps, skeleton)
    claimed = usual or flagged
    if claimed is None:
        if floor.order is None:
            raise InputError(
                "its motion does not show whether the quaternions are xyzw or wxyz; "
                "pass --quat-order xyzw (Unitree, LAFAN1, G1 Moves) or --quat-order wxyz (Kimodo, MuJoCo)"
            )
        return _Convention(floor.order, _BY_FLOOR)
    if not floor.is_strong or floor.order == claimed:
        return _Convention(claimed, _BY_FORMAT if usual else _STATED)
    if flagged is not None and floor.order == flagged:
        return _Convention(flagged, _STATED)
    raise InputError(_conflict("it floats or skates", "quat_order", claimed, floor.order, flagged))


def _conflict(symptom: str, key: str, claimed: str, shown: str | None, flagged: str | None) -> str:
    flag = "--" + key.replace("_", "-")
    fix = f"pass {flag} {shown}" if flagged is None else f"leave out {flag} {flagged}"
    return f"{symptom} when read in {claimed} order and not in {shown} order; {fix}, or set {key} for it in a manifest"
