"""A tracker with what PPO adds to it: exploration noise and a critic."""

import math

import torch
from torch import nn

from protomotions_eval.model.contract import Contract
from protomotions_eval.policies.checkpoint import NetworkConfig, make_tracker, mlp
from protomotions_eval.policies.policy import Policy


class ActorCritic(nn.Module):
    def __init__(
        self, config: NetworkConfig, contract: Contract, observation_size: int, joints: int, std: float
    ) -> None:
        super().__init__()
        tracker = make_tracker(config, observation_size, joints)
        # A new tracker outputs almost nothing, and so starts from the reference's own pose.
        for parameter in tracker.head[-1].parameters():
            parameter.data *= 0.01
        self.policy = Policy(tracker, contract)
        self.log_std = nn.Parameter(torch.full((joints,), math.log(std)))
        self.critic = mlp(observation_size, *config.hidden, 1)
        self.normalize = tracker.normalizer.forward
        self.update_normalizer = tracker.normalizer.update
        self.normalizer_statistics = tracker.normalizer.buffers

    def value(self, observation: torch.Tensor) -> torch.Tensor:
        return self.critic(self.normalize(observation)).squeeze(-1)

    def action_means(self, observation: torch.Tensor, context: torch.Tensor, fresh: torch.Tensor) -> torch.Tensor:
        """Returns the means [time, envs, joints] for stored steps [time, envs, ...].

        The context is carried forward, so that gradients flow through time, except where an episode is `fresh`.
        """
        means, carried = [], context[0]
        for step in range(len(observation)):
            mean, carried = self.policy(observation[step], torch.where(fresh[step, :, None], context[step], carried))
            means.append(mean)
        return torch.stack(means)

    def forward(
        self, observation: torch.Tensor, context: torch.Tensor, fresh: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns action means, their log standard deviation and values for stored steps [time, envs, ...]."""
        return self.action_means(observation, context, fresh), self.log_std.clone(), self.value(observation)
