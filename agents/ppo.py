"""Proximal policy optimisation: one epoch is a captured rollout and an update."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from lightning.fabric import Fabric

from agents.config import TrainConfig
from agents.model import ActorCritic
from agents.rewards import bind_reward
from motion_lib.errors import InputError
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.model.state import OVERFLOW
from protomotions_eval.policies.policy import PolicyContext
from protomotions_eval.runtime.graph import CapturedStep, shared_stream
from protomotions_eval.runtime.state import State, nested, section

_log = logging.getLogger(__name__)

# Both limits are multiples of `target_kl`.
_UPDATE_KL_LIMIT = 2.0
_NORMALIZER_KL_LIMIT = 0.25
_MAX_ATTEMPTS = 20
_MAX_LEARNING_RATE = 3e-3
_MAX_LEARNING_RATE_GROWTH = 1.25  # In one epoch.


class Experience(NamedTuple):
    """The steps of one epoch. Each field is [horizon, envs, ...]."""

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
    """Trains a policy with PPO. It meets the evaluator's `Agent` protocol, and uses its own random generator only."""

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
        """Collects one rollout and updates the policy. Returns this rank's scalars for the log."""
        with torch.no_grad(), shared_stream(self.env.device):
            self.experience.noise.normal_(generator=self.generator)
            self._now.zero_()
            for _ in range(self._config.horizon):
                self._captured_step()
        scalars = self._update()
        data = self.experience
        if overflows := (data.faults & OVERFLOW).count_nonzero().item():
            _log.warning("%d episodes outgrew the simulator's buffers and were cut short; raise `room`", overflows)
        return scalars | {
            "reward": data.reward.mean().item() * self.env.contract.control_fps,
            "falls_per_second": data.failed.float().mean().item() * self.env.contract.control_fps,
            "action_std": self.model.log_std.exp().mean().item(),
        }

    @torch.no_grad()
    def restart_episodes(self) -> None:
        self._restarting.fill_(True)
        self._restart()

    def rollout_state(self) -> State:
        """Returns the state of this rank's episodes and random generator."""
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
        """Updates the normaliser and then the weights. Together they move the policy by about `target_kl`."""
        config, data = self._config, self.experience
        with torch.no_grad():
            values, last_value = self.model.value(data.observation), self.model.value(self.env.observation)
            advantages = estimate_advantages(data, values, last_value, config.gamma, config.gae_lambda)
            returns = advantages + values
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            old_log_std = self.model.log_std.clone()
        batch = [data.observation, data.context, data.fresh, data.action, data.noise, advantages, returns]
        if not self.policy.context_size:  # Without memory, steps can be shuffled freely.
            batch = [tensor.flatten(0, 1)[None] for tensor in batch]
        measure_kl = self._kl_from_current_policy(batch[:3], old_log_std)
        self._update_normalizer(measure_kl)

        # No learning rate is safe in advance. Its effect on the policy depends on the weights, action noise, batch
        # size and Adam's moments, and differs fifty-fold between a new network and a trained one with a new optimiser.
        (group,), target = self.optimizer.param_groups, config.target_kl
        undo = self._snapshot_weights()
        for attempt in range(_MAX_ATTEMPTS):
            rate, value_loss, kl = group["lr"], self._run_passes(batch, old_log_std), measure_kl()
            if target is not None:
                group["lr"] = min(rate * min(_step_scale(kl, target), _MAX_LEARNING_RATE_GROWTH), _MAX_LEARNING_RATE)
            if math.isfinite(value_loss + kl) and (target is None or kl <= _UPDATE_KL_LIMIT * target):
                return {"value_loss": value_loss, "kl": kl, "learning_rate": rate, "updates_undone": attempt}
            undo()
            if target is None:
                break
        raise RuntimeError("the loss is not finite; resume from the last checkpoint with a lower learning rate")

    @torch.no_grad()
    def _kl_from_current_policy(self, steps: list[torch.Tensor], old_log_std: torch.Tensor) -> Callable[[], float]:
        """Returns a function that measures how far the policy has moved since this call.

        The measure is the exact KL divergence between the Gaussians, averaged over the `steps` of all ranks. Every
        rank gets the same number, and so takes the same decisions.
        """
        old_means = self.model.action_means(*steps)

        @torch.no_grad()
        def measure() -> float:
            log_std = self.model.log_std
            shift = ((self.model.action_means(*steps) - old_means) * (-log_std).exp()).square().mean((0, 1))
            log_variance_ratio = 2 * (old_log_std - log_std)
            return self._mean_over_ranks((shift + log_variance_ratio.expm1() - log_variance_ratio).sum() / 2).item()

        return measure

    def _snapshot_weights(self) -> Callable[[], None]:
        """Returns a function that restores the weights and Adam's moments, as often as it is called."""

        def copy_of(moments: Mapping[torch.Tensor, State]) -> dict[torch.Tensor, State]:
            return {owner: {name: it.clone() for name, it in own.items()} for owner, own in moments.items()}

        weights = {parameter: parameter.detach().clone() for parameter in self.model.parameters()}
        moments = copy_of(self.optimizer.state)

        @torch.no_grad()
        def restore() -> None:
            for parameter, saved in weights.items():
                parameter.copy_(saved)  # In place, because the rollout's CUDA graph reads this memory.
            self.optimizer.state.clear()
            self.optimizer.state.update(copy_of(moments))

        return restore

    def _run_passes(self, batch: list[torch.Tensor], old_log_std: torch.Tensor) -> float:
        """Takes all gradient steps of one update. Returns the last pass's value loss, averaged over the ranks."""
        for _ in range(self._config.passes):
            order = torch.randperm(batch[0].shape[1], generator=self.generator, device=self.env.device)
            chunks = order.tensor_split(self._config.minibatches)
            losses = [self._descend([tensor[:, chunk] for tensor in batch], old_log_std) for chunk in chunks]
        return self._mean_over_ranks(torch.stack(losses).mean()).item()

    def _descend(self, minibatch: list[torch.Tensor], old_log_std: torch.Tensor) -> torch.Tensor:
        """Takes one gradient step. Returns the value loss."""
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
        return value_loss.detach()

    def _update_normalizer(self, measure_kl: Callable[[], float]) -> None:
        """Updates the observation statistics, which changes the policy too, most of all early in training.

        This comes before the gradient steps, so that the update's KL includes it. It is scaled back if its own KL is
        too large.
        """
        before = [statistic.clone() for statistic in self.model.normalizer_statistics()]
        observations = self.experience.observation.flatten(0, 1)
        variance, own_mean = torch.var_mean(observations, dim=0, correction=0)
        mean = self._mean_over_ranks(own_mean.clone())
        variance = self._mean_over_ranks(variance + (own_mean - mean).square())
        self.model.update_normalizer(mean, variance, len(observations) * self._fabric.world_size)
        if self._config.target_kl is None:
            return
        limit = _NORMALIZER_KL_LIMIT * self._config.target_kl
        for _ in range(_MAX_ATTEMPTS):
            if (kl := measure_kl()) <= limit:
                return
            for statistic, old in zip(self.model.normalizer_statistics(), before, strict=True):
                statistic.lerp_(old, 1 - _step_scale(kl, limit / 2))

    def _mean_over_ranks(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(self._fabric.all_reduce(tensor, reduce_op="mean"))


def _step_scale(kl: float, target: float) -> float:
    """Returns the factor on a step that turns its KL into `target`. A small step's KL grows with its square."""
    return max(math.sqrt(target / max(kl, 1e-30)), 0.1) if math.isfinite(kl) else 0.1


def estimate_advantages(
    data: Experience, values: torch.Tensor, last_value: torch.Tensor, gamma: float, gae_lambda: float
) -> torch.Tensor:
    """Generalised advantage estimation. An episode that ends without a fall is bootstrapped from its last value."""
    next_values = torch.where(data.done, values * ~data.failed, torch.cat([values[1:], last_value[None]]))
    advantages = data.reward + gamma * next_values - values
    carry = gamma * gae_lambda * ~data.done
    for step in reversed(range(len(values) - 1)):
        advantages[step] += carry[step] * advantages[step + 1]
    return advantages
