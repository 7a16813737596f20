"""Faults of a clip that a score would otherwise blame on the policy."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from motion_lib.clip import Clip, link_positions, root_rotation
from motion_lib.glitches import find_start_glitch
from motion_lib.skeleton import ROOT_QPOS, Skeleton

_SUDDEN_SPEED = 6.0  # m/s
_SUDDEN_TURN = 12.0  # rad/s
_LIMIT_SLACK = 0.05  # rad
_MAX_JOINT_SPEED = 37.0  # rad/s, the G1's fastest motor.
_MAX_DEPTH = 0.01  # m, for a link's origin. An ankle that deep has its sole 4.5 cm under.
_MAX_CLEARANCE = 0.1  # m, for the lowest origin. An ankle that high has its sole 6.5 cm up.
_FLOOR_INTERVAL = 0.1  # s. Kinematics on every frame would take longer than reading the file.


class Defect(NamedTuple):
    kind: str
    """start_glitch, teleport, joint_limit, joint_speed, under_floor or floating."""
    detail: str


def without_start_glitch(clip: Clip, skeleton: Skeleton, trim_start: int | None) -> tuple[Clip, tuple[Defect, ...]]:
    """The clip as it is to be played, and its defects.

    Args:
        trim_start: The frames that the user has had dropped, after which no more are. None: those of a glitch are.
    """
    glitch, first_frame = find_start_glitch(clip), trim_start or 0
    if glitch is None:
        return clip, find_defects(clip, skeleton, first_frame)
    detail = f"{glitch.what} before frame {first_frame + glitch.frame}"
    if trim_start is None:
        first_frame, detail = glitch.frame, f"{detail}, so the clip is played from that frame"
        clip = replace(clip.window(first_frame, len(clip.qpos)), name=clip.name, source=clip.source)
    return clip, (Defect("start_glitch", detail), *find_defects(clip, skeleton, first_frame))


def find_defects(clip: Clip, skeleton: Skeleton, first_frame: int = 0) -> tuple[Defect, ...]:
    """The worst case of each kind. Frames are numbered as in the file, whose frame `first_frame` starts the clip."""
    found = (*_of_root(clip), *_of_joints(clip, skeleton), *_of_floor(clip, skeleton))
    return tuple(Defect(kind, f"{what} at frame {first_frame + frame}") for kind, what, frame in found)


def _of_root(clip: Clip) -> Iterator[tuple[str, str, int]]:
    quat = root_rotation(clip.qpos).as_quat()
    moves = np.linalg.norm(np.diff(clip.qpos[:, :3], axis=0), axis=1)
    turns = 2 * np.arccos(np.abs((quat[1:] * quat[:-1]).sum(axis=1)).clip(max=1))
    for steps, speed, unit in ((moves, _SUDDEN_SPEED, "m"), (turns, _SUDDEN_TURN, "rad")):
        # A sprint or a flip is fast for many frames in a row. A glitch stands out from a neighbour.
        padded = np.pad(steps, 1, mode="reflect")
        jumps = steps * ((steps * clip.fps > speed) & (steps > 2 * np.minimum(padded[:-2], padded[2:])))
        if jumps.any():
            yield "teleport", f"the root jumps {jumps.max():.2f} {unit}", int(jumps.argmax()) + 1
            return


def _of_joints(clip: Clip, skeleton: Skeleton) -> Iterator[tuple[str, str, int]]:
    joint_pos = clip.qpos[:, ROOT_QPOS:]
    speeds = np.abs(np.diff(joint_pos, axis=0, prepend=joint_pos[:1])) * clip.fps
    for kind, values, limit, what in (
        ("joint_limit", skeleton.past_limits(joint_pos), _LIMIT_SLACK, "{} is {:.2f} rad past its limit"),
        ("joint_speed", speeds, _MAX_JOINT_SPEED, "{} turns at {:.0f} rad/s"),
    ):
        frame, joint = divmod(int(values.argmax()), values.shape[1])
        if values[frame, joint] > limit:
            yield kind, what.format(skeleton.joint_names[joint], values[frame, joint]), frame


def _of_floor(clip: Clip, skeleton: Skeleton) -> Iterator[tuple[str, str, int]]:
    stride = max(1, round(clip.fps * _FLOOR_INTERVAL))
    sample = clip.qpos[::stride]
    heights = link_positions(sample, skeleton.link_offsets(sample[:, ROOT_QPOS:]))[..., 2]
    row, link = divmod(int(heights.argmin()), heights.shape[1])
    lowest, name = heights[row, link], skeleton.link_names[link]
    if lowest < -_MAX_DEPTH:
        yield "under_floor", f"{name} is {-lowest:.2f} m under the floor", row * stride
    elif lowest > _MAX_CLEARANCE:
        yield "floating", f"it comes no nearer to the floor than {lowest:.2f} m,", row * stride
