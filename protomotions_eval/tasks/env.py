"""Each env's actions and the reference that they stand for, from the start of its episode."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import mujoco
import numpy as np
import torch
import warp as wp

from motion_lib.clip import Clip
from motion_lib.errors import InputError
from motion_lib.library import MotionLib
from protomotions_eval.env.kinematics import gravity_in, position
from protomotions_eval.env.reference import Library
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.model.contract import Contract
from protomotions_eval.model.state import StateArrays, TrackingState
from protomotions_eval.runtime.kernels import bind, floats, pack
from protomotions_eval.runtime.rowwise import RowwiseCall
from protomotions_eval.runtime.state import State, Stateful, nested
from protomotions_eval.sim import SimConfig
from protomotions_eval.tasks.camera import physics_model
from protomotions_eval.tasks.protocol import FPS
from protomotions_eval.tasks.task import Task, TaskMode, World

wp.set_module_options({"enable_backward": False})


Lookahead = Literal["chunk", "hold"]

DISTANCE, APPROACH, SUCCESS, FALL = READINGS = ("goal_distance", "goal_approach", "goal_reached", "fall")
"""The metres left, the share of the way that is covered, and two flags."""

# HumanoidArena's limits, as cosines of the root's tilt.
_UPRIGHT, _FALLEN = 0.6, math.cos(math.radians(75))


class ChunkQueue(Stateful):
    """To the env's kernels, this is a motion library with one clip for each env, which grows as chunks come.

    Attributes:
        actions: [envs, capacity + 1, width]. The last row takes what no episode is long enough to read.
        frames: [envs, capacity + 2, nq]. Action t is frame t + 1, since its velocity needs a frame before it.
        due: int32 [envs], the age at which each env needs a new chunk. 0: it waits for its first.
        cursor: The library, and each env's clip and frame in it.
    """

    def __init__(self, envs: int, capacity: int, width: int, start_qpos: torch.Tensor, lookahead: Lookahead) -> None:
        device, self._capacity, self._start_qpos = start_qpos.device, capacity, start_qpos
        self.actions = torch.zeros(envs, capacity + 1, width, device=device)
        self.frames = start_qpos.repeat(envs, capacity + 2, 1)
        clips = torch.arange(envs, dtype=torch.int32, device=device)
        self.due, self._last, self._current = torch.zeros_like(clips), torch.ones_like(clips), torch.ones_like(clips)
        library = pack(
            Library,
            qpos=self.frames.flatten(0, 1),
            qvel=start_qpos.new_zeros(0, 0),
            starts=clips * (capacity + 2),
            qvel_starts=torch.full_like(clips, -1),
            steps=self._last if lookahead == "chunk" else self._current,  # A clip holds its last frame.
            fps=FPS,
        )
        self.cursor = library, clips, self._current

    def clear(self, mask: torch.Tensor) -> None:
        """Leaves the envs in `mask` [envs] with the start pose. Their actions stay until the next chunk."""
        self.frames[:, :2] = torch.where(mask[:, None, None], self._start_qpos, self.frames[:, :2])
        self.due.masked_fill_(mask, 0)
        self._last.masked_fill_(mask, 1)
        self._current.masked_fill_(mask, 1)

    def seek(self, age: torch.Tensor) -> None:
        torch.minimum(age + 1, self._last, out=self._current)

    def root_before(self, envs: torch.Tensor) -> np.ndarray:
        """[envs, 3], the root's position on the frame that each of these envs followed last."""
        return self.frames[envs, self._current[envs], :3].cpu().numpy()

    def extend(self, envs: torch.Tensor, actions: np.ndarray, frames: np.ndarray | None, played: int) -> None:
        """Gives a chunk [envs, steps, ...] to envs that are due, and has them ask again after `played` steps of it.

        Args:
            frames: None for latent actions, which stand for no reference.
        """
        device, rows, ages = envs.device, envs[:, None], self.due[envs]
        steps = (ages[:, None] + torch.arange(actions.shape[1], device=device)).clamp(max=self._capacity)
        self.actions[rows, steps, : actions.shape[2]] = floats(actions, device)
        self.due[envs] = ages + played
        if frames is not None:
            self.frames[rows, steps + 1] = floats(frames, device)
            self.frames[envs, 0] = self.frames[envs, 1]
            self._last[envs] = (ages + actions.shape[1]).clamp(max=self._capacity)

    def live_state(self) -> State:
        cursors = {"due": self.due, "last": self._last, "current": self._current}
        return {"actions": self.actions, "frames": self.frames} | cursors


class TaskEnv(TrackingEnv):
    """Its library is one clip of the start pose, which only sets an episode's length.

    A new chunk changes what the tracker observes, so here a step begins with `observe` and does not end with it.
    An env that waits for its first chunk stays at age 0.
    """

    def __init__(
        self,
        task: Task,
        contract: Contract,
        config: SimConfig,
        modes: Sequence[TaskMode],
        lookahead: Lookahead,
        action_size: int,
        max_envs: int,
    ) -> None:
        self.task, self._lookahead, self._action_size = task, lookahead, action_size
        standing = Clip(task.name, np.tile(task.embodiment.start_qpos, (task.steps + 1, 1)), FPS)
        library, robot = MotionLib([standing], FPS), task.embodiment.robot
        super().__init__(library, contract, config, robot=robot, modes=modes, max_envs=max_envs)

    def world(self, envs: torch.Tensor) -> World:
        state = TrackingState(*(tensor[envs] for tensor in self.state))
        return World(state, self.sim.prop_pos[envs], self.robot, list(self.task.scene.props))

    def observe(self) -> None:
        """Moves every reference on to the action of its env's age, and brings `observation` up to date."""
        self.queue.seek(self.state.age)
        self.selected.fill_(True)
        self._look_up_reference()
        self._pose_bodies()
        self.observer.update()

    def step(self, action: torch.Tensor) -> None:
        super().step(action)
        self.state.age.masked_fill_(self.queue.due == 0, 0)

    def reset(self, mask: torch.Tensor, lift: float = 0.0) -> None:
        self.queue.clear(mask)
        super().reset(mask, lift)

    def live_state(self) -> State:
        return super().live_state() | nested(queue=self.queue)

    def _refresh(self) -> None:
        self._pose_bodies()
        self._check_done()

    def _make_model(self) -> mujoco.MjModel:
        return physics_model(self.task, super()._make_model())

    def _make_cursor(self) -> tuple[Any, torch.Tensor, torch.Tensor]:
        # The frame after the furthest that the tracker reads gives that one its velocity.
        capacity = self.task.steps + max(term.lookahead for term in self.contract.terms) + 1
        start_qpos = floats(self.task.embodiment.start_qpos, self.device)
        self.queue = ChunkQueue(self.num_envs, capacity, self._action_size, start_qpos, self._lookahead)
        return self.queue.cursor


class GoalChecker(Stateful):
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
