"""Scores many distinct windows of real clips in several ways, and fails unless every episodes.csv is the same file."""

import argparse
import hashlib
import tempfile
from pathlib import Path

import numpy as np

import protomotions_eval as pe
from protomotions_eval.workflows.bench import cut_windows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy")
    parser.add_argument("motions", nargs="+")
    parser.add_argument("--fps", type=float)
    parser.add_argument("--windows", type=int, default=20_000)
    parser.add_argument("--num-envs", type=int, nargs=2, default=[1024, 8192], metavar=("FEW", "MANY"))
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)
    lengths = rng.integers(25, 301, arguments.windows)
    windows = cut_windows(pe.load_motions(arguments.motions, fps=arguments.fps), arguments.windows, lengths, seed=0)
    library, shuffled = (
        pe.MotionLib(clips, 50.0) for clips in (windows, [windows[i] for i in rng.permutation(len(windows))])
    )
    few, many = arguments.num_envs
    runs = {
        f"{many:,} envs": (library, {"num_envs": many}),
        f"{few:,} envs, clips shuffled": (shuffled, {"num_envs": few}),
        f"{many:,} envs, again": (library, {"num_envs": many}),
        f"{many:,} envs, tail not shrunk": (library, {"num_envs": many, "shrink": False}),
        f"{many:,} envs, too little room": (library, {"num_envs": many, "room": {"contacts": 10, "constraints": 64}}),
    }
    digests = set()
    print("| Run | Episodes | Success | Redone | SHA-256 of episodes.csv |\n|---|---|---|---|---|")
    for name, (clips, settings) in runs.items():
        with tempfile.TemporaryDirectory() as out:
            result = pe.score(arguments.policy, clips, out=out, **settings)
            digest = hashlib.sha256(Path(out, "episodes.csv").read_bytes()).hexdigest()
        digests.add(digest)
        counts = f"{result.num_evaluated:,} | {result.success_rate:.2%} | {result.effort.episodes_redone:,}"
        print(f"| {name} | {counts} | {digest[:16]} |")
    if len(digests) > 1:
        raise SystemExit("the runs differ")


if __name__ == "__main__":
    main()
