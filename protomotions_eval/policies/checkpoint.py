"""The tracker networks that `train` builds, and the checkpoint format that stores them."""

import json
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import safetensors
import safetensors.torch
import torch
from pydantic import Field, PositiveInt
from torch import nn

from motion_lib.errors import InputError
from protomotions_eval.model.contract import Contract
from protomotions_eval.policies.policy import ContextModule, Policy
from protomotions_eval.runtime.state import State, section
from protomotions_eval.utils.config import CommaSeparated, Config

_Width = Annotated[int, Field(gt=0, le=8192)]

SUFFIX = ".safetensors"
FORMAT_VERSION = 2
SHIPPED_TRACKER = Path(__file__).with_name("tracker" + SUFFIX)
_HEADER_KEY = "protomotions-eval/checkpoint"


class NetworkConfig(Config):
    kind: Literal["mlp", "recurrent"] = "mlp"
    hidden: Annotated[tuple[_Width, ...], CommaSeparated] = Field((512, 256, 128), max_length=16)
    memory_size: _Width = 128
    """The width of a recurrent network's GRU."""
    latent_size: _Width = 16
    """The width of the noise that a recurrent network draws once per episode, as MaskedMimic does."""


class Normalizer(nn.Module):
    """Standardises observations. Only `update` updates the statistics, in train mode and in eval mode alike."""

    mean: torch.Tensor
    variance: torch.Tensor
    count: torch.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        return ((observation - self.mean) / (self.variance.sqrt() + 0.01)).clamp(-10, 10)

    def update(self, mean: torch.Tensor, variance: torch.Tensor, count: int) -> None:
        """Updates the running mean and variance in place with those of a batch of `count` observations."""
        self.count += count
        share, shift = (count / self.count).float(), mean - self.mean
        self.variance += share * (variance - self.variance + (1 - share) * shift.square())
        self.mean += share * shift


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ELU())]
    return nn.Sequential(*layers[:-1])


class MlpTracker(nn.Module):
    def __init__(self, config: NetworkConfig, observation_size: int, joints: int) -> None:
        super().__init__()
        self.normalizer = Normalizer(observation_size)
        self.head = mlp(observation_size, *config.hidden, joints)

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        return self.head(self.normalizer(observation))


class RecurrentTracker(ContextModule):
    """A GRU tracker. Its context is the episode's latent followed by the GRU's hidden state."""

    def __init__(self, config: NetworkConfig, observation_size: int, joints: int) -> None:
        super().__init__()
        self.noise_size, self.context_size = config.latent_size, config.latent_size + config.memory_size
        self.normalizer = Normalizer(observation_size)
        self.cell = nn.GRUCell(observation_size, config.memory_size)
        self.head = mlp(observation_size + self.context_size, *config.hidden, joints)

    def forward(self, observation: torch.Tensor, context: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        observation = self.normalizer(observation)
        memory = self.cell(observation, context[:, self.noise_size :].contiguous())
        context = torch.cat([context[:, : self.noise_size], memory], dim=1)
        return self.head(torch.cat([observation, context], dim=1)), context


def make_tracker(config: NetworkConfig, observation_size: int, joints: int) -> MlpTracker | RecurrentTracker:
    return (MlpTracker if config.kind == "mlp" else RecurrentTracker)(config, observation_size, joints)


class Header(Config):
    format_version: int = FORMAT_VERSION
    contract: Contract
    network: NetworkConfig
    observation_size: PositiveInt
    joints: PositiveInt
    trainer: dict[str, Any]
    """The trainer's counters and settings. Scoring reads none of it."""


@dataclass(frozen=True)
class Checkpoint:
    header: Header
    tensors: State
    """The tracker's tensors are under `model.policy.module.`, and all others belong to the trainer."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with safetensors.safe_open(path, "pt") as file:
                settings = json.loads((file.metadata() or {}).get(_HEADER_KEY, "{}"))
                if "format_version" not in settings:
                    raise InputError("it is not a checkpoint of ours; give one that `train` wrote")
                if settings["format_version"] not in range(1, FORMAT_VERSION + 1):
                    raise InputError(f"its format is version {settings['format_version']}; upgrade protomotions-eval")
                return cls(Header.load(overrides=settings), {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        except (safetensors.SafetensorError, json.JSONDecodeError) as error:
            if path.suffix.lower() != SUFFIX:
                raise InputError(f"expected a {SUFFIX} file that `train` wrote") from None
            raise InputError(f"it is damaged ({error}); copy it again") from None

    def to_bytes(self) -> bytes:
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in self.tensors.items()}
        return safetensors.torch.save(tensors, {_HEADER_KEY: self.header.model_dump_json()})

    def policy(self) -> Policy:
        # On the meta device, the header's sizes allocate no memory and no random number is drawn.
        with torch.device("meta"):
            tracker = make_tracker(self.header.network, self.header.observation_size, self.header.joints)
        try:
            tracker.load_state_dict(section(self.tensors, "model.policy.module"), assign=True)
        except RuntimeError:
            raise InputError("its weights do not match its header; copy it again") from None
        return Policy(tracker, self.header.contract, contract_source="the checkpoint")
