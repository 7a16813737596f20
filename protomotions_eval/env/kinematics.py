"""Warp functions on poses, and forward kinematics. Warp's quaternions are xyzw; `qpos` is MuJoCo's and holds wxyz."""

from typing import Any

import numpy as np
import torch
import warp as wp

from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL
from protomotions_eval.model.robot import Robot
from protomotions_eval.model.state import StateArrays
from protomotions_eval.runtime.kernels import floats, ints, pack

wp.set_module_options({"enable_backward": False})


@wp.func
def read_vec3(table: wp.array2d[float], row: int, column: int) -> wp.vec3:
    return wp.vec3(table[row, column], table[row, column + 1], table[row, column + 2])


@wp.func
def root_quat(qpos: wp.array2d[float], row: int) -> wp.quat:
    return wp.normalize(wp.quat(qpos[row, 4], qpos[row, 5], qpos[row, 6], qpos[row, 3]))


@wp.func
def position(pose: wp.transform) -> wp.vec3:
    return wp.transform_get_translation(pose)


@wp.func
def rotation(pose: wp.transform) -> wp.quat:
    return wp.transform_get_rotation(pose)


@wp.func
def to_local(pose: wp.transform, direction: wp.vec3) -> wp.vec3:
    return wp.quat_rotate_inv(rotation(pose), direction)


@wp.func
def gravity_in(pose: wp.transform) -> wp.vec3:
    return to_local(pose, wp.vec3(0.0, 0.0, -1.0))


@wp.func
def roll_pitch(pose: wp.transform) -> wp.vec2:
    """The first two Euler angles, of turns about the world's x, y and z in that order."""
    up = -gravity_in(pose)
    return wp.vec2(wp.atan2(up[1], up[2]), wp.asin(-up[0]))


@wp.func
def heading(pose: wp.transform) -> wp.quat:
    """The turn about z that points the world's x axis where the body's points.

    It is undefined where the body's x axis is vertical, as when a torso lies flat. Use it only to match another
    project's definition or a trained policy's input, and `relative_yaw` otherwise.
    """
    forward = wp.transform_vector(pose, wp.vec3(1.0, 0.0, 0.0))
    return wp.quat_from_axis_angle(wp.vec3(0.0, 0.0, 1.0), wp.atan2(forward[1], forward[0]))


@wp.func
def in_heading_frame(anchor: wp.transform, body: wp.transform) -> wp.vec3:
    return wp.quat_rotate_inv(heading(anchor), position(body) - position(anchor))


@wp.func
def relative_yaw(pose: wp.transform, ref_pose: wp.transform) -> wp.quat:
    """The turn about the world's z that brings `ref_pose`'s orientation closest to `pose`'s, at any tilt."""
    relative = rotation(pose) * wp.quat_inverse(rotation(ref_pose))
    return wp.quat_from_axis_angle(wp.vec3(0.0, 0.0, 1.0), 2.0 * wp.atan2(relative[2], relative[3]))


@wp.func
def aligned_error(
    yaw: wp.quat, anchor: wp.transform, body: wp.transform, ref_anchor: wp.transform, ref_body: wp.transform
) -> wp.vec3:
    """The world vector from a body to its reference, once that is moved onto the anchor and turned by `yaw`."""
    return wp.quat_rotate(yaw, position(ref_body) - position(ref_anchor)) - (position(body) - position(anchor))


@wp.func
def rotation_between(start: wp.quat, end: wp.quat) -> wp.vec3:
    """The shortest rotation vector, in `start`'s frame. Unlike acos of the dot product, it is exact near zero."""
    relative = wp.quat_inverse(start) * end
    axis = wp.vec3(relative[0], relative[1], relative[2]) * wp.sign(relative[3])
    return wp.normalize(axis) * (2.0 * wp.atan2(wp.length(axis), wp.abs(relative[3])))


@wp.func
def angle_between(first: wp.transform, second: wp.transform) -> float:
    return wp.length(rotation_between(rotation(first), rotation(second)))


@wp.func
def height_gap(first: wp.transform, second: wp.transform) -> float:
    return wp.abs(first[2] - second[2])


@wp.func
def tilt_gap(first: wp.transform, second: wp.transform) -> float:
    """The difference of the two tilt cosines, 0 to 2. It is blind to heading and to the direction of the tilt."""
    return wp.abs(gravity_in(first)[2] - gravity_in(second)[2])


@wp.struct
class Tree:
    """Arrays are [bodies], parents first. Body 0 is the root."""

    parent: wp.array[int]
    offset: wp.array[wp.transform]  # In the parent's frame.
    joint: wp.array[int]  # -1 for a body that is fixed to its parent.
    axis: wp.array[wp.vec3]  # In the body's frame, through its origin.


def make_tree(robot: Robot, device: torch.device) -> Any:
    model = robot.model
    sites = [model.site(name).id for name in robot.description.extra_bodies]
    # MuJoCo counts the world as body 0 and the free joint as joint 0.
    joint = np.concatenate([np.maximum(model.body_jntadr[1:], 0), np.zeros(len(sites), int)])
    pos = np.vstack([model.body_pos[1:], model.site_pos[sites]])
    quat_xyzw = np.roll(np.vstack([model.body_quat[1:], model.site_quat[sites]]), -1, axis=1)
    return pack(
        Tree,
        parent=ints(np.concatenate([model.body_parentid[1:], model.site_bodyid[sites]]) - 1, device),
        offset=floats(np.hstack([pos, quat_xyzw]), device),
        joint=ints(joint - 1, device),
        axis=floats(model.jnt_axis[joint], device),
    )


@wp.func
def _pose_bodies(tree: Tree, qpos: wp.array2d[float], poses: wp.array2d[wp.transform], env: int) -> None:
    poses[env, 0] = wp.transform(read_vec3(qpos, env, 0), root_quat(qpos, env))
    for body in range(1, poses.shape[1]):
        pose = poses[env, tree.parent[body]] * tree.offset[body]
        if tree.joint[body] >= 0:
            turn = wp.quat_from_axis_angle(tree.axis[body], qpos[env, ROOT_QPOS + tree.joint[body]])
            pose = wp.transform(position(pose), rotation(pose) * turn)
        poses[env, body] = pose


@wp.kernel
def pose_reference_and_robot(tree: Tree, selected: wp.array[bool], state: StateArrays) -> None:
    """Launched over [2, envs], or over [1, envs] for the reference alone."""
    side, env = wp.tid()
    if selected[env]:
        qpos = wp.where(side == 1, state.qpos, state.ref_qpos)
        _pose_bodies(tree, qpos, wp.where(side == 1, state.body_pose, state.ref_body_pose), env)


@wp.func
def body_velocity(
    tree: Tree, poses: wp.array2d[wp.transform], qvel: wp.array2d[float], env: int, body: int
) -> tuple[wp.vec3, wp.vec3]:
    """Linear velocity of the body's origin and angular velocity, both in the world frame."""
    origin = position(poses[env, body])
    angular = wp.transform_vector(poses[env, 0], read_vec3(qvel, env, 3))
    linear = read_vec3(qvel, env, 0) + wp.cross(angular, origin - position(poses[env, 0]))
    link = int(body)
    while link > 0:
        if tree.joint[link] >= 0:
            spin = wp.transform_vector(poses[env, link], tree.axis[link]) * qvel[env, ROOT_QVEL + tree.joint[link]]
            angular += spin
            linear += wp.cross(spin, origin - position(poses[env, link]))
        link = tree.parent[link]
    return linear, angular
