"""The built-in metrics. Each function gives one env's value for the step that it has just taken."""

from typing import Any, NamedTuple

import warp as wp

from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL
from protomotions_eval.env.history import HistoryArrays
from protomotions_eval.env.kinematics import (
    Tree,
    aligned_error,
    angle_between,
    body_velocity,
    heading,
    height_gap,
    position,
    relative_yaw,
    tilt_gap,
)
from protomotions_eval.model.state import StateArrays

wp.set_module_options({"enable_backward": False})


_MM = 1000.0
_HIGH_JERK = 6500.0
_TOUCHING = 0.005  # m. A sole that is closer than this to the floor touches it.


JERK_WINDOW = -1
"""A `first_step` that stands for the length of the jerk window, which depends on the control rate."""

_ANCHOR, _ROOT, _END_EFFECTOR, _FARTHEST, _MOST_DISPLACED, _WORST_ALIGNED = range(6)
_BY_METRIC = {
    **dict.fromkeys(("anchor_pos_error", "anchor_height_error", "anchor_ori"), _ANCHOR),
    **dict.fromkeys(("root_height_error", "root_rot_error"), _ROOT),
    "end_effector_height_error": _END_EFFECTOR,
    **dict.fromkeys(("global_pos_error", "gt_error", "max_joint_error", "mpjpe_g"), _FARTHEST),
    "relative_body_pos": _MOST_DISPLACED,
}


@wp.struct
class MetricInputs:
    """What the metrics read besides the state."""

    tree: Tree
    history: HistoryArrays
    anchor: int
    # Sets of bodies, as indices.
    bodies: wp.array[int]
    links: wp.array[int]
    tracked: wp.array[int]
    end_effectors: wp.array[int]
    feet: wp.array[int]
    soles: wp.array2d[wp.vec4]  # [feet, spheres]: centre in the foot's frame, and radius.
    servos: wp.array[wp.vec3]  # [joints]: stiffness, damping, torque limit.
    motor_strength: wp.array[float]  # [envs]
    servo_targets: wp.array2d[float]  # [envs, joints], on the last physics step.


@wp.struct
class Worst:
    body: int
    error: float


@wp.func
def _worse(worst: Worst, body: int, error: float) -> Worst:
    return wp.where(error > worst.error, Worst(body, error), worst)  # type: ignore[call-arg]


@wp.func
def _error(state: StateArrays, env: int, body: int) -> wp.vec3:
    return position(state.body_pose[env, body]) - position(state.ref_body_pose[env, body])


@wp.func
def _mean_distance(state: StateArrays, env: int, bodies: wp.array[int], offset: wp.vec3) -> float:
    total = float(0.0)
    for i in range(bodies.shape[0]):
        total += wp.length(_error(state, env, bodies[i]) - offset)
    return total / float(bodies.shape[0])


@wp.func
def _mean_over(values: wp.array2d[float], env: int, bodies: wp.array[int]) -> float:
    total = float(0.0)
    for i in range(bodies.shape[0]):
        total += values[env, bodies[i]]
    return total / float(bodies.shape[0])


@wp.func
def _torque(state: StateArrays, robot: MetricInputs, env: int, joint: int) -> float:
    """The servo's torque at the end of the control step, in N m."""
    servo = robot.servos[joint]
    spring = servo[0] * (robot.servo_targets[env, joint] - state.qpos[env, ROOT_QPOS + joint])
    torque = robot.motor_strength[env] * (spring - servo[1] * state.qvel[env, ROOT_QVEL + joint])
    return wp.clamp(torque, -servo[2], servo[2])


@wp.func
def farthest_body(state: StateArrays, robot: MetricInputs, env: int) -> Worst:
    worst = Worst()
    for body in range(robot.bodies.shape[0]):
        worst = _worse(worst, body, wp.length(_error(state, env, body)))
    return worst


