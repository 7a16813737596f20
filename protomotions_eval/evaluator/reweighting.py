"""Turns verdicts into sampling weights, so that clips that fail are trained on more."""

from collections.abc import Sequence

import numpy as np
import torch

from motion_lib.errors import InputError
from motion_lib.library import ClipInfo
from motion_lib.options import Selection
from motion_lib.paths import user_path
from motion_lib.sources import names_from
from protomotions_eval.env.motion_manager import MimicMotionManager
from protomotions_eval.evaluator.config import ReweightingConfig
from protomotions_eval.results.result import Episodes
from protomotions_eval.runtime.state import State

FAILURE_LISTS = "failed_motions"
"""The folder of a run that holds each evaluation's failed clips."""

_MAX_WEIGHT = 1e100  # With a failure discount, a weight would otherwise grow until it overflows.
_BIN_MEMORY = 0.8  # The share of a bin's failures that is left after an evaluation.
_BIN_SHARE = 0.5  # The most of a clip's starts that its failures attract.


class Reweighter:
    """Keeps ProtoMotions' weights, and turns them into the motion manager's chances.

    Attributes:
        weights: [clips], ProtoMotions' weights. They multiply the library's own.
        streaks: [clips], evaluations failed in a row.
        bin_failures: [bins], a fading count of the failures just after each time bin.
    """

    def __init__(self, clips: Sequence[ClipInfo], manager: MimicMotionManager, config: ReweightingConfig) -> None:
        self._clips, self._manager, self._config = clips, manager, config
        self._prior = manager.weights * ~_excluded(clips, config.exclude)
        if not self._prior.any():
            raise InputError("reweighting.exclude leaves no clip to train on; exclude fewer")
        self.weights = np.ones(len(clips))
        self.streaks = np.zeros(len(clips), np.int64)
        self.bin_failures = np.zeros(len(manager.bins.clip))
        self._apply()

    def update(self, episodes: Episodes) -> None:
        """Updates the scored clips' weights. A clip has failed if any of its episodes has."""
        config, bins, failing = self._config, self._manager.bins, ~episodes.primary.success
        failed = np.unique(episodes.motion_ids[failing])
        succeeded = np.setdiff1d(episodes.motion_ids, failed)
        floor = 1 / len(self.weights)
        self.weights[succeeded] = np.maximum(self.weights[succeeded] * config.success_discount**config.epochs, floor)
        if config.failure_discount:
            growth = max(config.failure_discount**config.epochs, 1 / _MAX_WEIGHT)
            self.weights[failed] = np.minimum(self.weights[failed] / growth, _MAX_WEIGHT)
        else:
            self.weights[failed] = 1
        self.streaks[failed] += 1
        self.streaks[succeeded] = 0
        if config.time_bins:
            self.bin_failures[np.isin(bins.clip, episodes.motion_ids)] *= _BIN_MEMORY
            before = np.maximum(episodes.primary.steps[failing] // bins.frames - 1, 0)
            np.add.at(self.bin_failures, bins.starts[episodes.motion_ids[failing]] + before, 1)
        self._apply()

    def state_dict(self) -> State:
        """Returns the state with each clip's hash, so that it still fits after files move or the library changes."""
        digests = np.array([np.frombuffer(bytes.fromhex(clip.digest), np.uint8) for clip in self._clips])
        arrays = {"weights": self.weights, "streaks": self.streaks, "bin_failures": self.bin_failures}
        arrays |= {"digests": digests, "bin_starts": self._manager.bins.starts}
        return {name: torch.tensor(array) for name, array in arrays.items()}

    def load_state_dict(self, state: State) -> None:
        """Loads a saved state. Clips that it does not know keep their weight."""
        saved = {name: tensor.numpy() for name, tensor in state.items()}
        places = {digest.tobytes().hex(): place for place, digest in enumerate(saved["digests"])}
        known = [(i, places[clip.digest]) for i, clip in enumerate(self._clips) if clip.digest in places]
        if not known:
            raise InputError("its sampling weights are for other clips; give the clips that it was trained on")
        for new, old in known:
            self.weights[new], self.streaks[new] = saved["weights"][old], saved["streaks"][old]
            old_bins = slice(*saved["bin_starts"][old : old + 2])
            self.bin_failures[slice(*self._manager.bins.starts[new : new + 2])] = saved["bin_failures"][old_bins]
        self._apply()

    def _apply(self) -> None:
        config, bins = self._config, self._manager.bins
        prior = self._prior / self._prior.sum()
        weighted = prior * self.weights
        chances = (1 - config.uniform_share) * weighted / weighted.sum() + config.uniform_share * prior
        stubborn = self.streaks >= config.stubborn_after
        taken, allowed = chances[stubborn].sum(), max(config.stubborn_share, 2 * prior[stubborn].sum())
        if taken > allowed and (left := chances[~stubborn].sum()):
            chances *= np.where(stubborn, allowed / taken, (1 - allowed) / left)
        self._manager.set_weights(chances)

        totals = np.bincount(bins.clip, self.bin_failures)[bins.clip]
        attracted = _BIN_SHARE * self.bin_failures / np.maximum(totals, 1)
        self._manager.set_start_chances(attracted + (1 - _BIN_SHARE * np.minimum(totals, 1)) * bins.uniform)


def _excluded(clips: Sequence[ClipInfo], items: tuple[str, ...]) -> np.ndarray:
    selection = Selection(None, names_from([_newest_failures(item) for item in items]))
    selection.check_against({name for clip in clips for name in (clip.name, *clip.aliases)})
    return np.array([not selection.includes(clip.name, *clip.aliases) for clip in clips])


def _newest_failures(item: str) -> str:
    return str(max((user_path(item) / FAILURE_LISTS).glob("epoch_*.txt"), default=item))
