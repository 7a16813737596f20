"""The one kind of policy that the evaluator runs."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from protomotions_eval.policies.contract import Contract

IN_PYTHON = "Python code"
"""The source of a contract that a program passed as an object."""


class Policy(nn.Module):
    """A torch module with its contract.

    A plain module maps observations [envs, width] to actions [envs, joints].

    A module with memory or per-episode noise keeps them in a context, one row per env, which the caller holds.
    It has the integer attributes `context_size` and `noise_size`, and two methods:

        initial_context(noise [envs, noise_size]) -> context [envs, context_size]
        forward(observation, context) -> (action, next context)

    The noise is standard normal and is drawn from the episode's key.

    Attributes:
        contract_source: A short phrase that says where the contract came from, such as "the checkpoint".
    """

    def __init__(
        self,
        module: nn.Module,
        contract: Contract,
        source: Path | None = None,
        weight_files: Sequence[Path] = (),
        contract_source: str = IN_PYTHON,
    ) -> None:
        """`weight_files` are those that `source` refers to."""
        super().__init__()
        self.module = module
        self.contract = contract
        self.contract_source = contract_source
        self.source = source
        # Hashed now: a trainer may replace the file while it is being scored.
        files = [] if source is None else [source, *weight_files]
        self._file_digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
        self.context_size: int = getattr(module, "context_size", 0)
        self.noise_size: int = getattr(module, "noise_size", 0)

    def forward(self, observation: torch.Tensor, context: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.module(observation, context) if self.context_size else (self.module(observation), context)

    def initial_context(self, noise: torch.Tensor) -> torch.Tensor:
        return self.module.initial_context(noise)  # type: ignore[operator]

    @property
    def origin(self) -> str | None:
        """The file or URL, for results."""
        return None if self.source is None else str(self.source)

    def digest(self) -> str:
        """SHA-256 of the files that the policy came from or, without any, of its weights."""
        if self.source is not None:
            return self._file_digest
        digest = hashlib.sha256()
        for tensor in self.module.state_dict().values():
            digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()