@wp.func
def most_displaced_body(state: StateArrays, robot: MetricInputs, env: int) -> Worst:
    """The body farthest from its reference, with each side seen from its own anchor's position and heading."""
    anchor, ref_anchor = state.body_pose[env, robot.anchor], state.ref_body_pose[env, robot.anchor]
    facing, ref_facing = heading(anchor), heading(ref_anchor)
    worst = Worst()
    for body in range(robot.bodies.shape[0]):
        pos = wp.quat_rotate_inv(facing, position(state.body_pose[env, body]) - position(anchor))
        ref_pos = wp.quat_rotate_inv(ref_facing, position(state.ref_body_pose[env, body]) - position(ref_anchor))
        worst = _worse(worst, body, wp.length(pos - ref_pos))
    return worst


@wp.func
def worst_aligned_body(state: StateArrays, robot: MetricInputs, env: int) -> Worst:
    """The body farthest from its reference, once that is moved onto the anchor and turned by the relative yaw."""
    anchor, ref_anchor = state.body_pose[env, robot.anchor], state.ref_body_pose[env, robot.anchor]
    yaw = relative_yaw(anchor, ref_anchor)
    worst = Worst()
    for body in range(robot.bodies.shape[0]):
        error = aligned_error(yaw, anchor, state.body_pose[env, body], ref_anchor, state.ref_body_pose[env, body])
        worst = _worse(worst, body, wp.length(error))
    return worst


@wp.func
def worst_end_effector(state: StateArrays, robot: MetricInputs, env: int) -> Worst:
    """The foot or hand with the largest height error."""
    worst = Worst()
    for i in range(robot.end_effectors.shape[0]):
        worst = _worse(worst, robot.end_effectors[i], wp.abs(_error(state, env, robot.end_effectors[i])[2]))
    return worst


