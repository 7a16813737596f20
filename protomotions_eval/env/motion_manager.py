"""Which clip each env plays, and where in it."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
import warp as wp

from motion_lib.errors import InputError
from motion_lib.library import MotionLib
from protomotions_eval.runtime.kernels import bind, floats, ints
from protomotions_eval.runtime.state import State, Stateful

wp.set_module_options({"enable_backward": False})


class TimeBins:
    """Every clip cut into bins of one second, end to end.

    Attributes:
        starts: [clips + 1], each clip's first bin.
        clip: [bins], each bin's clip.
        uniform: [bins], each bin's share of its clip's steps.
    """

    def __init__(self, motion_lib: MotionLib) -> None:
        self.frames = round(motion_lib.fps)
        counts = -(-motion_lib.steps // self.frames)
        self.starts = np.concatenate([[0], np.cumsum(counts)])
        self.clip = np.repeat(np.arange(len(counts)), counts)
        steps = motion_lib.steps[self.clip]
        first_frames = (np.arange(len(self.clip)) - self.starts[self.clip]) * self.frames
        self.uniform = np.minimum(steps - first_frames, self.frames) / steps


class MimicMotionManager(Stateful):
    """Draws training episodes. Its random numbers are counted per env and touch no global generator.

    Attributes:
        motion_ids, frames: int32 [envs], the clip and the frame of it that each env is at.
        episode_keys: int32 [envs], the seed of everything random in each env's episode.
        pinned_ids: int32 [envs], the clip that an env always plays, or -1.
        weights: float64 [clips] on the host, proportional to each clip's chance. Change them with `set_weights`.
        start_chances: [bins] on the host. Change them with `set_start_chances`.
    """

    def __init__(self, motion_lib: MotionLib, num_envs: int, device: torch.device, seed: int) -> None:
        self._seed = seed
        self._clip_steps = ints(motion_lib.steps, device)
        self._cumulative = torch.empty(len(motion_lib), device=device)
        self.weights = np.empty(len(motion_lib))
        self.bins = TimeBins(motion_lib)
        self._bin_starts = ints(self.bins.starts, device)
        self._bin_cumulative = torch.empty(self.bins.starts[-1], device=device)
        self.set_weights(motion_lib.weights)
        self.set_start_chances(self.bins.uniform)
        self._allocate(num_envs)

    def resized(self, num_envs: int) -> Self:
        """Returns a manager for another number of envs, which shares these weights."""
        other = copy.copy(self)
        other._allocate(num_envs)
        return other

    def set_weights(self, weights: np.ndarray) -> None:
        """Makes each clip's chance of being drawn proportional to `weights` [clips]."""
        if weights.shape != self.weights.shape or weights.min() < 0 or not 0 < weights.sum() < np.inf:
            raise InputError(f"give {len(self.weights)} finite sampling weights, none negative and not all zero")
        self.weights[:] = weights
        cumulative = np.cumsum(self.weights)
        self._cumulative.copy_(floats(cumulative / cumulative[-1], self._cumulative.device))

    def set_start_chances(self, chances: np.ndarray) -> None:
        """Sets each time bin's chance [bins] of holding an episode's start. A clip's chances must add up to 1."""
        self.start_chances, cumulative = chances, np.cumsum(chances)
        before_clip = np.concatenate([[0], cumulative])[self.bins.starts[:-1]]
        self._bin_cumulative.copy_(floats(cumulative - before_clip[self.bins.clip], self._bin_cumulative.device))

    def pin(self, motion_ids: Sequence[int]) -> None:
        """From its next episode on, env i plays only `motion_ids[i]`. An id of -1 leaves an env free."""
        if len(motion_ids) != len(self.pinned_ids) or not all(-1 <= i < len(self.weights) for i in motion_ids):
            raise InputError(f"pin needs {len(self.pinned_ids)} motion ids from -1 to {len(self.weights) - 1}")
        self.pinned_ids.copy_(ints(motion_ids, self.pinned_ids.device))

    def sample(self, mask: torch.Tensor) -> None:
        """Draws a clip and a start frame for the envs where `mask` [envs] is set."""
        self._sampling.copy_(mask)
        self._sample()

    def live_state(self) -> State:
        return {name: getattr(self, name) for name in ("motion_ids", "frames", "episode_keys", "pinned_ids", "draws")}

    def _allocate(self, num_envs: int) -> None:
        device = self._clip_steps.device
        self.motion_ids, self.frames, self.episode_keys, self.draws = (
            torch.zeros(num_envs, dtype=torch.int32, device=device) for _ in range(4)
        )
        self.pinned_ids = torch.full_like(self.motion_ids, -1)
        self._sampling = torch.zeros(num_envs, dtype=torch.bool, device=device)
        self._sample = bind(
            _sample,
            num_envs,
            device,
            *(self._seed, self._cumulative, self._clip_steps, self.pinned_ids, self._sampling),
            *(self.bins.frames, self._bin_starts, self._bin_cumulative),
            *(self.draws, self.motion_ids, self.frames, self.episode_keys),
        )


@wp.kernel
def _sample(
    seed: int,
    cumulative: wp.array[float],
    clip_steps: wp.array[int],
    pinned_ids: wp.array[int],
    sampling: wp.array[bool],
    bin_frames: int,
    bin_starts: wp.array[int],
    bin_cumulative: wp.array[float],
    draws: wp.array[int],
    motion_ids: wp.array[int],
    frames: wp.array[int],
    episode_keys: wp.array[int],
) -> None:
    env = wp.tid()
    if not sampling[env]:
        return
    rng = wp.rand_init(int(wp.rand_init(seed, env)), draws[env])
    draws[env] = draws[env] + 1
    # A draw from (0, 1] never lands on a clip of weight zero.
    clip = wp.lower_bound(cumulative, 1.0 - wp.randf(rng))
    if pinned_ids[env] >= 0:
        clip = pinned_ids[env]
    motion_ids[env] = clip
    time_bin = wp.lower_bound(bin_cumulative, bin_starts[clip], bin_starts[clip + 1], 1.0 - wp.randf(rng))
    first_frame = (time_bin - bin_starts[clip]) * bin_frames
    frames[env] = wp.randi(rng, first_frame, wp.min(first_frame + bin_frames, clip_steps[clip]))
    episode_keys[env] = wp.randi(rng)
