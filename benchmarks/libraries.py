"""Times whole evaluations of long-tailed libraries on a GPU, against lock-step batches at mjlab's step time."""

import argparse
import hashlib
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from against_mjlab import time_mjlab
from lightning.fabric import Fabric
from scipy.stats import norm

import protomotions_eval as pe
from agents.config import TrainConfig
from agents.trainer import Trainer
from motion_lib.library import ClipInfo, Tables
from protomotions_eval.evaluator.provenance import device_name
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER
from protomotions_eval.reporting.publishing import publish
from protomotions_eval.runtime.graph import shared_stream
from protomotions_eval.runtime.rowwise import fixed_arithmetic

# AMASS, as ProtoMotions lists it for training: seconds at each quantile.
AMASS_CLIPS = 11_303
AMASS_SECONDS = {0: 0.17, 0.05: 2.4, 0.25: 4.1, 0.5: 6.0, 0.75: 10.5, 0.9: 27.5, 0.99: 81.9, 1: 263.6}
# BONES-SEED's quantiles are not published, so it gets the shape of AMASS at its own mean.
BONES_CLIPS, BONES_MEAN = 142_220, 7.3
PROTOMOTIONS_CAP = 600


def lengths(count: int, fps: float, mean_seconds: float | None = None) -> np.ndarray:
    """Steps of each clip, in a random file order. Between two quantiles the lengths are log-normal."""
    known = norm.ppf(np.clip(list(AMASS_SECONDS), 0.5 / count, 1 - 0.5 / count))
    seconds = np.exp(np.interp(norm.ppf((np.arange(count) + 0.5) / count), known, np.log([*AMASS_SECONDS.values()])))
    if mean_seconds is not None:
        seconds *= mean_seconds / seconds.mean()
    steps = np.maximum(np.round(seconds * fps), 1).astype(int)
    return np.random.default_rng(0).permutation(steps)


def library_of(real: pe.MotionLib, steps: np.ndarray) -> pe.MotionLib:
    """Windows of the real clips. One that reaches its clip's end goes on backwards, so any length can be cut."""
    rng, starts = np.random.default_rng(0), np.cumsum(steps + 1) - (steps + 1)
    sources = rng.choice(len(real), len(steps), p=real.steps / real.steps.sum())
    firsts, drawing = np.zeros_like(steps), np.ones(len(steps), bool)
    while drawing.any():  # Until no two are the same.
        firsts[drawing] = rng.integers(0, 2 * real.steps[sources[drawing]])
        drawing[:] = True
        drawing[np.unique([sources, firsts, steps], axis=1, return_index=True)[1]] = False
    qpos = np.empty((steps.sum() + len(steps), real.qpos.shape[1]), np.float32)

    def cut(i: int) -> ClipInfo:
        last, window = real.steps[sources[i]], qpos[starts[i] : starts[i] + steps[i] + 1]
        frames = last - np.abs((firsts[i] + np.arange(len(window))) % (2 * last) - last)
        window[:] = real.qpos[real.starts[sources[i]] + frames]
        window[:, :2] -= window[0, :2].copy()
        return ClipInfo(f"window{i:06}", hashlib.sha256(window).hexdigest(), None, ())

    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda part: [cut(i) for i in part], np.array_split(np.arange(len(steps)), 64))
    tables = Tables(qpos, real.qvel[:0], steps, np.zeros(len(steps), bool), np.ones(len(steps)))
    return pe.MotionLib.from_tables([clip for part in parts for clip in part], tables, real.fps)


def lock_step_steps(steps: np.ndarray, num_envs: int) -> int:
    """Each batch, in file order, runs until its longest clip ends."""
    return sum(steps[start : start + num_envs].max() for start in range(0, len(steps), num_envs))


def timed(policy: pe.Policy, library: pe.MotionLib, **settings: object) -> tuple[pe.Result, float, str]:
    """The seconds include building the env, uploading the library and recording the graphs."""
    torch.cuda.empty_cache()
    on_card = []
    started = time.perf_counter()
    scorer = pe.Scorer(
        library, pe.ScoreConfig(**settings), on_progress=lambda _: on_card.append(torch.cuda.mem_get_info())
    )
    scorer.evaluator(policy)
    torch.cuda.reset_peak_memory_stats()
    result = scorer.score(policy)
    seconds, effort = time.perf_counter() - started, result.effort
    row = (
        f"{len(library):,} | {effort.scored_steps / 1e6:.2f}M | {result.success_rate:.1%} | {effort.episodes_redone} | "
        f"{seconds:.1f} | {max(total - free for free, total in on_card) / 1e9:.1f} | "
        f"{state_bytes(scorer.evaluator(policy)) / 1e6:.0f}"
    )
    return result, seconds, row


