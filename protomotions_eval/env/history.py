"""Each body's recent past, for the metrics that difference positions over time."""

from collections.abc import Callable

import torch
import warp as wp

from protomotions_eval.env.kinematics import position
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.model.state import StateArrays
from protomotions_eval.runtime.kernels import bind, pack
from protomotions_eval.runtime.state import State, Stateful

wp.set_module_options({"enable_backward": False})


_JERK_WINDOW_SECONDS = 0.4
_MIN_PATH = 0.1  # m. ProtoMotions' guard against bodies at rest.


@wp.struct
class HistoryArrays:
    """Arrays are [envs, bodies] or [envs, steps back, bodies]."""

    past_pos: wp.array3d[wp.vec3]  # The last three positions, newest first.
    past_error: wp.array3d[wp.vec3]  # The last two offsets from the reference.
    segments: wp.array3d[float]  # A ring of the window's step lengths.
    jerks: wp.array3d[float]  # A ring of its squared third differences.
    velocity_error: wp.array2d[float]  # m / frame
    acceleration_error: wp.array2d[float]  # m / frame^2
    normalized_jerk: wp.array2d[float]


def jerk_window(control_fps: float) -> int:
    """Frames in ProtoMotions' sliding window."""
    return max(4, round(_JERK_WINDOW_SECONDS * control_fps))


class BodyHistory(Stateful):
    """Needs no reset: a metric starts to count only once its episode has filled the past that it reads."""

    def __init__(self, env: TrackingEnv, within: "BodyHistory | None" = None) -> None:
        """`within` lends its first rows: a trail is two thirds of a batch's state, and batches play one at a time."""
        envs, bodies = env.state.body_pose.shape[:2]
        window = jerk_window(env.contract.control_fps)
        shapes = {
            "past_pos": (3, bodies, 3),
            "past_error": (2, bodies, 3),
            "segments": (window - 1, bodies),
            "jerks": (window - 3, bodies),
            "velocity_error": (bodies,),
            "acceleration_error": (bodies,),
            "normalized_jerk": (bodies,),
        }
        self._tensors: State = {
            name: torch.zeros(envs, *shape, device=env.device) if within is None else within._tensors[name][:envs]
            for name, shape in shapes.items()
        }
        self.arrays = pack(HistoryArrays, **self._tensors)
        self.extend: Callable[[], None] = bind(_extend, (envs, bodies), env.device, env.arrays, self.arrays)

    def live_state(self) -> State:
        return self._tensors


@wp.func
def _push_and_sum(ring: wp.array3d[float], env: int, body: int, age: int, value: float) -> float:
    ring[env, age % ring.shape[1], body] = value
    total = float(0.0)
    for slot in range(ring.shape[1]):
        total += ring[env, slot, body]
    return total


@wp.kernel
def _extend(state: StateArrays, trail: HistoryArrays) -> None:
    env, body = wp.tid()
    pos = position(state.body_pose[env, body])
    error = pos - position(state.ref_body_pose[env, body])
    # One read a line: Warp's tuple unpacking binds references, which the writes below would change.
    error_1 = trail.past_error[env, 0, body]
    error_2 = trail.past_error[env, 1, body]
    trail.velocity_error[env, body] = wp.length(error - error_1)
    trail.acceleration_error[env, body] = wp.length((error - error_1) - (error_1 - error_2))
    trail.past_error[env, 0, body] = error
    trail.past_error[env, 1, body] = error_1

    pos_1 = trail.past_pos[env, 0, body]
    pos_2 = trail.past_pos[env, 1, body]
    pos_3 = trail.past_pos[env, 2, body]
    third_difference = (pos - pos_3) - 3.0 * (pos_1 - pos_2)
    path = _push_and_sum(trail.segments, env, body, state.age[env], wp.length(pos - pos_1))
    jerk = _push_and_sum(trail.jerks, env, body, state.age[env], wp.length_sq(third_difference))
    trail.past_pos[env, 0, body] = pos
    trail.past_pos[env, 1, body] = pos_1
    trail.past_pos[env, 2, body] = pos_2

    # T^5 sum(|third difference / dt^3|^2) dt with T = steps x dt: every dt cancels.
    steps, path = float(trail.segments.shape[1]), wp.max(path, _MIN_PATH)
    trail.normalized_jerk[env, body] = steps * steps * steps * steps * steps * jerk / (path * path + _MIN_PATH)
