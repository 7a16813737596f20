"""The root's part of HumanoidArena's `semantic_v3` action: its move, its height and its rotation."""

import numpy as np
from scipy.spatial.transform import Rotation

ROOT_NAMES = [
    *(f"action.root_ref_base_local_xy_delta.{axis}" for axis in "xy"),
    "action.root_z",
    *(f"action.root_ref_rot6d.{i}" for i in range(6)),
]
JOINT_PREFIX = "action.joint_pos."
_MIN_UPRIGHTNESS = 1e-6


@np.errstate(all="ignore")
def decode_root(actions: np.ndarray, previous: np.ndarray | None = None) -> np.ndarray:
    """[..., frames, 7], position and wxyz quaternion. The path is summed and never corrected.

    A frame whose numbers are not finite, or whose rotation's six do not span a plane, holds NaN.

    Args:
        previous: [..., 3 or more], the root's position on the frame before the first. None: above the origin, at the
            first action's height.
    """
    heights, rotation = actions[..., 2].astype(np.float64), actions[..., 3:9].astype(np.float64)
    x_axis = _unit(rotation[..., 0::2])
    z_axis = _unit(np.cross(x_axis, rotation[..., 1::2]))
    y_axis = np.cross(z_axis, x_axis)

    rises = np.diff(heights, prepend=heights[..., :1] if previous is None else previous[..., 2:3])
    moves = actions[..., 0:1] * x_axis + actions[..., 1:2] * y_axis
    # The move along the root's own z is not sent. It is what the change of height leaves over.
    uprightness = np.copysign(np.maximum(np.abs(z_axis[..., 2]), _MIN_UPRIGHTNESS), z_axis[..., 2])
    moves += ((rises - moves[..., 2]) / uprightness)[..., None] * z_axis
    path = np.nancumsum(moves[..., :2], axis=-2) + (0 if previous is None else previous[..., None, :2])

    is_pose, poses = np.isfinite(moves).all(axis=-1), np.full((*heights.shape, 7), np.nan)
    turns = Rotation.from_matrix(np.stack([x_axis, y_axis, z_axis], axis=-1)[is_pose])
    poses[is_pose] = np.column_stack(
        [path[is_pose], heights[is_pose], turns.as_quat(canonical=True, scalar_first=True)]
    )
    return poses


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.where(lengths < 1e-8, np.nan, vectors / lengths)
