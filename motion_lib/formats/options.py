"""What a reader is told besides the path."""

from dataclasses import dataclass

from motion_lib.conventions import QuatOrder
from motion_lib.skeleton import Skeleton

MAX_CLIP_BYTES = 512 * 2**20
"""The most that one clip file may hold, on disk or unpacked. An hour of the G1 at 120 fps is 150 MB as CSV."""


@dataclass(frozen=True)
class ReadOptions:
    skeleton: Skeleton
    control_fps: float
    fps: float | None = None
    """The frame rate of files that store none."""
    quat_order: QuatOrder | None = None
    """The quaternion order of CSV files. None: prove it from each file's motion."""
