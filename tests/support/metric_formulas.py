"""The metrics' geometry in float64, on MuJoCo's kinematics."""

import numpy as np
from scipy.spatial.transform import Rotation

import protomotions_eval as pe
from tests.support.helpers import posed

ROBOT = pe.g1()
TORSO = ROBOT.body_index("torso_link")
TRACKED = ROBOT.body_indices(ROBOT.description.tracked_bodies)


def bodies(qpos):
    frames = [posed(row) for row in qpos]
    sites = [ROBOT.model.site(name).id for name in ROBOT.description.extra_bodies]
    pos = np.array([np.vstack([data.xpos[1:], data.site_xpos[sites]]) for data in frames])
    return pos, np.array([np.vstack([data.xmat[1:], data.site_xmat[sites]]).reshape(-1, 3, 3) for data in frames])


def from_anchor(pos, rot):
    yaw = np.arctan2(rot[:, TORSO, 1, 0], rot[:, TORSO, 0, 0])
    return np.einsum("tij,tbi->tbj", Rotation.from_rotvec(yaw[:, None] * [0, 0, 1]).as_matrix(), pos - pos[:, [TORSO]])


def aligned_errors(pos, rot, ref_pos, ref_rot):
    """[frames, bodies, 3]. The yaw is the least-squares fit of the reference torso's axes to the robot's."""
    relative = rot[:, TORSO] @ ref_rot[:, TORSO].swapaxes(1, 2)
    yaw = np.arctan2(relative[:, 1, 0] - relative[:, 0, 1], relative[:, 0, 0] + relative[:, 1, 1])
    turns = Rotation.from_rotvec(yaw[:, None] * [0, 0, 1]).as_matrix()
    return np.einsum("tij,tbj->tbi", turns, ref_pos - ref_pos[:, [TORSO]]) - (pos - pos[:, [TORSO]])
