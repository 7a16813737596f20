"""Saving and restoring per-env state."""

from abc import ABC, abstractmethod

import torch

State = dict[str, torch.Tensor]
Rows = torch.Tensor | slice

makes_state = torch.inference_mode(False)
"""Decorates a function that creates long-lived tensors. If they were created in a caller's inference mode, they could
not be changed in place outside that mode or on another thread."""


class Stateful(ABC):
    """Something with a row of state per env. Snapshots and moves between batches are both a save and a restore."""

    @abstractmethod
    def live_state(self) -> State:
        """Returns the state tensors without copying them, each [envs, ...]. They determine every later step."""

    def save_state(self, rows: Rows = slice(None)) -> State:
        return {name: tensor[rows].clone() for name, tensor in self.live_state().items()}

    def restore_state(self, saved: State, rows: Rows = slice(None)) -> None:
        """Copies in place, since bound kernels and CUDA graphs hold the tensors' addresses."""
        for name, tensor in self.live_state().items():
            tensor[rows] = saved[name].to(tensor.device)


def nested(**parts: Stateful) -> State:
    """Returns the live state of several parts under dotted names."""
    return prefixed(**{name: part.live_state() for name, part in parts.items()})


def prefixed(**sections: State) -> State:
    return {f"{prefix}.{name}": tensor for prefix, state in sections.items() for name, tensor in state.items()}


def section(state: State, prefix: str) -> State:
    """Returns the tensors under one prefix, with the prefix removed. It undoes `prefixed`."""
    return {name.removeprefix(f"{prefix}."): tensor for name, tensor in state.items() if name.startswith(f"{prefix}.")}
