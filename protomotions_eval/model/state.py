"""What observations and metrics read, as torch tensors and as the same memory seen from Warp."""

from typing import NamedTuple

import torch
import warp as wp

from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL

# The fault bits that a simulator or an env reports.
NON_FINITE = 1
"""The world met NaN or blew up."""
CONSTRAINT_OVERFLOW = 2
"""The world had more constraints than its buffer holds, and lost some."""
CONTACT_OVERFLOW = 4
"""The pool of contacts that all worlds share was full, so any of them may have lost some."""
OVERFLOW = CONSTRAINT_OVERFLOW | CONTACT_OVERFLOW


class TrackingState(NamedTuple):
    """Every env's robot and its reference at the current frame. SI units, world frame, z up.

    Bodies are in the order of `Robot.body_names` and joints in that of `Robot.joint_names`; only actions are
    in the policy's order.
    """

    qpos: torch.Tensor
    """[envs, 7 + joints], in MuJoCo's layout: see `Simulator`."""
    qvel: torch.Tensor
    """[envs, 6 + joints]"""
    body_pose: torch.Tensor
    """[envs, bodies, 7]: position, then quaternion (xyzw)."""
    ref_qpos: torch.Tensor
    ref_qvel: torch.Tensor
    ref_body_pose: torch.Tensor
    action: torch.Tensor
    """[envs, joints], the policy's latest output. Zero when an episode starts."""
    previous_action: torch.Tensor
    target: torch.Tensor
    """[envs, joints], the angles that the servos were last told to hold."""
    age: torch.Tensor
    """int32 [envs], control steps since the episode began."""

    @property
    def body_pos(self) -> torch.Tensor:
        return self.body_pose[..., :3]

    @property
    def ref_body_pos(self) -> torch.Tensor:
        return self.ref_body_pose[..., :3]

    @property
    def joint_pos(self) -> torch.Tensor:
        return self.qpos[:, ROOT_QPOS:]

    @property
    def ref_joint_pos(self) -> torch.Tensor:
        return self.ref_qpos[:, ROOT_QPOS:]

    @property
    def joint_vel(self) -> torch.Tensor:
        return self.qvel[:, ROOT_QVEL:]

    @property
    def ref_joint_vel(self) -> torch.Tensor:
        return self.ref_qvel[:, ROOT_QVEL:]


@wp.struct
class StateArrays:
    qpos: wp.array2d[float]
    qvel: wp.array2d[float]
    body_pose: wp.array2d[wp.transform]
    ref_qpos: wp.array2d[float]
    ref_qvel: wp.array2d[float]
    ref_body_pose: wp.array2d[wp.transform]
    action: wp.array2d[float]
    previous_action: wp.array2d[float]
    target: wp.array2d[float]
    age: wp.array[int]
