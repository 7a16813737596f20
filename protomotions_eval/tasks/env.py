"""The env of a camera task: a robot among props, whose reference comes from a camera policy's chunks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import warp as wp

from motion_lib.clip import Clip
from motion_lib.errors import InputError
from motion_lib.library import StoredClip
from protomotions_eval.env.kinematics import gravity_in, position
from protomotions_eval.env.protocol import RUNNING, SUCCEEDED, WAITING, Measures, MetricInfo, Starts
from protomotions_eval.env.reference import Cursor, Library
from protomotions_eval.env.robot_env import RobotEnv
from protomotions_eval.model.contract import Contract
from protomotions_eval.model.state import StateArrays, TrackingState
from protomotions_eval.runtime.kernels import bind, floats, pack
from protomotions_eval.runtime.rowwise import RowwiseCall
from protomotions_eval.runtime.state import State, Stateful, makes_state, nested
from protomotions_eval.tasks.camera import physics_model
from protomotions_eval.tasks.config import Lookahead, TaskConfig
from protomotions_eval.tasks.layouts import EpisodeLayouts
from protomotions_eval.tasks.protocol import FPS
from protomotions_eval.tasks.task import World
from protomotions_eval.utils.config import StateFunction

wp.set_module_options({"enable_backward": False})

DISTANCE, APPROACH, FALL = "goal_distance", "goal_approach", "fall"
GOAL_METRICS = {DISTANCE: MetricInfo("m"), APPROACH: MetricInfo(), FALL: MetricInfo()}
"""The metres left to the goal, the share of the way that is covered, and 1 if the robot has fallen."""

# HumanoidArena's limits, as cosines of the root's tilt.
_UPRIGHT, _FALLEN = 0.6, math.cos(math.radians(75))


class TaskEnv(RobotEnv):
    """An env whose one entry in `clips` is the task, and whose jobs are the episodes of `layouts`.

    A new chunk changes what the tracker observes, so `observe` must be called before each step. An env that has no
    chunk yet stays at age 0 and reports `WAITING`.

    Args:
        chunk_width: The most numbers that one of the camera policy's actions may have.
    """

    @makes_state
    def __init__(
        self, layouts: EpisodeLayouts, contract: Contract, config: TaskConfig, chunk_width: int, max_envs: int
    ) -> None:
        self.task = task = layouts.task
        self._scenes, self._lookahead, self._chunk_width = layouts.scenes, config.lookahead, chunk_width
        modes = [trial.mode for trial in layouts.trials]
        super().__init__(contract, task.embodiment.robot, modes, config, max_envs, partial(physics_model, task))
        self.metrics = {**self.metrics, **GOAL_METRICS}
        # The hash of the start pose and the length seeds the draws of friction, noise and the like. Stored scores
        # depend on it.
        identity = Clip(task.name, np.tile(task.embodiment.start_qpos, (task.steps + 1, 1)), FPS)
        self.clips, self.clip_steps = [StoredClip.of(identity, FPS).info], np.array([task.steps])
        self.allocate()

    def allocate(self) -> None:
        # The velocity of the furthest frame that the tracker reads needs one more frame.
        capacity = self.task.steps + max(term.lookahead for term in self.contract.terms) + 1
        start_qpos = floats(self.task.embodiment.start_qpos, self.device)
        self.queue = ChunkQueue(self.sim.num_envs, capacity, self._chunk_width, start_qpos, self._lookahead)
        self.allocate_robots(self.queue.cursor, torch.zeros_like(self.queue.due))

    def world(self, envs: torch.Tensor) -> World:
        """Returns the true state of these envs."""
        state = TrackingState(*(tensor[envs] for tensor in self.state))
        return World(state, self.sim.prop_pos[envs], self.robot, list(self.task.scene.props))

    def start(self, starts: Starts) -> None:
        episodes = starts.jobs.clamp(min=0)
        self.sim.prop_pos.copy_(self._scenes.prop_pos[episodes])
        self.sim.prop_quat.copy_(self._scenes.prop_quat[episodes])
        self.episode_keys.copy_(starts.keys)
        self.varied.copy_(starts.modes)
        self.queue.clear(starts.mask)
        self.reset_robots(starts.mask, starts.lift)

    def observe(self) -> None:
        """Moves every reference to the action for its env's age, and brings `observation` up to date."""
        self.queue.seek(self.state.age)
        self.update_poses()
        self.observer.update()

    def step(self, action: torch.Tensor) -> None:
        self.simulate(action)
        self.update_poses()
        self.state.age.masked_fill_(self.queue.due == 0, 0)

    def make_measures(
        self, names: Sequence[str], custom: Mapping[str, StateFunction], located: Sequence[str]
    ) -> Measures:
        measures = self.make_metric_manager().measures(names, {}, (), torch.zeros_like(self.varied, dtype=torch.bool))
        goal = GoalChecker(self, measures.values[:, -len(GOAL_METRICS) :], measures.done)

        def update() -> None:
            measures.update()
            goal.update()

        history = measures.history | goal.live_state()
        return replace(measures, update=update, outcomes=goal.outcomes, history=history, calls=[goal.call])

    def live_state(self) -> State:
        return super().live_state() | nested(queue=self.queue) | {"episode_keys": self.episode_keys}


