"""A policy's rollout state: its memory and its per-episode noise."""

import torch
import warp as wp

from protomotions_eval.policies.policy import Policy
from protomotions_eval.runtime.kernels import bind
from protomotions_eval.runtime.rowwise import RowwiseCall
from protomotions_eval.runtime.state import State, Stateful, makes_state

wp.set_module_options({"enable_backward": False})


class PolicyContext(Stateful):
    """`values` [envs, context_size] is the context of each env. `episode_keys` is the motion manager's."""

    @makes_state
    def __init__(self, policy: Policy, episode_keys: torch.Tensor) -> None:
        envs, device = len(episode_keys), episode_keys.device
        self.values = torch.zeros(envs, policy.context_size, device=device)
        self._fresh = torch.zeros_like(self.values)
        noise = torch.zeros(envs, policy.noise_size, device=device)
        self._draw_noise = bind(_draw_noise, envs, device, episode_keys, noise)
        self._make_fresh = RowwiseCall(
            "the policy's initial_context", lambda noise: [policy.initial_context(noise)], [noise], [self._fresh]
        )

    def reset(self, mask: torch.Tensor) -> None:
        """Gives the envs where `mask` [envs] is set the context of their new episode."""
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
