"""A setting with a value for each joint."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeFloat

from motion_lib.errors import InputError

PerJoint = float | tuple[float, ...] | dict[str, float]
"""One number for all joints, a list, or regular expressions on joint names, of which the first match counts."""
NonNegativePerJoint = NonNegativeFloat | tuple[NonNegativeFloat, ...] | dict[str, NonNegativeFloat]


def per_joint(setting: str, value: PerJoint | None, joint_names: Sequence[str], default: ArrayLike) -> np.ndarray:
    """The values [joints]. A joint that gets none keeps `default`."""
    joints = len(joint_names)
    if isinstance(value, tuple) and len(value) != joints:
        raise InputError(f"{setting} has {len(value)} entries; give one for each of {joints} joints")
    if not isinstance(value, dict):
        return np.full(joints, default if value is None else value, float)
    values = np.full(joints, default, float)
    for pattern, number in reversed(value.items()):
        try:
            matched = [re.fullmatch(pattern, name) is not None for name in joint_names]
        except re.error as error:
            raise InputError(f"{setting}: {pattern!r} is no regular expression ({error}); write .* for any") from None
        if not any(matched):
            raise InputError(f"{setting}: {pattern!r} matches no joint; choose from {', '.join(joint_names)}")
        values[matched] = number
    return values
