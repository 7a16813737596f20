"""The tracking env with props around the robot, and a camera policy's chunks for its reference."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np
import torch

from motion_lib.clip import Clip
from motion_lib.library import MotionLib
from protomotions_eval.env.state import TrackingState
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.policies.contract import Contract
from protomotions_eval.runtime.kernels import floats
from protomotions_eval.runtime.state import State, nested
from protomotions_eval.sim import SimConfig
from protomotions_eval.tasks import models
from protomotions_eval.tasks.chunk_queue import ChunkQueue, Lookahead
from protomotions_eval.tasks.modes import TaskMode
from protomotions_eval.tasks.protocol import FPS
from protomotions_eval.tasks.task import Task, World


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
        return models.physics_model(self.task, super()._make_model())

    def _make_cursor(self) -> tuple[Any, torch.Tensor, torch.Tensor]:
        # The frame after the furthest that the tracker reads gives that one its velocity.
        capacity = self.task.steps + max(term.lookahead for term in self.contract.terms) + 1
        start_qpos = floats(self.task.embodiment.start_qpos, self.device)
        self.queue = ChunkQueue(self.num_envs, capacity, self._action_size, start_qpos, self._lookahead)
        return self.queue.cursor
