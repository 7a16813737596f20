"""HumanoidArena's numbers: the state that a camera policy sees, its `semantic_v3` action, and an episode's seed.

Joints are in Isaac Lab's order, and headings are counted from the episode's first. Poses are MuJoCo's `qpos`.
"""

import hashlib
from functools import cache

import numpy as np

from motion_lib.clip import root_rotation
from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL, Skeleton

FPS = 50.0
"""Actions a second."""
LATENT_SIZE = 64
HANDS = ("left", "right")

# The columns of an action. Two for the move come first, and one for each hand last.
_HEIGHT, _ROTATION = 2, slice(3, 9)
_JOINTS = slice(9, -len(HANDS))
_MIN_UPRIGHTNESS = 1e-6


def episode_digest(task: str, seed: int, repeat: int) -> str:
    """An episode's identity. Neither the policy nor the mode is part of it, so episodes pair across both."""
    return hashlib.sha256(f"{task}|{seed}|{repeat}".encode()).hexdigest()


def episode_seed(task: str, seed: int, repeat: int) -> int:
    return int(episode_digest(task, seed, repeat)[-8:], 16) & 0x7FFFFFFF


def state_names(robot: Skeleton) -> list[str]:
    joints = [f"state.{field}.{joint}" for field in ("dof_pos", "dof_vel") for joint in robot.joints_in("isaac")]
    return [*(f"state.root_heading_canonical_rot6d.{i}" for i in range(6)), *joints]


def action_names(robot: Skeleton) -> list[str]:
    return [
        *(f"action.root_ref_base_local_xy_delta.{axis}" for axis in "xy"),
        "action.root_z",
        *(f"action.root_ref_rot6d.{i}" for i in range(6)),
        *(f"action.joint_pos.{joint}" for joint in robot.joints_in("isaac")),
        *(f"action.hand_binary.{hand}" for hand in HANDS),
    ]


def heading_of(qpos: np.ndarray) -> np.ndarray:
    """[...], the angle about z of the root's forward axis, for poses [..., nq]."""
    forward = _matrices(qpos)[..., 0]
    return np.arctan2(forward[..., 1], forward[..., 0])


def encode_states(robot: Skeleton, qpos: np.ndarray, qvel: np.ndarray, start_heading: float = 0.0) -> np.ndarray:
    """float32 [..., 6 + 2 x joints]: the root's rot6d, the joint angles and the joint speeds."""
    order = _isaac_order(robot)
    parts = _rot6d(_matrices(qpos), start_heading), qpos[..., ROOT_QPOS + order], qvel[..., ROOT_QVEL + order]
    return np.concatenate(parts, axis=-1, dtype=np.float32)


def encode_actions(
    robot: Skeleton, qpos: np.ndarray, previous: np.ndarray | None = None, start_heading: float = 0.0
) -> np.ndarray:
    """float32 [..., frames, 11 + joints]: the actions that stand for reference frames [..., frames, nq], hands open.

    Args:
        previous: [..., nq], the frame before the first. None: the episode starts here.
    """
    before = qpos[..., :1, :3] if previous is None else previous[..., None, :3]
    matrices, moves = _matrices(qpos), np.diff(qpos[..., :3].astype(np.float64), axis=-2, prepend=before)
    parts = (
        (matrices * moves[..., None]).sum(axis=-2)[..., :2],  # In the frame of the root that has moved.
        qpos[..., 2:3],
        _rot6d(matrices, start_heading),
        qpos[..., ROOT_QPOS + _isaac_order(robot)],
        np.zeros((*qpos.shape[:-1], len(HANDS))),
    )
    return np.concatenate(parts, axis=-1, dtype=np.float32)


def decode_actions(robot: Skeleton, actions: np.ndarray, previous: np.ndarray | None = None) -> np.ndarray:
    """float32 [..., frames, nq], the inverse of `encode_actions`. The root's path is summed and never corrected.

    Args:
        previous: [..., 3 or more], the root's position on the frame before the first. None: above the origin, at the
            first action's height.

    Raises:
        ValueError: If the six numbers of a rotation do not span a plane.
    """
    root = np.moveaxis(actions[..., : _JOINTS.start], -1, 0).astype(np.float64, order="C")  # [columns, ..., frames]
    x_axis = _unit(root[_ROTATION][0::2])
    z_axis = _unit(_cross(x_axis, root[_ROTATION][1::2]))
    y_axis = _cross(z_axis, x_axis)

    heights = root[_HEIGHT]
    rises = np.diff(heights, prepend=heights[..., :1] if previous is None else previous[..., 2:3])
    moves = root[0] * x_axis + root[1] * y_axis
    # The move along the root's own z is not sent. It is what the change of height leaves over.
    uprightness = np.copysign(np.maximum(np.abs(z_axis[2]), _MIN_UPRIGHTNESS), z_axis[2])
    moves += (rises - moves[2]) / uprightness * z_axis

    qpos = np.empty((*actions.shape[:-1], robot.model.nq), np.float32)
    for axis in range(2):
        qpos[..., axis] = moves[axis].cumsum(axis=-1) + (0 if previous is None else previous[..., axis, None])
    qpos[..., 2] = heights
    qpos[..., 3:ROOT_QPOS] = np.moveaxis(_quaternions(x_axis, y_axis, z_axis), 0, -1)
    qpos[..., ROOT_QPOS:] = actions[..., _JOINTS].take(np.argsort(_isaac_order(robot)), axis=-1)
    return qpos


@cache
def _isaac_order(robot: Skeleton) -> np.ndarray:
    return np.array([robot.joint_names.index(name) for name in robot.joints_in("isaac")])


def _matrices(qpos: np.ndarray) -> np.ndarray:
    return (
        root_rotation(qpos.reshape(-1, qpos.shape[-1]).astype(np.float64)).as_matrix().reshape(*qpos.shape[:-1], 3, 3)
    )


def _rot6d(matrices: np.ndarray, start_heading: float) -> np.ndarray:
    """The first two columns, row by row."""
    x, y, z = (matrices[..., row, :2] for row in range(3))
    cosine, sine = np.cos(start_heading), np.sin(start_heading)
    return np.concatenate([cosine * x + sine * y, cosine * y - sine * x, z], axis=-1)


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Here and below, vectors are [components, ...]: NumPy is several times slower along a short last axis."""
    return np.stack([first[i - 2] * second[i - 1] - first[i - 1] * second[i - 2] for i in range(3)])


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(sum(vectors * vectors))
    if (lengths < 1e-8).any():
        raise ValueError("columns 3 to 8 of an action are no rotation; the identity is 1 0 0 1 0 0")
    return vectors / lengths


def _quaternions(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """wxyz with w >= 0, of the rotations that have these columns. SciPy's check of them would take a tenth of a run."""
    wx, wy, wz, xy, xz, yz = y[2] - z[1], z[0] - x[2], x[1] - y[0], x[1] + y[0], z[0] + x[2], y[2] + z[1]
    squares = [1 + x[0] + y[1] + z[2], 1 + x[0] - y[1] - z[2], 1 - x[0] + y[1] - z[2], 1 - x[0] - y[1] + z[2]]
    # Each row of 4 q q' is a multiple of q. They add up to 4 on the diagonal, so one has at least 1 there.
    rows = [[squares[0], wx, wy, wz], [wx, squares[1], xy, xz], [wy, xy, squares[2], yz], [wz, xz, yz, squares[3]]]
    quats = _unit(np.select([square >= 1 for square in squares[:3]], np.array(rows[:3]), np.array(rows[3])))
    return np.where(quats[0] < 0, -quats, quats)
