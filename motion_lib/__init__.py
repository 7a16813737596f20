"""Reads clip files into reference frames. It needs no GPU, and imports torch only to open torch files."""

from typing import Literal

JointOrder = Literal["mujoco", "isaac"]
QuatOrder = Literal["xyzw", "wxyz"]
PACKED_SUFFIX = ".motionlib"
