"""Small Warp functions on poses. Warp's quaternions are xyzw; `qpos` is MuJoCo's and holds wxyz."""

import warp as wp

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
