"""Times writing, reading and comparing results, from a small library's to BONES-SEED's, and gives the page's size.

The rows are those of a short real run under drawn conditions, repeated under other names and hashes.
"""

import argparse
import hashlib
import tempfile
import time
from collections.abc import Callable
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import numpy as np

import protomotions_eval as pe
from motion_lib.demo import demo_clips
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER
from protomotions_eval.reporting.compare import compare
from protomotions_eval.reporting.report import write_report
from protomotions_eval.results.result import MetricColumn, Verdicts
from protomotions_eval.results.stored import load_result, save_result


def enlarged(result: pe.Result, count: int, seed: int) -> pe.Result:
    small = result.episodes
    rows = np.random.default_rng(seed).integers(len(small.clips), size=count)
    names = [f"part_{i // 40:05}/walk_and_turn_around_{i:06}_A{i % 500:03}" for i in range(count)]
    clips = [replace(small.clips[0], name=name, digest=hashlib.sha256(name.encode()).hexdigest()) for name in names]
    episodes = replace(
        small,
        clips=clips,
        motion_ids=np.arange(count),
        repeats=np.zeros(count, int),
        clip_steps=small.clip_steps[rows],
        frame_limits=small.frame_limits[rows],
        verdicts={rule: Verdicts(it.failure[rows], it.steps[rows]) for rule, it in small.verdicts.items()},
        metrics={
            name: MetricColumn(it.unit, *(values[rows] for values in astuple(it)[1:]))
            for name, it in small.metrics.items()
        },
        failure_bodies=small.failure_bodies[rows],
        conditions={factor: drawn[rows] for factor, drawn in small.conditions.items()},
    )
    return replace(result, episodes=episodes)


def seconds(function: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, nargs="+", default=[59, 14_222, 142_220])
    counts = parser.parse_args().clips
    result = pe.score(SHIPPED_TRACKER, demo_clips(pe.g1()), mode="execution", repeats=8, max_steps=50, sim="mujoco")
    print("| Clips | Result files (s) | Report (s) | Page (MB) | Load (s) | Compare two (s) |")
    print("|---" * 6 + "|")
    for count in counts:
        with tempfile.TemporaryDirectory() as scratch:
            first, second, out = (Path(scratch, name) for name in ("first", "second", "out"))
            large = enlarged(result, count, seed=0)
            other = enlarged(result, count, seed=1)
            save_result(other, second)
            write_report(second, other)
            figures = [seconds(save_result, large, first), seconds(write_report, first, large)]
            figures += [(first / "report.html").stat().st_size / 1e6, seconds(load_result, first)]
            figures += [seconds(compare, [first, second], out=out)]
        print(f"| {count:,} |", " | ".join(f"{figure:.2f}" for figure in figures), "|")


if __name__ == "__main__":
    main()
