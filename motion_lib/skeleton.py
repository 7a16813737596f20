"""The kinematic tree of a robot, which is all that clip readers need of it."""

import threading
from functools import lru_cache

import mujoco
import numpy as np

from motion_lib import JointOrder

ROOT_QPOS = 7
"""Position and wxyz quaternion: the columns of `qpos` before the joint angles."""
ROOT_QVEL = 6
"""World-frame linear and root-frame angular velocity: the columns of `qvel` before the joint speeds."""
ANKLE_HEIGHT = 0.035
"""The height in metres of the lowest link's origin when the robot stands."""


class Skeleton:
    """A free root and a tree of hinges. Link 0 is the root; the world is not a link."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self.model = model
        self.joint_names: tuple[str, ...] = tuple(model.joint(i).name for i in range(1, model.njnt))
        self.link_names: tuple[str, ...] = tuple(model.body(i).name for i in range(1, model.nbody))

    def joints_in(self, order: JointOrder) -> tuple[str, ...]:
        """Returns the joint names in a simulator's order: depth first for MuJoCo, breadth first for Isaac."""
        if order == "mujoco":
            return self.joint_names
        depths = [0]
        for parent in self.model.body_parentid[1:]:
            depths.append(depths[parent] + 1)
        return tuple(self.joint_names[i] for i in np.argsort(np.take(depths, self.model.jnt_bodyid[1:]), kind="stable"))

    def past_limits(self, joint_pos: np.ndarray) -> np.ndarray:
        """Returns how far each angle [frames, joints] lies outside its joint's range, in radians."""
        low, high = np.where(self.model.jnt_limited[1:, None], self.model.jnt_range[1:], [-np.inf, np.inf]).T
        return np.abs(joint_pos - joint_pos.clip(low, high))

    def link_offsets(self, joint_pos: np.ndarray) -> np.ndarray:
        """Returns link origins [frames, links, 3] in the root's frame, for joint angles [frames, joints]."""
        return self.link_poses(joint_pos)[0]

    def link_poses(self, joint_pos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns link origins [frames, links, 3] and wxyz quaternions [frames, links, 4] in the root's frame."""
        data = _scratch(self, threading.get_ident())
        data.qpos[:ROOT_QPOS] = (0, 0, 0, 1, 0, 0, 0)
        offsets, quats = (np.empty((len(joint_pos), len(self.link_names), width)) for width in (3, 4))
        angles, xpos, xquat = data.qpos[ROOT_QPOS:], data.xpos[1:], data.xquat[1:]
        for frame, row in enumerate(joint_pos):
            angles[:] = row
            mujoco.mj_kinematics(self.model, data)
            offsets[frame], quats[frame] = xpos, xquat
        return offsets, quats


@lru_cache(maxsize=4)
def _scratch(skeleton: Skeleton, thread: int) -> mujoco.MjData:
    """Returns a cached `MjData` for a thread. Creating one takes longer than the kinematics of a short clip."""
    return mujoco.MjData(skeleton.model)
