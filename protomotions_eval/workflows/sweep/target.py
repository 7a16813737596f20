"""The interface between a sweep and the kind of policy that it scores."""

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
    """The properties of a checkpoint that decide its results."""

    checkpoint: str
    contract: str
    """A digest of the contract. Checkpoints with the same one can share a simulator."""
    control_fps: float
    max_envs: int = MAX_ENVS
    """The most envs that the policy can serve. Unlike the other fields, it changes no result."""


class Inputs(NamedTuple):
    """What the driver reads once and sends to the workers."""

    content: Any
    digest: str
    episodes: int
    """The number of episodes in one run."""


class TrialScorer(Protocol):
    def score_trials(self, policy: Any, trials: Sequence[Any]) -> list[Result]: ...


class SweepTarget(ABC):
    """Trackers on clips, or camera policies on a task. A copy goes to each worker.

    Attributes:
        config: The `SweepKeys` and the settings of one run, which include `SimConfig`'s.
        trials: The combinations of `mode` and `seed` that each checkpoint is scored in.
        checkpoints: The path or URL of each checkpoint, by label.
        max_episodes: The most episodes that one scorer's trials may have together.
        has_local_workers: Whether all workers run on the driver's machine, and so can open its files.
    """

    config: Any
    trials: Sequence[Any]
    checkpoints: Mapping[str, str]
    max_episodes = MAX_JOBS
    has_local_workers = True

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Returns, as JSON, the settings that decide a result, apart from the engine, the inputs and the trial."""

    @abstractmethod
    def read_inputs(self, control_fps: float) -> Inputs:
        """Reads the inputs. The driver calls it once for each control rate."""

    @abstractmethod
    def open(self, label: str) -> tuple[Any, Identity]:
        """Loads a checkpoint. Only workers call it, since a broken checkpoint could crash the process."""

    def identify(self, label: str) -> Identity:
        return self.open(label)[1]

    @abstractmethod
    def make_scorer(self, content: Any, trials: Sequence[Any], on_progress: Any) -> TrialScorer: ...

    def server_of(self, label: str) -> str | None:
        """Returns the URL of a remote policy. A server may hold episode state, so it gets one worker at a time."""
        return None

    @abstractmethod
    def add_media(self, scorer: Any, policy: Any, result: Result, folder: Path) -> None:
        """Writes the pictures and videos of the scorer's latest result to `media/` in an empty folder."""


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def contract_digest(contract: Contract) -> str:
    return digest_of(contract.model_dump_json(exclude_defaults=True))
