"""A tracker behind `serve`. The server keeps nothing: an env's context travels with its observation."""

import torch
from torch import nn

from motion_lib.errors import InputError
from protomotions_eval.policies.policy import Policy
from protomotions_eval.remote import batched
from protomotions_eval.remote.batched import TrackerDescription, float_rows
from protomotions_eval.remote.link import Link


class RemoteTracker(Policy):
    """Has the contract and the digest of the policy that the server loaded."""

    pads_itself = True

    def __init__(self, url: str, timeout: float | None = None) -> None:
        link = Link(url, timeout)
        served = link.describe()
        if not isinstance(served, TrackerDescription):
            raise InputError(f"{link.url}: it is not a tracker behind `serve`; give a camera policy to `task`")
        super().__init__(_Requests(link, served), served.contract)
        self._url, self._served_digest = link.url, served.digest

    @property
    def origin(self) -> str:
        return self._url

    def forward(self, observation: torch.Tensor, context: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.module(observation, context)

    def digest(self) -> str:
        return self._served_digest


class _Requests(nn.Module):
    """On a GPU its copies to the host make it wait, which keeps it out of the step's CUDA graph."""

    def __init__(self, link: Link, served: TrackerDescription) -> None:
        super().__init__()
        self._link, self._served = link, served
        self.context_size, self.noise_size = served.context_size, served.noise_size

    def initial_context(self, noise: torch.Tensor) -> torch.Tensor:
        reply = self._link.post_rows(
            batched.INITIAL_CONTEXT, {"noise": noise}, lambda rows: float_rows(rows, context=self.context_size)
        )
        return reply["context"].to(noise.device)

    def forward(self, observation: torch.Tensor, context: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if observation.shape[1] != self._served.observation_size:
            raise RuntimeError(f"{self._link.url} takes {self._served.observation_size}")
        reply = self._link.post_rows(
            batched.ACT,
            {"observation": observation, "context": context},
            lambda rows: float_rows(rows, action=self._served.action_size, context=self.context_size),
        )
        return reply["action"].to(observation.device), reply["context"].to(observation.device)
