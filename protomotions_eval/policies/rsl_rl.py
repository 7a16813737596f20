"""Rebuilds the actor of an rsl_rl checkpoint (`model_*.pt`) from its tensors."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from motion_lib.errors import InputError
from motion_lib.formats.pickles import load_torch

_ACTIVATIONS = {
    "crelu": nn.CELU,
    "elu": nn.ELU,
    "gelu": nn.GELU,
    "identity": nn.Identity,
    "lrelu": nn.LeakyReLU,
    "mish": nn.Mish,
    "relu": nn.ReLU,
    "selu": nn.SELU,
    "sigmoid": nn.Sigmoid,
    "softplus": nn.Softplus,
    "swish": nn.SiLU,
    "tanh": nn.Tanh,
}
_EPSILON = 0.01  # rsl_rl's EmpiricalNormalization adds this to the standard deviation.
# Inference needs neither the exploration noise, nor these statistics, nor the other networks in older checkpoints.
_UNUSED = re.compile(
    r"(distribution\.)?(log_)?std(_param)?|obs_normalizer\.(_var|count)|(critic|teacher|memory_[ct]).*"
)


class RslActor(nn.Module):
    """Computes the mean action of an MLP with a plain Gaussian head."""

    mean: torch.Tensor
    spread: torch.Tensor

    def __init__(self, tensors: dict[str, torch.Tensor], activation: str | None) -> None:
        super().__init__()
        if (activation := (activation or "").lower()) not in _ACTIVATIONS:
            raise InputError(
                f"it does not store its activation; keep the run's params/agent.yaml beside it, "
                f"or set `activation` in the contract to one of {', '.join(_ACTIVATIONS)}"
            )
        rest = {name: tensor.float() for name, tensor in tensors.items() if not _UNUSED.fullmatch(name)}
        layers: list[nn.Module] = []
        while {weight := f"mlp.{len(layers)}.weight", bias := f"mlp.{len(layers)}.bias"} <= rest.keys():
            layer = nn.Linear(1, 1, device="meta")
            layer.weight, layer.bias = nn.Parameter(rest.pop(weight)), nn.Parameter(rest.pop(bias))
            layers += [layer, _ACTIVATIONS[activation]()]
        self.mlp = nn.Sequential(*layers[:-1])
        normalized = {"obs_normalizer._mean", "obs_normalizer._std"} <= rest.keys()
        self.register_buffer("mean", rest.pop("obs_normalizer._mean") if normalized else torch.zeros(()))
        self.register_buffer("spread", rest.pop("obs_normalizer._std") + _EPSILON if normalized else torch.ones(()))
        if rest or not layers:
            extra = min(rest, default="no layers")
            raise InputError(f"its actor is not an MLP with a Gaussian head (it has {extra}); export it to ONNX")

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        return self.mlp((observation - self.mean) / self.spread)


def actor_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Reads the actor's tensors. Those in older checkpoints are renamed to the current layout's names."""
    saved = load_torch(path)
    for key in ("actor_state_dict", "student_state_dict"):
        if tensors := _section(saved, key):
            return tensors
    if not (tensors := _section(saved, "model_state_dict")):
        raise InputError("it is no checkpoint of rsl_rl and no TorchScript; export the policy to ONNX")
    tensors = {re.sub(r"^(actor|student)\.", "mlp.", name): tensor for name, tensor in tensors.items()}
    tensors = {re.sub(r"^(actor|student)_(?=obs_)", "", name): tensor for name, tensor in tensors.items()}
    # Before version 3 the normaliser belonged to the runner.
    return tensors | {f"obs_normalizer.{name}": it for name, it in _section(saved, "obs_norm_state_dict").items()}


def _section(saved: Any, key: str) -> dict[str, torch.Tensor]:
    section = saved.get(key) if isinstance(saved, dict) else None
    items = section.items() if isinstance(section, dict) else ()
    return {str(name): tensor for name, tensor in items if isinstance(tensor, torch.Tensor)}
