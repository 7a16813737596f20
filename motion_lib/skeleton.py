"""What clip readers need to know about a robot."""

import mujoco
import numpy as np

ROOT_QPOS = 7
"""Position and wxyz quaternion: the columns of `qpos` before the joint angles."""
ROOT_QVEL = 6
"""World-frame linear and root-frame angular velocity: the columns of `qvel` before the joint speeds."""


class Skeleton:
    """A free root and a tree of hinges. Link 0 is the root; the world is not a link."""

    def __init__(self, model: mujoco.MjModel) -> None:
        self.model = model
        self.joint_names: tuple[str, ...] = tuple(model.joint(i).name for i in range(1, model.njnt))
        self.link_names: tuple[str, ...] = tuple(model.body(i).name for i in range(1, model.nbody))

    def link_offsets(self, joint_pos: np.ndarray) -> np.ndarray:
        """Link origins in the root's frame: [frames, joints] -> [frames, links, 3]."""
        data = mujoco.MjData(self.model)
        data.qpos[:ROOT_QPOS] = (0, 0, 0, 1, 0, 0, 0)
        offsets = np.empty((len(joint_pos), len(self.link_names), 3))
        for frame, angles in enumerate(joint_pos):
            data.qpos[ROOT_QPOS:] = angles
            mujoco.mj_kinematics(self.model, data)
            offsets[frame] = data.xpos[1:]
        return offsets
