"""Camera policies, which answer an image with a chunk of actions for a tracker to follow."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from motion_lib.errors import InputError

if TYPE_CHECKING:
    from protomotions_eval.tasks.task import World


STATE_SIZE = 64


def check_action_width(width: int) -> None:
    """Refuses an action width that HumanoidArena's G1 does not take."""
    if width not in (40, 64, 66):
        raise InputError(f"its action has {width} numbers; a task takes 40 (semantic_v3), or 64 or 66 (latent64)")


class Sight(NamedTuple):
    """What a camera policy is given, with a row for each env that needs a new chunk."""

    slots: Sequence[int]
    """Each row's place in the policy's memory, below `max_envs`. An episode keeps its slot."""
    images: torch.Tensor
    """uint8 [rows, height, width, 3], RGB from the head camera."""
    state: torch.Tensor
    """[rows, STATE_SIZE], in HumanoidArena's layout."""
    instruction: str
    world: "World | None" = None
    """The simulator's true state. Only a `privileged` policy gets it."""


class ChunkPolicy(ABC):
    """A camera policy. An exception from it ends the run, and is never counted as a failed episode.

    Attributes:
        source: The file or URL, for the result.
        digest: SHA-256 of what it was loaded from, or the empty string if that is unknown.
        image_size: The height and width that it wants. None: any.
        max_envs: The most episodes that it can follow at once. None: any number.
        repeatable: Whether a row's chunk depends, to the bit, on nothing but that episode's sights and seed.
        uses_camera: If False, nothing is drawn for it and its images are black.
        privileged: Whether it reads `Sight.world`, as a scripted expert does. Results say so.
    """

    source: str = ""
    digest: str = ""
    image_size: tuple[int, int] | None = None
    max_envs: int | None = None
    repeatable: bool = False
    uses_camera: bool = True
    privileged: bool = False

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> None:  # noqa: B027
        """Is told that these slots start new episodes, with these seeds."""

    @abstractmethod
    def predict(self, sight: Sight) -> torch.Tensor:
        """Returns chunks on any device: [rows, steps, 40] as `semantic_v3`, or 64 or 66 wide for a decoder."""
