"""Whether a robot has reached its goal or fallen, in the form of metrics that the referee can act on."""

import math

import torch
import warp as wp

from motion_lib.errors import InputError
from protomotions_eval.env.geometry import gravity_in, position
from protomotions_eval.env.state import StateArrays, TrackingState
from protomotions_eval.runtime.kernels import bind
from protomotions_eval.runtime.rowwise import RowwiseCall
from protomotions_eval.runtime.state import State, Stateful
from protomotions_eval.tasks.env import TaskEnv
from protomotions_eval.tasks.protocol import FPS
from protomotions_eval.tasks.task import World

wp.set_module_options({"enable_backward": False})

DISTANCE, APPROACH, SUCCESS, FALL = READINGS = ("goal_distance", "goal_approach", "goal_reached", "fall")
"""The metres left, the share of the way that is covered, and two flags."""

# HumanoidArena's limits, as cosines of the root's tilt.
_UPRIGHT, _FALLEN = 0.6, math.cos(math.radians(75))


class Umpire(Stateful):
    """Fills `readings` [envs, len(READINGS)]. On a success it brings the env's frame limit forward to this step."""

    def __init__(self, env: TaskEnv, readings: torch.Tensor, frame_limits: torch.Tensor) -> None:
        task, props = env.task, list(env.task.scene.props)
        distance = torch.zeros(env.num_envs, device=env.device)
        self._first_distance, self._held = torch.zeros_like(distance), torch.zeros_like(frame_limits)

        def measure(prop_pos: torch.Tensor, *state: torch.Tensor) -> list[torch.Tensor]:
            left = task.goal.distance(World(TrackingState(*state), prop_pos, env.robot, props))
            if not left.is_floating_point():  # False would count as no way left to go, and so as a success.
                raise InputError(f"the goal of {task.name} gave {left.dtype}; give the metres left, 0 for a success")
            return [left]

        self.call = RowwiseCall(f"the goal of {task.name}", measure, [env.sim.prop_pos, *env.state], [distance])
        rule = round(task.goal.hold_seconds * FPS), task.embodiment.upright_height, task.embodiment.fallen_height
        outputs = self._first_distance, self._held, frame_limits, readings
        self._read = bind(_read, env.num_envs, env.device, *rule, env.arrays, distance, *outputs)

    def measure(self) -> None:
        self.call()
        self._read()

    def live_state(self) -> State:
        return {"first_distance": self._first_distance, "held": self._held}


@wp.kernel
def _read(
    hold_steps: int,
    upright_height: float,
    fallen_height: float,
    state: StateArrays,
    distance: wp.array[float],
    first_distance: wp.array[float],
    held: wp.array[int],
    frame_limits: wp.array[int],
    readings: wp.array2d[float],
) -> None:
    env = wp.tid()
    left = wp.where(distance[env] < 0.0, 0.0, distance[env])  # NaN stays, and is an error.
    if state.age[env] <= 1:
        first_distance[env] = wp.max(left, 1e-6)
        held[env] = 0
    height = position(state.body_pose[env, 0])[2]
    uprightness = -gravity_in(state.body_pose[env, 0])[2]
    there = left == 0.0 and height >= upright_height and uprightness >= _UPRIGHT
    held[env] = wp.where(there, held[env] + 1, 0)
    success = held[env] > hold_steps
    if success:
        frame_limits[env] = state.age[env]
    readings[env, 0] = left
    readings[env, 1] = 1.0 - left / first_distance[env]
    readings[env, 2] = wp.where(success, 1.0, 0.0)
    readings[env, 3] = wp.where(height < fallen_height or uprightness < _FALLEN, 1.0, 0.0)
