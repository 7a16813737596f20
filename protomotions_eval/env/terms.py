"""The built-in observation terms. Each function gives element `i` of its term for one env."""

from typing import Any, Literal, NamedTuple

import warp as wp

from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL
from protomotions_eval.env.kinematics import (
    Tree,
    aligned_error,
    body_velocity,
    gravity_in,
    in_heading_frame,
    position,
    read_vec3,
    relative_yaw,
    roll_pitch,
    rotation,
    to_local,
)
from protomotions_eval.model.robot import Robot
from protomotions_eval.model.state import StateArrays

wp.set_module_options({"enable_backward": False})


@wp.struct
class Layout:
    """The robot's kinematic tree, and the joints and bodies that the policy's terms refer to."""

    tree: Tree
    robot_joints: wp.array[int]  # [joints], the robot's index of each of the policy's joints.
    default_pos: wp.array[float]
    anchor: int
    tracked: wp.array[int]
    feet: wp.array[int]
    imu_offset: wp.vec3  # In the root's frame.


@wp.func
def joint_pos(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return state.qpos[env, ROOT_QPOS + layout.robot_joints[i]] - layout.default_pos[i]


@wp.func
def joint_vel(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return state.qvel[env, ROOT_QVEL + layout.robot_joints[i]]


@wp.func
def actions(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return state.action[env, i]


@wp.func
def base_lin_vel(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    """The linear velocity at the IMU, which is offset from the root's origin, in the root's frame."""
    at_origin = to_local(state.body_pose[env, 0], read_vec3(state.qvel, env, 0))
    return (at_origin + wp.cross(read_vec3(state.qvel, env, 3), layout.imu_offset))[i]


@wp.func
def root_lin_vel(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return to_local(state.body_pose[env, 0], read_vec3(state.qvel, env, 0))[i]


@wp.func
def base_roll_pitch(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return roll_pitch(state.body_pose[env, 0])[i]


@wp.func
def anchor_quat(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return rotation(state.body_pose[env, layout.anchor])[i]


@wp.func
def base_ang_vel(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return state.qvel[env, 3 + i]


@wp.func
def projected_gravity(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return gravity_in(state.body_pose[env, 0])[i]


@wp.func
def ref_joint_pos(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return state.ref_qpos[env, ROOT_QPOS + layout.robot_joints[i]]


@wp.func
def ref_joint_vel(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return state.ref_qvel[env, ROOT_QVEL + layout.robot_joints[i]]


@wp.func
def command(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    """The reference's joint angles, then its joint speeds."""
    joints = layout.robot_joints.shape[0]
    if i < joints:
        return ref_joint_pos(state, layout, env, i)
    return ref_joint_vel(state, layout, env, i - joints)


@wp.func
def motion_anchor_pos_b(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    anchor = state.body_pose[env, layout.anchor]
    return to_local(anchor, position(state.ref_body_pose[env, layout.anchor]) - position(anchor))[i]


@wp.func
def motion_anchor_ori_b(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    """The first two columns, row by row, of the reference anchor's rotation in the robot's anchor frame."""
    to_anchor = wp.quat_inverse(rotation(state.body_pose[env, layout.anchor]))
    return wp.quat_to_matrix(to_anchor * rotation(state.ref_body_pose[env, layout.anchor]))[i // 2, i % 2]


@wp.func
def ref_base_height(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return position(state.ref_body_pose[env, layout.anchor])[2]


@wp.func
def ref_base_lin_vel_b(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    linear, _angular = body_velocity(layout.tree, state.ref_body_pose, state.ref_qvel, env, layout.anchor)
    return to_local(state.ref_body_pose[env, layout.anchor], linear)[i]


@wp.func
def ref_base_ang_vel_b(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    _linear, angular = body_velocity(layout.tree, state.ref_body_pose, state.ref_qvel, env, layout.anchor)
    return to_local(state.ref_body_pose[env, layout.anchor], angular)[i]


@wp.func
def ref_base_roll_pitch(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return roll_pitch(state.ref_body_pose[env, layout.anchor])[i]


@wp.func
def ref_anchor_quat(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return rotation(state.ref_body_pose[env, layout.anchor])[i]


@wp.func
def ref_gravity_b(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return gravity_in(state.ref_body_pose[env, layout.anchor])[i]


@wp.func
def ref_foot_height(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    return position(state.ref_body_pose[env, layout.feet[i]])[2]


@wp.func
def body_pos_error_b(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    """From each tracked body to its reference, with each side seen from its own anchor's position and heading."""
    body = layout.tracked[i // 3]
    pos = in_heading_frame(state.body_pose[env, layout.anchor], state.body_pose[env, body])
    return (in_heading_frame(state.ref_body_pose[env, layout.anchor], state.ref_body_pose[env, body]) - pos)[i % 3]


@wp.func
def aligned_body_pos_error_b(state: StateArrays, layout: Layout, env: int, i: int) -> float:
    """From each tracked body to its reference, aligned by the anchors' position and relative yaw, in the anchor frame.

    Unlike `body_pos_error_b`, it stays small under good tracking when the anchor is horizontal.
    """
    body = layout.tracked[i // 3]
    anchor, ref_anchor = state.body_pose[env, layout.anchor], state.ref_body_pose[env, layout.anchor]
    yaw = relative_yaw(anchor, ref_anchor)
    error = aligned_error(yaw, anchor, state.body_pose[env, body], ref_anchor, state.ref_body_pose[env, body])
    return to_local(anchor, error)[i % 3]


class BuiltinTerm(NamedTuple):
    id: int
    """Keys the term's sensor noise. A new term takes the next unused id; renumbering would change noisy scores."""
    function: Any
    size: int
    per: Literal["joint", "tracked body", "foot"] | None = None

    def width(self, robot: Robot) -> int:
        parts = {
            "joint": robot.joint_names,
            "tracked body": robot.description.tracked_bodies,
            "foot": robot.description.feet,
        }
        return self.size * (len(parts[self.per]) if self.per else 1)


TERMS = {
    "actions": BuiltinTerm(0, actions, 1, "joint"),
    "aligned_body_pos_error_b": BuiltinTerm(22, aligned_body_pos_error_b, 3, "tracked body"),
    "anchor_quat": BuiltinTerm(1, anchor_quat, 4),
    "base_ang_vel": BuiltinTerm(2, base_ang_vel, 3),
    "base_lin_vel": BuiltinTerm(3, base_lin_vel, 3),
    "base_roll_pitch": BuiltinTerm(4, base_roll_pitch, 2),
    "body_pos_error_b": BuiltinTerm(5, body_pos_error_b, 3, "tracked body"),
    "command": BuiltinTerm(6, command, 2, "joint"),
    "joint_pos": BuiltinTerm(7, joint_pos, 1, "joint"),
    "joint_vel": BuiltinTerm(8, joint_vel, 1, "joint"),
    "motion_anchor_ori_b": BuiltinTerm(9, motion_anchor_ori_b, 6),
    "motion_anchor_pos_b": BuiltinTerm(10, motion_anchor_pos_b, 3),
    "projected_gravity": BuiltinTerm(11, projected_gravity, 3),
    "ref_anchor_quat": BuiltinTerm(12, ref_anchor_quat, 4),
    "ref_base_ang_vel_b": BuiltinTerm(13, ref_base_ang_vel_b, 3),
    "ref_base_height": BuiltinTerm(14, ref_base_height, 1),
    "ref_base_lin_vel_b": BuiltinTerm(15, ref_base_lin_vel_b, 3),
    "ref_base_roll_pitch": BuiltinTerm(16, ref_base_roll_pitch, 2),
    "ref_foot_height": BuiltinTerm(17, ref_foot_height, 1, "foot"),
    "ref_gravity_b": BuiltinTerm(18, ref_gravity_b, 3),
    "ref_joint_pos": BuiltinTerm(19, ref_joint_pos, 1, "joint"),
    "ref_joint_vel": BuiltinTerm(20, ref_joint_vel, 1, "joint"),
    "root_lin_vel": BuiltinTerm(21, root_lin_vel, 3),
}