@wp.func
def global_pos_error(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return _mean_distance(state, env, robot.tracked, wp.vec3())


@wp.func
def local_pos_error(state: StateArrays, robot: MetricInputs, env: int) -> float:
    """The mean distance after subtracting each side's root position. No rotation is removed."""
    return _mean_distance(state, env, robot.tracked, _error(state, env, 0))


@wp.func
def joint_error(state: StateArrays, robot: MetricInputs, env: int) -> float:
    total = float(0.0)
    for i in range(ROOT_QPOS, state.qpos.shape[1]):
        total += wp.abs(state.qpos[env, i] - state.ref_qpos[env, i])
    return total / float(state.action.shape[1])


@wp.func
def joint_vel_error(state: StateArrays, robot: MetricInputs, env: int) -> float:
    """The root mean square of the joints' speed errors."""
    total = float(0.0)
    for i in range(ROOT_QVEL, state.qvel.shape[1]):
        error = state.qvel[env, i] - state.ref_qvel[env, i]
        total += error * error
    return wp.sqrt(total / float(state.action.shape[1]))


@wp.func
def gt_error(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return _mean_distance(state, env, robot.bodies, wp.vec3())


@wp.func
def gr_error(state: StateArrays, robot: MetricInputs, env: int) -> float:
    total = float(0.0)
    for body in range(robot.bodies.shape[0]):
        total += angle_between(state.body_pose[env, body], state.ref_body_pose[env, body])
    return total / float(robot.bodies.shape[0])


@wp.func
def max_joint_error(state: StateArrays, robot: MetricInputs, env: int) -> float:
    """The largest distance of a body from its reference. The misleading name is ProtoMotions'."""
    return farthest_body(state, robot, env).error


@wp.func
def anchor_pos_error(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return wp.length(_error(state, env, robot.anchor))


@wp.func
def anchor_height_error(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return height_gap(state.body_pose[env, robot.anchor], state.ref_body_pose[env, robot.anchor])


@wp.func
def anchor_ori(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return tilt_gap(state.body_pose[env, robot.anchor], state.ref_body_pose[env, robot.anchor])


@wp.func
def relative_body_pos(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return most_displaced_body(state, robot, env).error


@wp.func
def aligned_body_pos(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return worst_aligned_body(state, robot, env).error


@wp.func
def root_height_error(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return height_gap(state.body_pose[env, 0], state.ref_body_pose[env, 0])


@wp.func
def root_rot_error(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return angle_between(state.body_pose[env, 0], state.ref_body_pose[env, 0])


@wp.func
def end_effector_height_error(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return worst_end_effector(state, robot, env).error


@wp.func
def mpjpe_g(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return _MM * _mean_distance(state, env, robot.links, wp.vec3())


@wp.func
def mpjpe_l(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return _MM * _mean_distance(state, env, robot.links, _error(state, env, 0))


@wp.func
def vel_dist(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return _MM * _mean_over(robot.history.velocity_error, env, robot.links)


@wp.func
def accel_dist(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return _MM * _mean_over(robot.history.acceleration_error, env, robot.links)


@wp.func
def normalized_jerk(state: StateArrays, robot: MetricInputs, env: int) -> float:
    return _mean_over(robot.history.normalized_jerk, env, robot.bodies)


@wp.func
def high_jerk_frame_percentage(state: StateArrays, robot: MetricInputs, env: int) -> float:
    for body in range(robot.bodies.shape[0]):
        if robot.history.normalized_jerk[env, body] > _HIGH_JERK:
            return 100.0
    return 0.0


@wp.func
def action_delta_mean(state: StateArrays, robot: MetricInputs, env: int) -> float:
    total = float(0.0)
    for i in range(state.action.shape[1]):
        total += wp.abs(state.action[env, i] - state.previous_action[env, i])
    return total / float(state.action.shape[1])


@wp.func
def action_delta_max(state: StateArrays, robot: MetricInputs, env: int) -> float:
    worst = float(0.0)
    for i in range(state.action.shape[1]):
        worst = wp.max(worst, wp.abs(state.action[env, i] - state.previous_action[env, i]))
    return worst


@wp.func
def mpjpe_pa(state: StateArrays, robot: MetricInputs, env: int) -> float:
    """The links' mean distance after the best-fit rotation, translation and scale (Umeyama's method)."""
    links = robot.links.shape[0]
    centre, ref_centre = wp.vec3(), wp.vec3()
    for link in range(links):
        centre += position(state.body_pose[env, link]) / float(links)
        ref_centre += position(state.ref_body_pose[env, link]) / float(links)
    covariance, spread = wp.mat33(), float(0.0)
    for link in range(links):
        pos = position(state.body_pose[env, link]) - centre
        covariance += wp.outer(position(state.ref_body_pose[env, link]) - ref_centre, pos)
        spread += wp.length_sq(pos)
    # Warp's factors are rotations and its last singular value is signed, which rules out reflections.
    left, singular, right = wp.svd3(covariance)
    fit = left * wp.transpose(right) * ((singular[0] + singular[1] + singular[2]) / spread)
    total = float(0.0)
    for link in range(links):
        fitted = fit * (position(state.body_pose[env, link]) - centre) + ref_centre
        total += wp.length(fitted - position(state.ref_body_pose[env, link]))
    return _MM * total / float(links)


@wp.func
def torque_saturation(state: StateArrays, robot: MetricInputs, env: int) -> float:
    saturated = float(0.0)
    for joint in range(robot.servos.shape[0]):
        saturated += wp.where(wp.abs(_torque(state, robot, env, joint)) >= robot.servos[joint][2], 1.0, 0.0)
    return saturated / float(robot.servos.shape[0])


@wp.func
def power(state: StateArrays, robot: MetricInputs, env: int) -> float:
    total = float(0.0)
    for joint in range(robot.servos.shape[0]):
        total += wp.abs(_torque(state, robot, env, joint) * state.qvel[env, ROOT_QVEL + joint])
    return total


@wp.func
def foot_slip(state: StateArrays, robot: MetricInputs, env: int) -> float:
    """The sum over the feet of the ground speed of each one's slowest touching point. A pivot is thus no slip."""
    total = float(0.0)
    for foot in range(robot.feet.shape[0]):
        pose = state.body_pose[env, robot.feet[foot]]
        linear, angular = body_velocity(robot.tree, state.body_pose, state.qvel, env, robot.feet[foot])
        slowest = float(wp.inf)
        for i in range(robot.soles.shape[1]):
            sphere = robot.soles[foot, i]
            arm = wp.transform_vector(pose, wp.vec3(sphere[0], sphere[1], sphere[2])) - wp.vec3(0.0, 0.0, sphere[3])
            if position(pose)[2] + arm[2] < _TOUCHING:
                velocity = linear + wp.cross(angular, arm)
                slowest = wp.min(slowest, wp.length(wp.vec2(velocity[0], velocity[1])))
        total += wp.where(wp.isfinite(slowest), slowest, 0.0)
    return total


class Metric(NamedTuple):
    """A Warp function, and the fields of its `MetricInfo`."""

    function: Any
    unit: str
    first_step: int = 1
    default: bool = True


METRICS = {
    "global_pos_error": Metric(global_pos_error, "m"),
    "local_pos_error": Metric(local_pos_error, "m"),
    "joint_error": Metric(joint_error, "rad"),
    "joint_vel_error": Metric(joint_vel_error, "rad/s"),
    "gt_error": Metric(gt_error, "m"),
    "gr_error": Metric(gr_error, "rad"),
    "max_joint_error": Metric(max_joint_error, "m"),
    "anchor_pos_error": Metric(anchor_pos_error, "m"),
    "anchor_height_error": Metric(anchor_height_error, "m"),
    "anchor_ori": Metric(anchor_ori, ""),
    "relative_body_pos": Metric(relative_body_pos, "m"),
    "aligned_body_pos": Metric(aligned_body_pos, "m", default=False),
    "root_height_error": Metric(root_height_error, "m"),
    "root_rot_error": Metric(root_rot_error, "rad"),
    "end_effector_height_error": Metric(end_effector_height_error, "m"),
    "mpjpe_g": Metric(mpjpe_g, "mm"),
    "mpjpe_l": Metric(mpjpe_l, "mm"),
    "vel_dist": Metric(vel_dist, "mm/frame", first_step=2),
    "accel_dist": Metric(accel_dist, "mm/frame^2", first_step=3),
    "normalized_jerk": Metric(normalized_jerk, "", first_step=JERK_WINDOW),
    "high_jerk_frame_percentage": Metric(high_jerk_frame_percentage, "%", first_step=JERK_WINDOW),
    "action_delta_mean": Metric(action_delta_mean, "", first_step=2),
    "action_delta_max": Metric(action_delta_max, "", first_step=2),
    "mpjpe_pa": Metric(mpjpe_pa, "mm", default=False),
    "torque_saturation": Metric(torque_saturation, "", default=False),
    "power": Metric(power, "W", default=False),
    "foot_slip": Metric(foot_slip, "m/s", default=False),
}


def locator_of(metric: str) -> int:
    """Returns the code with which `worst_body` finds the body at which this metric exceeded its limit."""
    return _BY_METRIC.get(metric, _WORST_ALIGNED)


@wp.func
def worst_body(locator: int, state: StateArrays, robot: MetricInputs, env: int) -> int:
    body = int(0)
    if locator == _ANCHOR:
        body = robot.anchor
    elif locator == _END_EFFECTOR:
        body = worst_end_effector(state, robot, env).body
    elif locator == _FARTHEST:
        body = farthest_body(state, robot, env).body
    elif locator == _MOST_DISPLACED:
        body = most_displaced_body(state, robot, env).body
    elif locator == _WORST_ALIGNED:
        body = worst_aligned_body(state, robot, env).body
    return body
