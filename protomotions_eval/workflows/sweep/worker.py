"""The side of a sweep that opens checkpoints and simulates. It never touches the sweep's folder."""

import logging
import os
import socket
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mujoco

from motion_lib.errors import InputError
from protomotions_eval.results import media
from protomotions_eval.results.result import Result
from protomotions_eval.sim.engines import batch_size, choose_device, choose_engine
from protomotions_eval.utils.exits import shortage_behind
from protomotions_eval.workflows.sweep.target import Identity, Inputs, SweepTarget, TrialScorer

_log = logging.getLogger(__name__)


class Machine(NamedTuple):
    """What a worker runs on."""

    engine: str
    """The simulator, device type and MuJoCo version. Results are comparable only if this is equal."""
    batch_size: int


class Failure(NamedTuple):
    """The error that a call returns in place of its answer. It is never a verdict on a policy."""

    message: str
    is_crash: bool
    """Whether the worker must be replaced and the call may be retried. It is false for bad input."""


class Worker:
    """Keeps one scorer, and with it the simulator, from one checkpoint to the next."""

    def __init__(self, target: SweepTarget) -> None:
        self._target = target
        self._scorer: tuple[Sequence[Any], TrialScorer] | None = None
        self._last_end = time.perf_counter()
        self._first_steps: float | None = None

    def answer(self, method: str, inputs: Inputs | None, *arguments: Any) -> Any:
        """Calls one of the methods below. `inputs` replace the worker's, unless they are None."""
        if inputs is not None:
            self._inputs, self._scorer = inputs, None
        try:
            return getattr(self, method)(*arguments)
        except InputError as error:
            return Failure(str(error), is_crash=False)
        except ConnectionError as error:  # A policy's server may be back for the next try.
            return Failure(str(error), is_crash=True)
        except Exception as error:
            if shortage := shortage_behind(error):
                return Failure(shortage, is_crash=True)
            traceback.print_exc()
            return Failure(f"it crashed with {type(error).__name__}: {error!s:.1000}", is_crash=True)
        finally:
            self._last_end = time.perf_counter()

    def machine(self) -> Machine:
        config = self._target.config
        engine = f"{choose_engine(config)} on {choose_device(config).type}, MuJoCo {mujoco.__version__}"
        return Machine(engine, batch_size(config))

    def identify(self, label: str) -> Identity:
        return self._target.identify(label)

    def score(self, label: str, expected: Identity, trials: Sequence[Any]) -> list[tuple[Result, dict[str, bytes]]]:
        """Scores the trials in one batch. Returns each one's result and its media files by name."""
        policy, identity = self._target.open(label)
        if identity != expected:
            raise InputError(f"{self._target.checkpoints[label]}: it changed during the sweep; sweep a copy of it")
        self._first_steps = None
        scorer = self._scorer_for(trials)
        results = scorer.score_trials(policy, trials)
        for result in results:
            result.provenance["sweep"] = {
                "label": label,
                "worker": f"{socket.gethostname()}:{os.getpid()}",
                "runs_in_batch": len(trials),
                "start_seconds": self._first_steps and self._first_steps - self._last_end,
            }
        return [(result, self._media_of(label, scorer, policy, result)) for result in results]

    def _media_of(self, label: str, scorer: TrialScorer, policy: Any, result: Result) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            try:
                self._target.add_media(scorer, policy, result, Path(folder))
            except Exception as error:  # A failed video must not discard the scores, which are valid.
                _log.warning("%s: a run is saved without all of its videos (%s)", label, error)
            return {file.name: file.read_bytes() for file in Path(folder, media.FOLDER).glob("[!.]*")}

    def _scorer_for(self, trials: Sequence[Any]) -> TrialScorer:
        target = self._target
        all_fit = len(target.trials) * self._inputs.episodes <= target.max_episodes
        served = target.trials if all_fit and not target.config.fresh_process else trials
        if self._scorer is None or self._scorer[0] != served:
            self._scorer = None
            self._scorer = served, target.make_scorer(self._inputs.content, served, self._note_steps)
        return self._scorer[1]

    def _note_steps(self, progress: Any) -> None:
        self._first_steps = self._first_steps or time.perf_counter()
