"""What a sweep needs to know of the kind of policy that it scores."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from protomotions_eval.evaluator.jobs import MAX_JOBS
from protomotions_eval.model.contract import Contract
from protomotions_eval.results.result import Result
from protomotions_eval.sim import MAX_ENVS


class Identity(NamedTuple):
    """All that a checkpoint adds to a result."""

    checkpoint: str
    contract: str
    """Checkpoints for which this is the same can share a simulator."""
    control_fps: float
    max_envs: int = MAX_ENVS
    """The most envs that it can fill. This alone changes no result."""


class Inputs(NamedTuple):
    """What the driver reads once and sends to the workers."""

    content: Any
    digest: str
    episodes: int
    """In one run."""


class TrialScorer(Protocol):
    def score_trials(self, policy: Any, trials: Sequence[Any]) -> list[Result]: ...


class SweepTarget(ABC):
    """Trackers on clips, or camera policies on a task. A copy goes to each worker.

    Attributes:
        config: The `SweepKeys` and the settings of one run, which include `SimConfig`'s.
        trials: Each has a `seed` and a `mode`, which has a `name`.
        checkpoints: Each one's place by its label.
        max_episodes: The most that one scorer's trials may have together.
        has_local_workers: Whether all run on the driver's machine, and so can open its files.
    """

    config: Any
    trials: Sequence[Any]
    checkpoints: Mapping[str, str]
    max_episodes = MAX_JOBS
    has_local_workers = True

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """As JSON, all else that decides a result, apart from the engine, the inputs and the trial."""

    @abstractmethod
    def read_inputs(self, control_fps: float) -> Inputs:
        """Called by the driver, once for each rate."""

    @abstractmethod
    def open(self, label: str) -> tuple[Any, Identity]:
        """The policy. Called by workers, as is all that a broken checkpoint could crash."""

    def identify(self, label: str) -> Identity:
        return self.open(label)[1]

    @abstractmethod
    def make_scorer(self, content: Any, trials: Sequence[Any], on_progress: Any) -> TrialScorer: ...

    def server_of(self, label: str) -> str | None:
        """A server may keep one episode's state, so it gets one worker at a time."""
        return None

    @abstractmethod
    def add_media(self, scorer: Any, policy: Any, result: Result, folder: Path) -> None:
        """Fills the `media/` of an empty folder with the pictures and videos of a result that the scorer just gave."""


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def contract_digest(contract: Contract) -> str:
    return digest_of(contract.model_dump_json(exclude_defaults=True))
