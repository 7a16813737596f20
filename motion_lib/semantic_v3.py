"""Decodes the root's part of HumanoidArena's `semantic_v3` action: its displacement, height and rotation."""

import numpy as np

ROOT_NAMES = [
    *(f"action.root_ref_base_local_xy_delta.{axis}" for axis in "xy"),
    "action.root_z",
    *(f"action.root_ref_rot6d.{i}" for i in range(6)),
]
JOINT_PREFIX = "action.joint_pos."
_MIN_UPRIGHTNESS = 1e-6


@np.errstate(all="ignore")
def decode_root(actions: np.ndarray, previous: np.ndarray | None = None) -> np.ndarray:
    """Returns root poses [..., frames, 7], position and wxyz quaternion, by summing the displacements.

    A frame is NaN if its numbers are not finite, or if the two vectors of its 6D rotation do not span a plane.

    Args:
        previous: [..., 3 or more], the root's position on the frame before the first. None: above the origin, at the
            first action's height.
    """
    root = np.moveaxis(actions[..., : len(ROOT_NAMES)], -1, 0).astype(np.float64, order="C")  # [columns, ..., frames]
    heights, rotation = root[2], root[3:]
    x_axis = _unit(rotation[0::2])
    z_axis = _unit(_cross(x_axis, rotation[1::2]))
    y_axis = _cross(z_axis, x_axis)

    rises = np.diff(heights, prepend=heights[..., :1] if previous is None else previous[..., 2:3])
    moves = root[0] * x_axis + root[1] * y_axis
    # The action omits the displacement along the root's own z axis, so it is solved from the change of height.
    uprightness = np.copysign(np.maximum(np.abs(z_axis[2]), _MIN_UPRIGHTNESS), z_axis[2])
    moves += (rises - moves[2]) / uprightness * z_axis

    path = [np.nancumsum(moves[i], axis=-1) + (0 if previous is None else previous[..., i, None]) for i in range(2)]
    poses = np.stack([*path, heights, *_quaternions(x_axis, y_axis, z_axis)])
    return np.moveaxis(np.where(np.isfinite(moves).all(axis=0), poses, np.nan), 0, -1)


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the cross product of vectors [3, ...]. NumPy would be several times slower along a short last axis."""
    return np.stack([first[i - 2] * second[i - 1] - first[i - 1] * second[i - 2] for i in range(3)])


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(sum(vectors * vectors))
    return vectors / np.where(lengths < 1e-8, np.nan, lengths)


def _quaternions(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Converts rotation matrix columns to wxyz with w >= 0. SciPy's input checks would take a tenth of a run."""
    wx, wy, wz, xy, xz, yz = y[2] - z[1], z[0] - x[2], x[1] - y[0], x[1] + y[0], z[0] + x[2], y[2] + z[1]
    squares = [1 + x[0] + y[1] + z[2], 1 + x[0] - y[1] - z[2], 1 - x[0] + y[1] - z[2], 1 - x[0] - y[1] + z[2]]
    # Each row of 4 q q' is a multiple of q. The diagonal sums to 4, so some row has a diagonal entry of at least 1.
    rows = [[squares[0], wx, wy, wz], [wx, squares[1], xy, xz], [wy, xy, squares[2], yz], [wz, xz, yz, squares[3]]]
    quats = _unit(np.select([square >= 1 for square in squares[:3]], np.array(rows[:3]), np.array(rows[3])))
    return np.where(quats[0] < 0, -quats, quats)
