"""The base of scripted experts."""

from abc import abstractmethod

import numpy as np
import torch

from protomotions_eval.env.state import TrackingState
from protomotions_eval.policies.chunks import ChunkPolicy, Sight
from protomotions_eval.tasks.protocol import encode_actions
from protomotions_eval.tasks.task import Task, World

CHUNK_STEPS = 20


class Expert(ChunkPolicy):
    """Plans reference poses from the true state. It keeps no memory, and nothing is drawn for it."""

    source = "expert"
    repeatable = True
    uses_camera = False
    privileged = True

    def __init__(self, task: Task) -> None:
        self.task, self.robot = task, task.embodiment.robot

    def predict(self, sight: Sight) -> torch.Tensor:
        assert sight.world is not None
        state = TrackingState(*(tensor.cpu() for tensor in sight.world.state))
        world = sight.world._replace(state=state, prop_pos=sight.world.prop_pos.cpu())
        return torch.from_numpy(encode_actions(self.robot, self.plan(world), state.ref_qpos.numpy()))

    @abstractmethod
    def plan(self, world: World) -> np.ndarray:
        """[envs, steps, nq], the frames that follow `world.state.ref_qpos`. The world's tensors are on the CPU."""


def ease(share: np.ndarray) -> np.ndarray:
    """From 0 to 1 as `share` goes from 0 to 1, with no jump in speed."""
    share = share.clip(0, 1)
    return share * share * (3 - 2 * share)
