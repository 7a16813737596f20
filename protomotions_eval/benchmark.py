"""How fast the evaluator runs, and how near that is to the physics alone."""

import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field

from motion_lib.clip import Clip
from motion_lib.errors import InputError
from motion_lib.library import MotionLib
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.base import FrozenAgent
from protomotions_eval.evaluator.mimic import MimicEvaluator
from protomotions_eval.evaluator.provenance import device_name
from protomotions_eval.evaluator.scheduler import Progress
from protomotions_eval.policies.policy import Policy
from protomotions_eval.runtime.graph import CapturedStep, shared_stream
from protomotions_eval.runtime.state import State
from protomotions_eval.scoring import Paths, ScoreConfig, open_inputs
from protomotions_eval.sim import batch_size
from protomotions_eval.sim.simulator import Simulator

_EPISODES_PER_ENV = 2
_PHYSICS_SAMPLES = 20
_PHYSICS_REPLAYS = 3


class BenchConfig(ScoreConfig):
    steps: int = Field(160, ge=32)
    """The length of the windows that are cut from the clips and scored."""


@dataclass(frozen=True)
class Benchmark:
    engine: str
    device: str
    num_envs: int
    env_steps_per_second: float
    """Scored steps, while every env holds a job."""
    step_ms: float
    physics_step_ms: float
    """The engine alone, on states and targets sampled from the same steps."""
    physics_ratio: float
    """The evaluator's speed as a share of the engine's."""
    evaluation_seconds: float
    """One whole `evaluate()`: snapshot, tail, results and restore included."""
    evaluation_env_steps_per_second: float
    useful_share: float
    """Scored steps among all the steps that this evaluation simulated."""
    peak_memory_gb: float
    """On a GPU, all that is in use on the card; on a CPU, the process's peak resident size."""


def bench(
    policy: str | Path | Policy,
    motions: Paths | MotionLib | list[Clip] | None = None,
    *,
    config: str | Path | None = None,
    **settings: Any,
) -> Benchmark:
    """Times an evaluation of two windows an env, cut from all over the clips. The arguments are those of `score`."""
    policy, motion_lib, options = open_inputs(BenchConfig, policy, motions, config, settings)
    episodes = _EPISODES_PER_ENV * batch_size(options)
    windows = MotionLib(cut_windows(motion_lib, episodes, options.steps, options.seed), motion_lib.fps)
    # Where the clips are too short to give enough distinct windows, repeats fill the envs.
    options = options.model_copy(update={"repeats": -(-episodes // len(windows))})
    env = TrackingEnv(windows, policy.contract, options, seed=options.seed)
    return time_evaluator(MimicEvaluator(FrozenAgent(policy, env), None, options))


def cut_windows(motion_lib: MotionLib, count: int, steps: int | np.ndarray, seed: int) -> list[Clip]:
    """Up to `count` windows of `steps` steps (one length, or one each), all from different places."""
    places = np.maximum(motion_lib.steps - np.max(steps), 0) + 1
    chosen = np.random.default_rng(seed).choice(places.sum(), min(count, places.sum()), replace=False)
    motion_ids = np.searchsorted(np.cumsum(places), chosen, side="right")
    starts = chosen - (np.cumsum(places) - places)[motion_ids]
    clips = {i: motion_lib.clip(i) for i in np.unique(motion_ids)}
    lengths = np.broadcast_to(steps, count)
    return [clips[i].window(start, length + 1) for i, start, length in zip(motion_ids, starts, lengths, strict=False)]


def time_evaluator(evaluator: MimicEvaluator) -> Benchmark:
    """Evaluates twice. The first run compiles and records, and gives the states on which the physics is timed."""
    env = evaluator.env
    samples: list[State] = []
    peak_memory, sampled_at = 0, 0

    def is_full(now: Progress) -> bool:
        return now.scored_steps == now.simulated_steps and now.rollout.env is env

    def sample(now: Progress) -> None:
        nonlocal peak_memory, sampled_at
        peak_memory = max(peak_memory, _memory_in_use(env.device))
        if is_full(now) and now.scored_steps >= sampled_at + now.planned_steps / _PHYSICS_SAMPLES:
            samples.append(_next_physics_input(evaluator))
            sampled_at = now.scored_steps

    evaluator.on_progress = sample
    evaluator.evaluate()

    marks: list[tuple[float, int]] = []
    evaluator.on_progress = lambda now: marks.append((time.perf_counter(), now.scored_steps)) if is_full(now) else None
    started = time.perf_counter()
    effort = evaluator.evaluate().effort
    seconds = time.perf_counter() - started
    if len(marks) < 2 or not samples:
        raise InputError("the episodes end too soon to time a full batch; use a policy that tracks these clips")

    rate = (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])
    step_seconds, physics_seconds = env.num_envs / rate, _time_physics(env.sim, samples)
    return Benchmark(
        engine=env.sim.name,
        device=device_name(env.device),
        num_envs=env.num_envs,
        env_steps_per_second=rate,
        step_ms=1000 * step_seconds,
        physics_step_ms=1000 * physics_seconds,
        physics_ratio=physics_seconds / step_seconds,
        evaluation_seconds=seconds,
        evaluation_env_steps_per_second=effort.scored_steps / seconds,
        useful_share=effort.scored_steps / effort.simulated_steps,
        peak_memory_gb=peak_memory / 1e9,
    )


def _next_physics_input(evaluator: MimicEvaluator) -> State:
    """The simulator's state with the targets that the policy is about to set."""
    env, agent = evaluator.env, evaluator.agent
    saved = env.save_state()
    env.apply_action(agent.policy(env.observation, agent.policy_context.values)[0])
    state = env.sim.save_state()
    env.restore_state(saved)
    return state


def _time_physics(sim: Simulator, samples: list[State]) -> float:
    """Seconds per control step. Each includes five small copies, which restore its sample."""
    advance = CapturedStep(sim.advance, sim.device)

    def replay() -> float:
        started = time.perf_counter()
        for state in samples:
            sim.restore_state(state)
            advance()
        sim.faults.cpu()  # Waits for the device.
        return (time.perf_counter() - started) / len(samples)

    with shared_stream(sim.device):
        return min(replay() for _ in range(_PHYSICS_REPLAYS))


def _memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
