"""The tracking reward. Its terms and tolerances follow BeyondMimic's, with a joint term added."""

from collections.abc import Callable

import torch
import warp as wp

from agents.config import RewardWeights
from motion_lib.skeleton import ROOT_QPOS
from protomotions_eval.env.kinematics import (
    aligned_error,
    angle_between,
    body_velocity,
    position,
    relative_yaw,
    rotation,
    rotation_between,
)
from protomotions_eval.env.terms import Layout
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.model.state import StateArrays
from protomotions_eval.runtime.kernels import bind, floats, pack

wp.set_module_options({"enable_backward": False})


@wp.struct
class _Weights:
    """The `RewardWeights`, per control step instead of per second."""

    anchor_pos: float
    anchor_rot: float
    body_pos: float
    body_rot: float
    body_lin_vel: float
    body_ang_vel: float
    joint_pos: float
    alive: float
    action_rate: float
    joint_limit: float


def bind_reward(env: TrackingEnv, weights: RewardWeights, reward: torch.Tensor) -> Callable[[], None]:
    """Returns a launch that writes `reward` [envs] for the step that was just taken."""
    per_step = pack(_Weights, **{name: weight / env.contract.control_fps for name, weight in weights})
    limits = floats(env.robot.model.jnt_range[1:], env.device)
    return bind(_reward, env.num_envs, env.device, per_step, env.layout, limits, env.arrays, reward)


@wp.func
def _closeness(squared_error: float, tolerance: float) -> float:
    return wp.exp(-squared_error / (tolerance * tolerance))


@wp.kernel
def _reward(
    weights: _Weights, layout: Layout, limits: wp.array[wp.vec2], state: StateArrays, reward: wp.array[float]
) -> None:
    env = wp.tid()
    anchor = state.body_pose[env, layout.anchor]
    ref_anchor = state.ref_body_pose[env, layout.anchor]
    anchor_angle = angle_between(anchor, ref_anchor)

    # Mean squared errors of the tracked bodies, with the reference turned by the yaw between the two anchors.
    turn = relative_yaw(anchor, ref_anchor)
    errors = wp.vec4()
    for i in range(layout.tracked.shape[0]):
        body = layout.tracked[i]
        pose = state.body_pose[env, body]
        ref_pose = state.ref_body_pose[env, body]
        linear, angular = body_velocity(layout.tree, state.body_pose, state.qvel, env, body)
        ref_linear, ref_angular = body_velocity(layout.tree, state.ref_body_pose, state.ref_qvel, env, body)
        errors += wp.vec4(
            wp.length_sq(aligned_error(turn, anchor, pose, ref_anchor, ref_pose)),
            wp.length_sq(rotation_between(rotation(pose), turn * rotation(ref_pose))),
            wp.length_sq(linear - wp.quat_rotate(turn, ref_linear)),
            wp.length_sq(angular - wp.quat_rotate(turn, ref_angular)),
        ) / float(layout.tracked.shape[0])

    joint_error, action_change, past_limits = float(0.0), float(0.0), float(0.0)
    for joint in range(limits.shape[0]):
        angle = state.qpos[env, ROOT_QPOS + joint]
        error = angle - state.ref_qpos[env, ROOT_QPOS + joint]
        change = state.action[env, joint] - state.previous_action[env, joint]
        joint_error += error * error / float(limits.shape[0])
        action_change += change * change
        past_limits += wp.max(wp.max(limits[joint][0] - angle, angle - limits[joint][1]), 0.0)

    reward[env] = (
        weights.anchor_pos * _closeness(wp.length_sq(position(anchor) - position(ref_anchor)), 0.3)
        + weights.anchor_rot * _closeness(anchor_angle * anchor_angle, 0.4)
        + weights.body_pos * _closeness(errors[0], 0.2)
        + weights.body_rot * _closeness(errors[1], 0.4)
        + weights.body_lin_vel * _closeness(errors[2], 1.0)
        + weights.body_ang_vel * _closeness(errors[3], 3.14)
        + weights.joint_pos * _closeness(joint_error, 0.25)
        + weights.alive
        - weights.action_rate * action_change
        - weights.joint_limit * past_limits
    )
