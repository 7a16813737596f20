"""Scripted experts, which plan from the true state, and the walking gait that they use."""

from abc import abstractmethod

import numpy as np
import torch

from motion_lib.clip import root_rotation
from motion_lib.skeleton import ROOT_QPOS
from protomotions_eval.model.state import TrackingState
from protomotions_eval.tasks.policy import ChunkPolicy, Sight
from protomotions_eval.tasks.protocol import FPS, encode_actions
from protomotions_eval.tasks.task import Embodiment, Task, World

CHUNK_STEPS = 20

_PERIOD, _START_SECONDS = 0.96, 0.6  # s
_KNEE, _KNEE_LIFT, _HIP_AT_REST, _SWAY = 0.42, 0.5, -0.2, 0.06  # rad
# The next values are those of a pace of 1.
_SPEED = 0.75  # m/s
_LEAN, _HIP_BACK, _TOES_UP, _HIP_SWING, _ARM_SWING = 0.1, 0.23, 0.06, 0.33, 0.2  # rad


class Expert(ChunkPolicy):
    """A scripted policy that plans reference poses from the true state. It has no memory and gets no images."""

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
        """Returns the frames [envs, steps, nq] after `world.state.ref_qpos`. The world's tensors are on the CPU."""


def ease(share: np.ndarray) -> np.ndarray:
    """Rises from 0 to 1 as `share` does, with no jump in speed."""
    share = share.clip(0, 1)
    return share * share * (3 - 2 * share)


def walk(embodiment: Embodiment, steps: np.ndarray, pace: np.ndarray) -> np.ndarray:
    """Returns the frames [..., nq] of these steps [...] of a walk along x that sets off from the start pose.

    In place of the root's x, a frame has its move since the last one. A pace of 0 marks time.
    """
    time, start = steps / FPS, embodiment.start_qpos
    frames, phase, lean = np.tile(start, (*steps.shape, 1)), 2 * np.pi * time / _PERIOD, pace * _LEAN
    frames[..., 0], frames[..., 3], frames[..., 5] = pace * _SPEED / FPS, np.cos(lean / 2), np.sin(lean / 2)
    for side, sign in (("left", 1), ("right", -1)):
        forward, lift = sign * pace * np.sin(phase), _KNEE_LIFT * np.maximum(sign * np.cos(phase), 0) ** 2
        thigh, knee = _HIP_AT_REST + pace * _HIP_BACK - _HIP_SWING * forward - lift / 2, _KNEE + lift
        angles = {
            "hip_pitch": thigh - lean,
            "knee": knee,
            "ankle_pitch": -thigh - knee - pace * _TOES_UP,
            "hip_roll": _SWAY * np.cos(phase),
            "ankle_roll": -_SWAY * np.cos(phase),
            "shoulder_pitch": _ARM_SWING * (1 + forward),
        }
        for joint, angle in angles.items():
            frames[..., ROOT_QPOS + embodiment.robot.joint_names.index(f"{side}_{joint}_joint")] = angle
    setting_off = ease(time / _START_SECONDS)[..., None]
    frames[..., ROOT_QPOS:] += (1 - setting_off) * (start - frames)[..., ROOT_QPOS:]
    return frames


def pace_of(frames: np.ndarray) -> np.ndarray:
    """Recovers the pace [frames] with which `walk` made each of these frames [frames, nq], whatever their heading."""
    return -np.arcsin(root_rotation(frames).as_matrix()[:, 2, 0]) / _LEAN
