"""Body poses and velocities from joint coordinates: one kernel for robot and reference, on every simulator."""

from typing import Any

import numpy as np
import torch
import warp as wp

from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL
from protomotions_eval.env.geometry import position, read_vec3, root_quat, rotation
from protomotions_eval.env.state import StateArrays
from protomotions_eval.robot.robot import Robot
from protomotions_eval.runtime.kernels import floats, ints, pack

wp.set_module_options({"enable_backward": False})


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
