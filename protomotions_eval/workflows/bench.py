"""How fast the evaluator runs, and how near that is to the physics alone."""

import resource
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from pydantic import Field

from motion_lib.clip import Clip
from motion_lib.demo import demo_clips
from motion_lib.errors import InputError
from motion_lib.library import MotionLib
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.mimic import Agent, MimicEvaluator
from protomotions_eval.evaluator.provenance import device_name
from protomotions_eval.evaluator.scheduler import Progress
from protomotions_eval.integrations.loading import open_inputs
from protomotions_eval.model.motions import Motions
from protomotions_eval.model.robot import g1
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER
from protomotions_eval.policies.policy import Policy
from protomotions_eval.runtime.graph import CapturedStep
from protomotions_eval.sim.engines import batch_size
from protomotions_eval.tasks.config import ScoreConfig
from protomotions_eval.tasks.tracking import build_evaluator

_EPISODES_PER_ENV = 2
_PHYSICS_SAMPLES = 40
# On a GPU, several replays hide the latency of the first launch. On a CPU, warm caches would make them too fast.
_REPLAYS_PER_SAMPLE = {"cuda": 3, "cpu": 1}


class BenchConfig(ScoreConfig):
    steps: int = Field(160, ge=32)
    """The length of the windows that are cut from the clips and scored."""


@dataclass(frozen=True)
class Benchmark:
    """The speed and memory that `bench` measured."""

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
    policy: str | Path | Policy | None = None,
    motions: Motions | None = None,
    *,
    config: str | Path | None = None,
    **settings: Any,
) -> Benchmark:
    """Times an evaluation of two windows an env, cut from all over the clips.

    The arguments are those of `score`. Without a policy, the shipped tracker is timed, by default on the demo clips.
    """
    if policy is None:
        policy = SHIPPED_TRACKER
        if motions is None and config is None:
            motions = demo_clips(g1())
    policy, motion_lib, options = open_inputs(BenchConfig, policy, motions, config, settings)
    episodes = _EPISODES_PER_ENV * batch_size(options)
    windows = MotionLib(cut_windows(motion_lib, episodes, options.steps, options.seed), motion_lib.fps)
    # Where the clips are too short to give enough distinct windows, repeats fill the envs.
    options = options.model_copy(update={"repeats": -(-episodes // len(windows))})
    return time_evaluator(build_evaluator(policy, windows, options))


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
    """Evaluates twice and times the second run. The first compiles kernels and records graphs."""
    env = cast(TrackingEnv, evaluator.env)
    advance = CapturedStep(env.sim.advance, env.device)
    for _ in range(2):
        evaluator.on_progress = watch = _Stopwatch(env, evaluator.agent, advance)
        effort = evaluator.evaluate().effort
        seconds = watch.now()
    if len(watch.marks) < 2 or not watch.physics_seconds:
        raise InputError("the episodes end too soon to time a full batch; use a policy that tracks these clips")

    (start, steps_at_start), (end, steps_at_end) = watch.marks[0], watch.marks[-1]
    rate = (steps_at_end - steps_at_start) / (end - start)
    step_seconds, physics_seconds = env.num_envs / rate, statistics.mean(watch.physics_seconds)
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
        peak_memory_gb=watch.peak_memory / 1e9,
    )


class _Stopwatch:
    """A progress callback that times the evaluator's steps, and now and then the next step's physics alone.

    Both figures thus see the same states and the same load on the machine. The physics is not counted in the first.
    """

    def __init__(self, env: TrackingEnv, agent: Agent, advance: CapturedStep) -> None:
        self._env, self._agent, self._advance = env, agent, advance
        self._origin = time.perf_counter()
        self._next_sample = 0.0
        self.marks: list[tuple[float, int]] = []  # The time and the scored steps, while every env holds a job.
        self.physics_seconds: list[float] = []
        self.peak_memory = 0

    def now(self) -> float:
        return time.perf_counter() - self._origin

    def __call__(self, progress: Progress) -> None:
        stopped = self.now()
        env = self._env
        self.peak_memory = max(self.peak_memory, _memory_in_use(env.device))
        if progress.scored_steps == progress.simulated_steps and progress.rollout.env is env:
            self.marks.append((stopped, progress.scored_steps))
            if progress.scored_steps >= self._next_sample:
                self._next_sample += progress.planned_steps / _PHYSICS_SAMPLES
                self.physics_seconds.append(self._time_physics())
        self._origin += self.now() - stopped

    def _time_physics(self) -> float:
        env, agent = self._env, self._agent
        saved, replays = env.save_state(), _REPLAYS_PER_SAMPLE[env.device.type]
        env.apply_action(agent.policy(env.observation, agent.policy_context.values)[0])
        start = env.sim.save_state()
        env.sim.faults.cpu()  # Waits for the device.
        started = time.perf_counter()
        for _ in range(replays):
            env.sim.restore_state(start)
            self._advance()
        env.sim.faults.cpu()
        seconds = (time.perf_counter() - started) / replays
        env.restore_state(saved)
        env.sim.faults.cpu()
        return seconds


def _memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
