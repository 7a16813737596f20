"""HumanoidArena's layouts: the state that a camera policy sees, its `semantic_v3` action, and an episode's seed.

Joints are in Isaac Lab's order, and headings are counted from the episode's first. Poses are MuJoCo's `qpos`.
"""

import hashlib
from functools import cache

import numpy as np

from motion_lib.clip import root_rotation
from motion_lib.semantic_v3 import JOINT_PREFIX, ROOT_NAMES, decode_root
from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL, Skeleton

FPS = 50.0
"""The number of actions a second."""
LATENT_SIZE = 64
HANDS = ("left", "right")

_JOINTS = slice(len(ROOT_NAMES), -len(HANDS))  # The columns of an action between the root's and the hands'.


def episode_digest(task: str, seed: int, repeat: int) -> str:
    """Returns an episode's hash. Neither the policy nor the mode is part of it, so episodes pair across both."""
    return hashlib.sha256(f"{task}|{seed}|{repeat}".encode()).hexdigest()


def episode_seed(task: str, seed: int, repeat: int) -> int:
    return int(episode_digest(task, seed, repeat)[-8:], 16) & 0x7FFFFFFF


def state_names(robot: Skeleton) -> list[str]:
    joints = [f"state.{field}.{joint}" for field in ("dof_pos", "dof_vel") for joint in robot.joints_in("isaac")]
    return [*(f"state.root_heading_canonical_rot6d.{i}" for i in range(6)), *joints]


def action_names(robot: Skeleton) -> list[str]:
    return [
        *ROOT_NAMES,
        *(JOINT_PREFIX + joint for joint in robot.joints_in("isaac")),
        *(f"action.hand_binary.{hand}" for hand in HANDS),
    ]


def heading_of(qpos: np.ndarray) -> np.ndarray:
    """Returns the angle [...] about z of the root's forward axis, for poses [..., nq]."""
    forward = _matrices(qpos)[..., 0]
    return np.arctan2(forward[..., 1], forward[..., 0])


def encode_states(robot: Skeleton, qpos: np.ndarray, qvel: np.ndarray, start_heading: float = 0.0) -> np.ndarray:
    """Returns float32 [..., 6 + 2 x joints]: the root's rot6d, the joint angles and the joint speeds."""
    order = _isaac_order(robot)
    parts = _rot6d(_matrices(qpos), start_heading), qpos[..., ROOT_QPOS + order], qvel[..., ROOT_QVEL + order]
    return np.concatenate(parts, axis=-1, dtype=np.float32)


def encode_actions(robot: Skeleton, qpos: np.ndarray, previous: np.ndarray | None = None) -> np.ndarray:
    """float32 [..., frames, 11 + joints]: the actions that stand for reference frames [..., frames, nq], hands open.

    Args:
        previous: [..., nq], the frame before the first. None: the episode starts here.
    """
    before = qpos[..., :1, :3] if previous is None else previous[..., None, :3]
    matrices, moves = _matrices(qpos), np.diff(qpos[..., :3].astype(np.float64), axis=-2, prepend=before)
    parts = (
        (matrices * moves[..., None]).sum(axis=-2)[..., :2],  # The move is given in the root's frame after it.
        qpos[..., 2:3],
        _rot6d(matrices),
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
    root = decode_root(actions, previous)
    if np.isnan(root).any():
        raise ValueError("columns 3 to 8 of an action are no rotation; the identity is 1 0 0 1 0 0")
    joints = actions[..., _JOINTS].take(np.argsort(_isaac_order(robot)), axis=-1)
    return np.concatenate([root, joints], axis=-1, dtype=np.float32)


@cache
def _isaac_order(robot: Skeleton) -> np.ndarray:
    return np.array([robot.joint_names.index(name) for name in robot.joints_in("isaac")])


def _matrices(qpos: np.ndarray) -> np.ndarray:
    poses = qpos.reshape(-1, qpos.shape[-1]).astype(np.float64)
    return root_rotation(poses).as_matrix().reshape(*qpos.shape[:-1], 3, 3)


def _rot6d(matrices: np.ndarray, start_heading: float = 0.0) -> np.ndarray:
    """Returns the first two columns of each rotation matrix, row by row."""
    x, y, z = (matrices[..., row, :2] for row in range(3))
    cosine, sine = np.cos(start_heading), np.sin(start_heading)
    return np.concatenate([cosine * x + sine * y, cosine * y - sine * x, z], axis=-1)