class ChunkQueue(Stateful):
    """Holds each env's actions, and the reference frames that they stand for, from the start of its episode.

    To the env's kernels it is a motion library with one clip for each env, which grows as chunks arrive.

    Attributes:
        actions: [envs, capacity + 1, width]. The last row receives actions beyond any episode's end.
        frames: [envs, capacity + 2, nq]. Action t is frame t + 1, since its velocity needs a frame before it.
        due: int32 [envs], the age at which each env needs a new chunk. 0: it waits for its first.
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
            steps=self._last
            if lookahead == "chunk"
            else self._current,  # A look-ahead past this frame gets this frame.
            fps=FPS,
        )
        self.cursor = Cursor(library, clips, self._current)

    def clear(self, mask: torch.Tensor) -> None:
        """Gives the envs in `mask` [envs] the start pose as their reference. Their actions stay readable."""
        self.frames[:, :2] = torch.where(mask[:, None, None], self._start_qpos, self.frames[:, :2])
        self.due.masked_fill_(mask, 0)
        self._last.masked_fill_(mask, 1)
        self._current.masked_fill_(mask, 1)

    def seek(self, age: torch.Tensor) -> None:
        torch.minimum(age + 1, self._last, out=self._current)

    def root_before(self, envs: torch.Tensor) -> np.ndarray:
        """Returns the root's position [envs, 3] on the frame that each of these envs followed last."""
        return self.frames[envs, self._current[envs], :3].cpu().numpy()

    def extend(self, envs: torch.Tensor, actions: np.ndarray, frames: np.ndarray | None, played: int) -> None:
        """Appends a chunk [envs, steps, ...] for envs that are due, and makes them due again after `played` steps.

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


class GoalChecker(Stateful):
    """Decides after each step whether a robot has reached its goal or fallen.

    Args:
        values: [envs, len(GOAL_METRICS)], into which it writes those metrics.
        fallen: bool [envs], into which it writes whether each robot has fallen.
    """

    def __init__(self, env: TaskEnv, values: torch.Tensor, fallen: torch.Tensor) -> None:
        task, robot, props = env.task, env.robot, list(env.task.scene.props)
        distance = torch.zeros(env.num_envs, device=env.device)
        self.outcomes = torch.zeros_like(env.state.age)
        self._first_distance, self._held = torch.zeros_like(distance), torch.zeros_like(self.outcomes)

        def measure(prop_pos: torch.Tensor, *state: torch.Tensor) -> list[torch.Tensor]:
            left = task.goal.distance(World(TrackingState(*state), prop_pos, robot, props))
            if not left.is_floating_point():  # False would be read as a distance of 0, which is a success.
                raise InputError(f"the goal of {task.name} gave {left.dtype}; give the metres left, 0 for a success")
            return [left]

        self.call = RowwiseCall(f"the goal of {task.name}", measure, [env.sim.prop_pos, *env.state], [distance])
        rule = round(task.goal.hold_seconds * FPS), task.embodiment.upright_height, task.embodiment.fallen_height
        outputs = self._first_distance, self._held, self.outcomes, fallen, values
        self._check = bind(_check_goal, env.num_envs, env.device, *rule, env.arrays, distance, *outputs)

    def update(self) -> None:
        self.call()
        self._check()

    def live_state(self) -> State:
        return {"first_distance": self._first_distance, "held": self._held}


@wp.kernel
def _check_goal(
    hold_steps: int,
    upright_height: float,
    fallen_height: float,
    state: StateArrays,
    distance: wp.array[float],
    first_distance: wp.array[float],
    held: wp.array[int],
    outcomes: wp.array[int],
    fallen: wp.array[bool],
    values: wp.array2d[float],
) -> None:
    env = wp.tid()
    left = wp.where(distance[env] < 0.0, 0.0, distance[env])  # A NaN is kept, so that it is reported as an error.
    if state.age[env] <= 1:
        first_distance[env] = wp.max(left, 1e-6)
        held[env] = 0
    height = position(state.body_pose[env, 0])[2]
    uprightness = -gravity_in(state.body_pose[env, 0])[2]
    is_at_goal = left == 0.0 and height >= upright_height and uprightness >= _UPRIGHT
    held[env] = wp.where(is_at_goal, held[env] + 1, 0)
    outcomes[env] = wp.where(state.age[env] == 0, WAITING, wp.where(held[env] > hold_steps, SUCCEEDED, RUNNING))
    fallen[env] = height < fallen_height or uprightness < _FALLEN
    values[env, 0] = left
    values[env, 1] = 1.0 - left / first_distance[env]
    values[env, 2] = wp.where(fallen[env], 1.0, 0.0)
