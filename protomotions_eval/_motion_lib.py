"""The public names that live in `motion_lib`: the lazy export list can only point inside this package."""

from motion_lib.clip import Clip
from motion_lib.errors import InputError
from motion_lib.library import ClipInfo, MotionLib

__all__ = ["Clip", "ClipInfo", "InputError", "MotionLib"]
