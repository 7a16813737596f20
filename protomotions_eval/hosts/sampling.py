"""The sampling weights, in the forms that another trainer's sampler can use."""

from collections.abc import Iterable

import numpy as np

from motion_lib.errors import InputError
from motion_lib.library import MotionLib
from protomotions_eval.env.motion_manager import MimicMotionManager


class Sampling:
    """Where training episodes should start, as of one evaluation.

    Attributes:
        names: The distinct clips.
        chances: float64 [clips], which add up to 1.
    """

    def __init__(self, motion_lib: MotionLib, manager: MimicMotionManager) -> None:
        self.names = [clip.name for clip in motion_lib.clips]
        self.chances = manager.weights / manager.weights.sum()
        self._steps, self._bins, self._start_chances = motion_lib.steps, manager.bins, manager.start_chances
        self._ids = {name: i for i, clip in enumerate(motion_lib.clips) for name in (clip.name, *clip.aliases)}

    def of_clips(self, names: Iterable[str]) -> np.ndarray:
        """The chances of these clips, in this order. Clips of the same content share one chance."""
        ids = self._find(names)
        return self.chances[ids] / np.bincount(ids)[ids]

    def of_frames(self, names: Iterable[str]) -> np.ndarray:
        """Each frame's chance of being a start, for these clips laid end to end at the control rate.

        A clip's last frame has none, since no step follows it.
        """
        names, bins, frames = list(names), self._bins, []
        for clip, chance in zip(self._find(names), self.of_clips(names), strict=True):
            frame_bins = np.arange(self._steps[clip]) // bins.frames
            shares = self._start_chances[bins.starts[clip] + frame_bins] / np.bincount(frame_bins)[frame_bins]
            frames.append(np.append(chance * shares, 0))
        return np.concatenate(frames)

    def _find(self, names: Iterable[str]) -> np.ndarray:
        try:
            return np.array([self._ids[name] for name in names], int)
        except KeyError as error:
            raise InputError(f"no clip {error} was evaluated; names are like {self.names[0]!r}") from None
