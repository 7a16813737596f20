"""Proximal policy optimisation: one epoch is a captured rollout and an update."""

import logging
from typing import NamedTuple

import torch
from lightning.fabric import Fabric

from agents.config import TrainConfig
from agents.model import ActorCritic
from agents.rewards import bind_reward
from motion_lib.errors import InputError
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.policies.context import PolicyContext
from protomotions_eval.runtime.graph import CapturedStep, shared_stream
from protomotions_eval.runtime.state import State, nested, section
from protomotions_eval.sim.simulator import OVERFLOW

_log = logging.getLogger(__name__)

_LEARNING_RATES = (1e-5, 3e-3)
_LEARNING_RATE_STEP = 1.25


class Experience(NamedTuple):
    """Each is [horizon, envs, ...]."""

    observation: torch.Tensor
    context: torch.Tensor
    fresh: torch.Tensor
    action: torch.Tensor
    noise: torch.Tensor
    """Standard normal: the action is the mean plus this many standard deviations."""
    reward: torch.Tensor
    done: torch.Tensor
    failed: torch.Tensor
    faults: torch.Tensor


class PpoAgent:
    """Has the attributes of the evaluator's `Agent`. It draws only from a generator of its own."""

    def __init__(self, env: TrackingEnv, model: ActorCritic, config: TrainConfig, fabric: Fabric, seed: int) -> None:
        self.env, self.motion_lib, self._fabric, self._config = env, env.motion_lib, fabric, config.ppo
        if env.num_envs < config.ppo.minibatches:
            raise InputError(f"{env.num_envs} envs cannot fill {config.ppo.minibatches} minibatches; raise num_envs")
        self.model = model.to(env.device)
        self.policy = model.policy
        self.optimizer = torch.optim.Adam(model.parameters(), config.ppo.learning_rate, fused=True)
        self._synced_model, self._synced_optimizer = fabric.setup(model, self.optimizer)
        self.generator = torch.Generator(env.device).manual_seed(seed)
        self.policy_context = PolicyContext(self.policy, env.motion_manager.episode_keys)
        self._restarting = torch.zeros_like(env.done)

        self._reward = torch.zeros(env.num_envs, device=env.device)
        self._compute_reward = bind_reward(env, config.rewards, self._reward)
        action, flag = env.state.action, env.done
        context, faults = self.policy_context.values, env.sim.faults
        like = Experience(env.observation, context, flag, action, action, self._reward, flag, flag, faults)
        self.experience = Experience(*(row.new_zeros(config.ppo.horizon, *row.shape) for row in like))
        self._now = torch.zeros(1, dtype=torch.long, device=env.device)
        self._captured_step = CapturedStep(self._step, env.device)

    def train_epoch(self) -> dict[str, float]:
        """Returns this rank's scalars for the log."""
        with torch.no_grad(), shared_stream(self.env.device):
            self.experience.noise.normal_(generator=self.generator)
            self._now.zero_()
            for _ in range(self._config.horizon):
                self._captured_step()
        scalars = self._update()
        self._update_normalizer()
        seen = self.experience
        if overflows := (seen.faults & OVERFLOW).count_nonzero().item():
            _log.warning("%d episodes outgrew the simulator's buffers and were cut short; raise `room`", overflows)
        return scalars | {
            "reward": seen.reward.mean().item() * self.env.contract.control_fps,
            "falls_per_second": seen.failed.float().mean().item() * self.env.contract.control_fps,
            "action_std": self.model.log_std.exp().mean().item(),
        }

    @torch.no_grad()
    def restart_episodes(self) -> None:
        self._restarting.fill_(True)
        self._restart()

    def rollout_state(self) -> State:
        """This rank's episodes and random numbers."""
        return nested(env=self.env, context=self.policy_context) | {"generator": self.generator.get_state()}

    def load_rollout_state(self, state: State) -> None:
        self.env.restore_state(section(state, "env"))
        self.policy_context.restore_state(section(state, "context"))
        self.generator.set_state(state["generator"])

    def _step(self) -> None:
        env, context = self.env, self.policy_context.values
        mean, next_context = self.policy(env.observation, context)
        action = mean + self.model.log_std.exp() * self.experience.noise.index_select(0, self._now)[0]
        self._store(observation=env.observation, context=context, fresh=env.state.age == 0, action=action)
        context.copy_(next_context)
        env.step(action)
        self._compute_reward()
        self._store(reward=self._reward, done=env.done, failed=env.failed, faults=env.sim.faults)
        self._now += 1

        self._restarting.copy_(env.done)
        self._restart()

    def _restart(self) -> None:
        self.env.motion_manager.sample(self._restarting)
        self.env.reset(self._restarting)
        self.policy_context.reset(self._restarting)

    def _store(self, **rows: torch.Tensor) -> None:
        for name, row in rows.items():
            getattr(self.experience, name).index_copy_(0, self._now, row[None])

    def _update(self) -> dict[str, float]:
        config, seen = self._config, self.experience
        with torch.no_grad():
            values, last_value = self.model.value(seen.observation), self.model.value(self.env.observation)
            advantages = estimate_advantages(seen, values, last_value, config.gamma, config.gae_lambda)
            returns = advantages + values
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            old_log_std = self.model.log_std.clone()
        batch = [seen.observation, seen.context, seen.fresh, seen.action, seen.noise, advantages, returns]
        if not self.policy.context_size:  # Without memory, steps can be shuffled freely.
            batch = [tensor.flatten(0, 1)[None] for tensor in batch]

        for _ in range(config.passes):
            order = torch.randperm(batch[0].shape[1], generator=self.generator, device=self.env.device)
            chunks = order.tensor_split(config.minibatches)
            losses = torch.stack(
                [self._descend([tensor[:, chunk] for tensor in batch], old_log_std) for chunk in chunks]
            )
        value_loss, kl = self._mean_over_ranks(losses.mean(0)).tolist()
        if not value_loss < float("inf"):
            raise RuntimeError("the loss is not finite; resume from the last checkpoint with a lower learning rate")
        return {"value_loss": value_loss, "kl": kl, "learning_rate": self._steer_learning_rate(kl)}

    def _descend(self, minibatch: list[torch.Tensor], old_log_std: torch.Tensor) -> torch.Tensor:
        """One gradient step. Returns the value loss and an estimate of the KL divergence from the rollout's policy."""
        config = self._config
        observation, context, fresh, action, noise, advantages, returns = minibatch
        mean, log_std, values = self._synced_model(observation, context, fresh)
        new_noise = (action - mean) * (-log_std).exp()
        log_ratio = (noise.square() - new_noise.square()).sum(-1) / 2 + (old_log_std - log_std).sum()
        ratio = log_ratio.clamp(max=10).exp()
        clipped = ratio.clamp(1 - config.clip_ratio, 1 + config.clip_ratio)
        policy_loss = -torch.minimum(ratio * advantages, clipped * advantages).mean()
        value_loss = (values - returns).square().mean()

        self._synced_optimizer.zero_grad()
        self._fabric.backward(policy_loss + value_loss - config.entropy_weight * log_std.sum())
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), config.max_gradient_norm)
        self._synced_optimizer.step()
        return torch.stack([value_loss.detach(), log_ratio.detach().square().mean() / 2])

    def _steer_learning_rate(self, kl: float) -> float:
        (group,), target = self.optimizer.param_groups, self._config.target_kl
        if target is not None:
            direction = (kl < target / 1.5) - (kl > target * 1.5)
            group["lr"] = min(max(group["lr"] * _LEARNING_RATE_STEP**direction, _LEARNING_RATES[0]), _LEARNING_RATES[1])
        return group["lr"]

    def _update_normalizer(self) -> None:
        """After the update, so that the rollout and its update see one and the same policy."""
        observations = self.experience.observation.flatten(0, 1)
        variance, own_mean = torch.var_mean(observations, dim=0, correction=0)
        mean = self._mean_over_ranks(own_mean.clone())
        variance = self._mean_over_ranks(variance + (own_mean - mean).square())
        self.model.absorb(mean, variance, len(observations) * self._fabric.world_size)

    def _mean_over_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(self._fabric.all_reduce(tensor, reduce_op="mean"))


def estimate_advantages(
    seen: Experience, values: torch.Tensor, last_value: torch.Tensor, gamma: float, gae_lambda: float
) -> torch.Tensor:
    """GAE. An episode that ends without a fall could have gone on, so it is worth its last state's value."""
    next_values = torch.where(seen.done, values * ~seen.failed, torch.cat([values[1:], last_value[None]]))
    advantages = seen.reward + gamma * next_values - values
    carry = gamma * gae_lambda * ~seen.done
    for step in reversed(range(len(values) - 1)):
        advantages[step] += carry[step] * advantages[step + 1]
    return advantages