def state_bytes(evaluator: pe.MimicEvaluator) -> int:
    """The job table, the snapshot, and a batch of every size, as in training. Not the library or engine buffers."""
    scheduler, device = evaluator._scheduler(), evaluator.env.device
    with shared_stream(device), fixed_arithmetic(device):
        scheduler.prepare(len(evaluator.motion_lib))
    states = [part.live_state() for rollout in scheduler._rollouts.values() for part in (rollout, rollout.env)]
    batches = [tensor for state in states for tensor in state.values()]
    # Batches share some tensors, of which the largest view is the whole.
    own = {tensor.data_ptr(): tensor for tensor in sorted(batches, key=len)}
    return sum(it.nbytes for state in (evaluator.table._rows, evaluator.env.live_state(), own) for it in state.values())


def amass(policy: pe.Policy, real: pe.MotionLib, arguments: argparse.Namespace) -> None:
    library = library_of(real, lengths(arguments.amass_clips, real.fps))
    (mjlab_ms,) = time_mjlab(*arguments.mjlab, arguments.mjlab_python, [arguments.num_envs], 120).values()
    print(f"mjlab: {mjlab_ms:.1f} ms a step. Clips: mean {library.steps.mean():.0f} steps, most {library.steps.max()}")
    for cap in (PROTOMOTIONS_CAP, None):
        baseline = mjlab_ms / 1000 * lock_step_steps(np.minimum(library.steps, cap or np.inf), arguments.num_envs)
        for stop in (False, True):
            _, seconds, row = timed(policy, library, num_envs=arguments.num_envs, max_steps=cap, stop_at_failure=stop)
            print(f"| cap {cap}, stop {stop} | {row} | lock-step {baseline:.0f} s, {baseline / seconds:.1f}x |")


def training(policy: pe.Policy, real: pe.MotionLib, arguments: argparse.Namespace) -> None:
    """With the default settings, from the shipped tracker. The first evaluation also records the graphs."""
    library = library_of(real, lengths(arguments.amass_clips, real.fps))
    with tempfile.TemporaryDirectory() as out:
        config = TrainConfig(init_from=SHIPPED_TRACKER, num_envs=arguments.num_envs)
        trainer = Trainer(config, Fabric(accelerator="cuda", devices=1), Path(out), library)
        started = time.perf_counter()
        result = trainer.evaluations[0](0)
        print(f"In training: {time.perf_counter() - started:.1f} s, success {result.success_rate:.1%}, {result.effort}")


def bones(policy: pe.Policy, real: pe.MotionLib, arguments: argparse.Namespace) -> None:
    for count in (arguments.bones_clips // 10, arguments.bones_clips):
        library = library_of(real, lengths(count, real.fps, BONES_MEAN))
        result, _, row = timed(policy, library, num_envs=arguments.num_envs, stop_at_failure=False)
        with tempfile.TemporaryDirectory() as out:
            started = time.perf_counter()
            publish(result, Path(out))
            writing = time.perf_counter() - started
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(f"| BONES-SEED's mean | {row} | written in {writing:.1f} s, host {host:.1f} GB |")

    # The last clips lie gigabytes into the library. On their own they must give the same rows.
    ids = [i for i in range(len(library) - 200, len(library)) if library.steps[i] < 300]
    alone = pe.score(policy, pe.MotionLib(map(library.stored, ids), library.fps), stop_at_failure=False)
    np.testing.assert_equal(alone.episodes.metrics["gt_error"].sums, result.episodes.metrics["gt_error"].sums[ids])


def main() -> None:
    parts = {part.__name__: part for part in (amass, training, bones)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy")
    parser.add_argument("motions", nargs="+")
    parser.add_argument("--fps", type=float)
    parser.add_argument("--mjlab", nargs=2, metavar=("POLICY", "CLIP"), help="as for against_mjlab.py")
    parser.add_argument("--mjlab-python", help="the command for a Python that has mjlab 1.6.1")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--num-envs", type=int, default=8192)
    parser.add_argument("--amass-clips", type=int, default=AMASS_CLIPS)
    parser.add_argument("--bones-clips", type=int, default=BONES_CLIPS)
    arguments = parser.parse_args()

    policy, real = pe.load_policy(arguments.policy), pe.load_motions(arguments.motions, fps=arguments.fps)
    pe.score(policy, real, max_steps=32)  # Loads the kernels, which benchmarks/commands.py times.
    print(device_name(torch.device("cuda")))
    print("| Run | Clips | Steps | Success | Redone | Seconds | GB on the card | Evaluator state, MB | |")
    for part in arguments.parts:
        parts[part](policy, real, arguments)


if __name__ == "__main__":
    main()
