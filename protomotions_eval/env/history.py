"""Each body's recent past, for the metrics that difference positions over time."""

import torch
import warp as wp

from protomotions_eval.env.kinematics import position
from protomotions_eval.model.state import StateArrays, TrackingState
from protomotions_eval.runtime.kernels import bind, pack
from protomotions_eval.runtime.state import State

wp.set_module_options({"enable_backward": False})


_JERK_WINDOW_SECONDS = 0.4
_MIN_PATH = 0.1  # m. ProtoMotions' lower bound on the path, which keeps the jerk of a resting body finite.


@wp.struct
class HistoryArrays:
    """Arrays are [envs, bodies] or [envs, steps back, bodies]."""

    past_pos: wp.array3d[wp.vec3]  # The last three positions, newest first.
    past_error: wp.array3d[wp.vec3]  # The last two offsets from the reference.
    segments: wp.array3d[float]  # The window's step lengths, in a ring buffer.
    jerks: wp.array3d[float]  # The window's squared third differences, in a ring buffer.
    velocity_error: wp.array2d[float]  # m / frame
    acceleration_error: wp.array2d[float]  # m / frame^2
    normalized_jerk: wp.array2d[float]


def jerk_window(control_fps: float) -> int:
    """Returns the number of frames in ProtoMotions' sliding window for jerk."""
    return max(4, round(_JERK_WINDOW_SECONDS * control_fps))


class BodyHistory:
    """Keeps each body's recent positions. It needs no reset, since a metric counts only once its past is filled.

    Args:
        within: A history with at least as many envs, whose first rows this one uses instead of its own memory.
    """

    def __init__(self, state: TrackingState, control_fps: float, within: "BodyHistory | None" = None) -> None:
        (envs, bodies), device = state.body_pose.shape[:2], state.qpos.device
        window = jerk_window(control_fps)
        shapes = {
            "past_pos": (3, bodies, 3),
            "past_error": (2, bodies, 3),
            "segments": (window - 1, bodies),
            "jerks": (window - 3, bodies),
            "velocity_error": (bodies,),
            "acceleration_error": (bodies,),
            "normalized_jerk": (bodies,),
        }
        self.tensors: State = {
            name: torch.zeros(envs, *shape, device=device) if within is None else within.tensors[name][:envs]
            for name, shape in shapes.items()
        }
        self.arrays = pack(HistoryArrays, **self.tensors)
        self.extend = bind(_extend, (envs, bodies), device, pack(StateArrays, **state._asdict()), self.arrays)


@wp.func
def _push_and_sum(ring: wp.array3d[float], env: int, body: int, age: int, value: float) -> float:
    ring[env, age % ring.shape[1], body] = value
    total = float(0.0)
    for slot in range(ring.shape[1]):
        total += ring[env, slot, body]
    return total


@wp.kernel
def _extend(state: StateArrays, history: HistoryArrays) -> None:
    env, body = wp.tid()
    pos = position(state.body_pose[env, body])
    error = pos - position(state.ref_body_pose[env, body])
    # One read a line: Warp's tuple unpacking binds references, which the writes below would change.
    error_1 = history.past_error[env, 0, body]
    error_2 = history.past_error[env, 1, body]
    history.velocity_error[env, body] = wp.length(error - error_1)
    history.acceleration_error[env, body] = wp.length((error - error_1) - (error_1 - error_2))
    history.past_error[env, 0, body] = error
    history.past_error[env, 1, body] = error_1

    pos_1 = history.past_pos[env, 0, body]
    pos_2 = history.past_pos[env, 1, body]
    pos_3 = history.past_pos[env, 2, body]
    third_difference = (pos - pos_3) - 3.0 * (pos_1 - pos_2)
    path = _push_and_sum(history.segments, env, body, state.age[env], wp.length(pos - pos_1))
    jerk = _push_and_sum(history.jerks, env, body, state.age[env], wp.length_sq(third_difference))
    history.past_pos[env, 0, body] = pos
    history.past_pos[env, 1, body] = pos_1
    history.past_pos[env, 2, body] = pos_2

    # The formula is T^5 sum(|third difference / dt^3|^2) dt. With T = steps x dt, every dt cancels.
    steps, path = float(history.segments.shape[1]), wp.max(path, _MIN_PATH)
    history.normalized_jerk[env, body] = steps * steps * steps * steps * steps * jerk / (path * path + _MIN_PATH)
