"""The trackers that this project trains. They live here so that a checkpoint is scored without the trainer."""

from itertools import pairwise
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import nn

from protomotions_eval.config import CommaSeparated, Config

_Width = Annotated[int, Field(gt=0, le=8192)]


class NetworkConfig(Config):
    kind: Literal["mlp", "recurrent"] = "mlp"
    hidden: Annotated[tuple[_Width, ...], CommaSeparated] = Field((512, 256, 128), max_length=16)
    memory_size: _Width = 128
    """For `recurrent`: the width of its GRU."""
    latent_size: _Width = 16
    """For `recurrent`: the width of the noise that it draws once an episode, as MaskedMimic does."""


class Normalizer(nn.Module):
    """Standardises observations. Only `absorb` changes it, whatever the train/eval flag says."""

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

    def absorb(self, mean: torch.Tensor, variance: torch.Tensor, count: int) -> None:
        """Pools a batch's moments with those seen so far, in place."""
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


class RecurrentTracker(nn.Module):
    """Its context is the episode's latent followed by the GRU's memory."""

    def __init__(self, config: NetworkConfig, observation_size: int, joints: int) -> None:
        super().__init__()
        self.noise_size, self.context_size = config.latent_size, config.latent_size + config.memory_size
        self.normalizer = Normalizer(observation_size)
        self.cell = nn.GRUCell(observation_size, config.memory_size)
        self.head = mlp(observation_size + self.context_size, *config.hidden, joints)

    def initial_context(self, noise: torch.Tensor) -> torch.Tensor:
        return nn.functional.pad(noise, (0, self.context_size - self.noise_size))

    def forward(self, observation: torch.Tensor, context: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        observation = self.normalizer(observation)
        memory = self.cell(observation, context[:, self.noise_size :].contiguous())
        context = torch.cat([context[:, : self.noise_size], memory], dim=1)
        return self.head(torch.cat([observation, context], dim=1)), context


def make_tracker(config: NetworkConfig, observation_size: int, joints: int) -> MlpTracker | RecurrentTracker:
    return (MlpTracker if config.kind == "mlp" else RecurrentTracker)(config, observation_size, joints)
