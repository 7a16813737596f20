"""A policy, and the state that it keeps for each env during a rollout."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
import warp as wp
from torch import nn

from protomotions_eval.model.contract import Contract
from protomotions_eval.runtime.kernels import bind, open_device
from protomotions_eval.runtime.rowwise import RowwiseCall
from protomotions_eval.runtime.state import State, Stateful, makes_state

wp.set_module_options({"enable_backward": False})

IN_PYTHON = "Python code"
"""The source of a contract that a program passed as an object."""


class Policy(nn.Module):
    """A torch module together with the contract that says what it observes and what its actions mean.

    A plain module maps observations [envs, width] to actions [envs, joints].

    A module with memory or per-episode noise keeps them in a context, one row per env, which the caller holds.
    Such a module has the integer attributes `context_size` and `noise_size`, and two methods:

        initial_context(noise [envs, noise_size]) -> context [envs, context_size]
        forward(observation, context) -> (action, next context)

    The noise is standard normal and is drawn from the episode's key.

    Args:
        source: The file that the module was loaded from, if any.
        weight_files: The files of external weights that `source` refers to.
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
        super().__init__()
        self.module = module
        self.contract = contract
        self.contract_source = contract_source
        self.source = source
        # The files are hashed at once, because a trainer may replace them during scoring.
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
        """The policy's file or URL, as results record it."""
        return None if self.source is None else str(self.source)

    def digest(self) -> str:
        """Returns the SHA-256 of the policy's files, or of its weights if it has no file."""
        if self.source is not None:
            return self._file_digest
        digest = hashlib.sha256()
        for tensor in self.module.state_dict().values():
            digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()


class ContextModule(nn.Module):
    """A module whose context starts as the episode's noise followed by zeros."""

    context_size: int
    noise_size = 0

    def initial_context(self, noise: torch.Tensor) -> torch.Tensor:
        return nn.functional.pad(noise, (0, self.context_size - self.noise_size))


class PolicyContext(Stateful):
    """Holds a policy's memory and per-episode noise for every env, as `values` [envs, context_size].

    `episode_keys` [envs] is the env's tensor of random keys, from which each episode's noise is drawn.
    """

    @makes_state
    def __init__(self, policy: Policy, episode_keys: torch.Tensor) -> None:
        # Every agent has a context, and on a user's own env nothing has started Warp before it.
        envs, device = len(episode_keys), open_device(str(episode_keys.device))
        self.values = torch.zeros(envs, policy.context_size, device=device)
        self._fresh = torch.zeros_like(self.values)
        noise = torch.zeros(envs, policy.noise_size, device=device)
        self._draw_noise = bind(_draw_noise, envs, device, episode_keys, noise)
        self._make_fresh = RowwiseCall(
            "the policy's initial_context", lambda noise: [policy.initial_context(noise)], [noise], [self._fresh]
        )

    def reset(self, mask: torch.Tensor) -> None:
        """Sets the initial context of a new episode in the envs where `mask` [envs] is true."""
        if self.values.numel():
            self._draw_noise()
            self._make_fresh()
            torch.where(mask[:, None], self._fresh, self.values, out=self.values)

    def live_state(self) -> State:
        return {"values": self.values}


@wp.kernel
def _draw_noise(episode_keys: wp.array[int], noise: wp.array2d[float]) -> None:
    env = wp.tid()
    rng = wp.rand_init(episode_keys[env])
    for i in range(noise.shape[1]):
        noise[env, i] = wp.randn(rng)
