"""What the evaluator needs from an env."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from motion_lib.errors import InputError
from motion_lib.library import ClipInfo
from protomotions_eval.env.motion_manager import MimicMotionManager
from protomotions_eval.model.conditions import Ranges
from protomotions_eval.runtime.rowwise import RowwiseCall
from protomotions_eval.runtime.state import Rows, State
from protomotions_eval.utils.config import StateFunction

NO_JOB = -1

# The entries of `Measures.outcomes`.
RUNNING = 0
SUCCEEDED = 1
"""The episode has reached its goal, and ends with this step."""
WAITING = 2
"""The episode could not begin yet. The step is not scored, and the env is started on the same job again."""


class MetricInfo(NamedTuple):
    """Describes one of an env's metrics."""

    unit: str = ""
    first_step: int = 1
    """The first step on which it has a value. Steps count from 1, and a difference over time needs earlier steps."""
    default: bool = True
    """Whether it is measured even if no rule and no `extra_metrics` names it."""


class Starts(NamedTuple):
    """Tells an env which episodes to start. The tensors are [envs] and keep their addresses."""

    mask: torch.Tensor
    """bool, set for the envs that start now. The other entries of every env describe its latest episode."""
    jobs: torch.Tensor
    """int32. -1 marks a background env, which is not scored and may play whatever it likes."""
    clips: torch.Tensor
    """int32, the index in `EvalEnv.clips` of the clip to play from its beginning. -1 for a background env."""
    keys: torch.Tensor
    """int32, the seed from which everything random in a job's episode must be drawn."""
    modes: torch.Tensor
    """int32, what `EvalEnv.mode_index` gave for the job's mode."""
    nudges: torch.Tensor
    """rad. Each joint should start off by up to this much."""
    lift: float
    """Metres above the reference at which to start."""


@dataclass
class Measures:
    """What an env reports after each step. `update` writes the tensors in place."""

    values: torch.Tensor
    """float32 [envs, metrics]"""
    done: torch.Tensor
    """bool [envs]. A background env is started again where this is set."""
    update: Callable[[], None]
    faults: torch.Tensor | None = None
    """int32 [envs], the fault bits of `model.state`. A non-finite episode fails, and one that overflowed is redone."""
    outcomes: torch.Tensor | None = None
    """int32 [envs], for an env with a goal. Its episodes fail with `timeout` unless they report `SUCCEEDED` in time."""
    bodies: torch.Tensor | None = None
    """int32 [envs, located metrics], the index in `EvalEnv.body_names` of the body that is worst in each."""
    history: State = field(default_factory=dict)
    """Tensors [envs, ...] in which the metrics keep earlier steps. They move with an episode to a smaller batch."""
    calls: Sequence[RowwiseCall] = ()
    """The user's functions that `update` runs. A result is repeatable only if all of them are."""


class EvalEnv(ABC):
    """A batch of envs that the evaluator can run. Nothing in it resets by itself.

    A subclass sets the attributes that have no default, and implements the abstract methods. The rest is optional.
    """

    num_envs: int
    device: torch.device
    clips: Sequence[ClipInfo]
    """What can be played, in name order. A clip's `digest` identifies its content and seeds its episodes."""
    clip_steps: np.ndarray
    """[clips], the control steps that each lasts."""
    metrics: Mapping[str, MetricInfo]
    action_size: int
    observation: torch.Tensor
    """[envs, width], the policy's input. `start` and `step` update it in place."""
    episode_keys: torch.Tensor
    """int32 [envs], the seed of each env's episode, from which a policy draws its per-episode noise."""

    capturable = False
    """Whether `start`, `step` and `Measures.update` never wait for the GPU, so that a CUDA graph can record them."""
    resizable = False
    """Whether `resized` works, so that the last episodes can move to a smaller batch."""
    room: Hashable = None
    """The size of the engine's buffers, as `resized` takes it."""
    threads = 1
    """The CPU threads that the policy may use."""
    body_names: Sequence[str] = ()
    observation_terms: Sequence[tuple[str, int]] = ()
    """The name and width of each part of `observation`, for error messages."""
    motion_manager: MimicMotionManager | None = None
    """Samples the training clips. Without one there is no reweighting, and no env is pinned to a clip."""

    @abstractmethod
    def start(self, starts: Starts) -> None:
        """Resets the envs in `starts.mask`, and leaves the others as they are."""

    @abstractmethod
    def step(self, action: torch.Tensor) -> None:
        """Advances every env by one control step under `action` [envs, action_size]."""

    @abstractmethod
    def make_measures(
        self, names: Sequence[str], custom: Mapping[str, StateFunction], located: Sequence[str]
    ) -> Measures:
        """Prepares to measure each step. It is called once for a batch.

        Args:
            names: The env's own metrics, for the first columns of `Measures.values`.
            custom: The user's functions of the env's state, for the remaining columns.
            located: The metrics of the primary rule, for the columns of `Measures.bodies`.
        """

    @abstractmethod
    def save_state(self, rows: Rows = slice(None)) -> State:
        """Copies everything that decides what happens next in these envs."""

    @abstractmethod
    def restore_state(self, saved: State, rows: Rows = slice(None)) -> None:
        """Writes a saved state back into these envs, in place."""

    @property
    def repeatable(self) -> bool:
        """Whether an episode is known to depend, to the bit, on nothing but its job and the policy."""
        return False

    def resized(self, num_envs: int, room: Any) -> Self:
        """Returns another batch of the same env, into which rows of this one's state can be restored."""
        raise NotImplementedError

    def more_room(self, overflow: int) -> Hashable:
        """Returns a `room` in which to redo episodes that reported these overflow bits."""
        raise NotImplementedError

    def mode_index(self, mode: Ranges) -> int:
        """Returns the entry of `Starts.modes` that stands for this mode."""
        if mode.varies:
            raise InputError(f"{type(self).__name__} cannot vary its conditions; use the mode nominal")
        return 0

    def conditions(self, mode: Ranges, keys: torch.Tensor) -> dict[str, np.ndarray]:
        """Returns what the episodes with these keys draw in this mode: an array [episodes] for each factor."""
        return {}

    def describe(self) -> dict[str, Any]:
        """Returns the env's part of a result's provenance."""
        return {"engine": type(self).__name__}
