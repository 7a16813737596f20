"""Each env's actions and the reference that they stand for, from the start of its episode."""

from typing import Literal

import numpy as np
import torch

from protomotions_eval.env.reference import Library
from protomotions_eval.runtime.kernels import floats, pack
from protomotions_eval.runtime.state import State, Stateful
from protomotions_eval.tasks.protocol import FPS

Lookahead = Literal["chunk", "hold"]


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
