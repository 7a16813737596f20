"""Scores a policy on an env that shares nothing with the package's own: point masses that follow circles."""

import hashlib
import sys
from collections.abc import Mapping, Sequence

import numpy as np
import torch

import protomotions_eval as pe

FPS = 50
TURN_RATES = {"brisk": 2.0, "calm": 1.0, "wild": 9.0}  # rad/s, on a circle of 1 m.
MAX_ACCELERATION = 10.0  # m/s^2


class CircleEnv(pe.EvalEnv):
    """Each clip is one lap. The action is the acceleration, and the wild lap needs more than the limit."""

    def __init__(self, num_envs: int) -> None:
        self.num_envs, self.device, self.action_size = num_envs, torch.device("cpu"), 2
        digests = [hashlib.sha256(str(rate).encode()).hexdigest() for rate in TURN_RATES.values()]
        self.clips = [pe.ClipInfo(name, digest, None, ()) for name, digest in zip(TURN_RATES, digests, strict=True)]
        self.clip_steps = np.array([round(2 * np.pi / rate * FPS) for rate in TURN_RATES.values()])
        self.metrics = {"distance": pe.MetricInfo(unit="m")}
        self.episode_keys = torch.zeros(num_envs, dtype=torch.int32)
        self.observation = torch.zeros(num_envs, 4)  # The errors of position and velocity.
        self.state = {name: torch.zeros(num_envs, 2) for name in ("position", "velocity")}
        self.state |= {name: torch.zeros(num_envs, 1) for name in ("angle", "rate")}

    def start(self, starts: pe.Starts) -> None:
        state, mask = self.state, starts.mask
        self.episode_keys[mask] = starts.keys[mask]
        state["rate"][mask, 0] = torch.tensor(list(TURN_RATES.values()))[starts.clips[mask]]
        state["angle"][mask] = 0
        position, velocity = self._reference()
        state["position"][mask], state["velocity"][mask] = position[mask], velocity[mask]
        for env in torch.nonzero(mask).flatten().tolist():  # A nudge is drawn from the episode's key alone.
            generator = torch.Generator().manual_seed(int(starts.keys[env]))
            state["position"][env] += starts.nudges[env] * (2 * torch.rand(2, generator=generator) - 1)
        self._observe()

    def step(self, action: torch.Tensor) -> None:
        self.state["velocity"] += action.clamp(-MAX_ACCELERATION, MAX_ACCELERATION) / FPS
        self.state["position"] += self.state["velocity"] / FPS
        self.state["angle"] += self.state["rate"] / FPS
        self._observe()

    def make_measures(self, names: Sequence[str], custom: Mapping, located: Sequence[str]) -> pe.Measures:
        values, done = torch.zeros(self.num_envs, 1), torch.zeros(self.num_envs, dtype=torch.bool)

        def update() -> None:
            values[:, 0] = self.observation[:, :2].norm(dim=1)
            done[:] = values[:, 0] > 1

        return pe.Measures(values, done, update)

    def save_state(self, rows: torch.Tensor | slice = slice(None)) -> dict[str, torch.Tensor]:
        return {name: tensor[rows].clone() for name, tensor in self.state.items()}

    def restore_state(self, saved: dict[str, torch.Tensor], rows: torch.Tensor | slice = slice(None)) -> None:
        for name, tensor in self.state.items():
            tensor[rows] = saved[name]
        self._observe()

    def _reference(self) -> tuple[torch.Tensor, torch.Tensor]:
        cosine, sine = self.state["angle"].cos(), self.state["angle"].sin()
        return torch.hstack([cosine, sine]), self.state["rate"] * torch.hstack([-sine, cosine])

    def _observe(self) -> None:
        position, velocity = self._reference()
        self.observation[:] = torch.hstack([position - self.state["position"], velocity - self.state["velocity"]])


class PdController(torch.nn.Module):
    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        return 100 * observation[:, :2] + 20 * observation[:, 2:]


def evaluate(env: CircleEnv) -> pe.Result:
    policy = pe.Policy(PdController(), pe.Contract(observations=["position_error", "velocity_error"], control_fps=FPS))
    config = pe.EvaluatorConfig(criteria=[{"name": "on-track", "limits": {"distance": 0.2}}])
    return pe.MimicEvaluator(pe.FrozenAgent(policy, env), None, config).evaluate()


if __name__ == "__main__":
    result = evaluate(CircleEnv(num_envs=8))
    pe.save_result(result, sys.argv[1])
    print(f"{result.success_rate:.0%} succeed, and {[clip.name for clip in result.failed_clips]} fail.")
