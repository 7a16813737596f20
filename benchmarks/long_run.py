"""Evaluates many times inside one training run on a GPU, and prints what would show a leak or a new recording."""

import argparse
import resource
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import TensorBoardLogger

import protomotions_eval as pe
from agents.config import TrainConfig
from agents.trainer import Trainer
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER
from protomotions_eval.workflows.bench import cut_windows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("motions", nargs="+")
    parser.add_argument("--fps", type=float)
    parser.add_argument("--num-envs", type=int, default=8192)
    parser.add_argument("--evaluations", type=int, default=200)
    arguments = parser.parse_args()

    # The clips are short and long-tailed, so that each evaluation is quick but still shrinks through every batch size.
    steps = np.minimum(np.random.default_rng(0).geometric(1 / 8, 300), 48)
    library = pe.MotionLib(
        cut_windows(pe.load_motions(arguments.motions, fps=arguments.fps), len(steps), steps, 0), 50.0
    )
    settings = {"init_from": SHIPPED_TRACKER, "num_envs": arguments.num_envs, "ppo": {"horizon": 2, "passes": 1}}
    rows = []
    with tempfile.TemporaryDirectory() as out, mock.patch("torch.cuda.graph", wraps=torch.cuda.graph) as recordings:
        fabric = Fabric(accelerator="cuda", devices=1, loggers=TensorBoardLogger(out))
        trainer = Trainer(TrainConfig.load(overrides=settings), fabric, Path(out), library)
        for epoch in range(arguments.evaluations):
            trainer.agent.train_epoch()
            started = time.perf_counter()
            assert trainer.evaluations[0](epoch) is not None
            host = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
            rows.append(
                (
                    time.perf_counter() - started,
                    torch.cuda.memory_reserved(),
                    card_in_use(),
                    host,
                    recordings.call_count,
                )
            )
        fabric.logger.finalize("finished")

    print("| Evaluations | Median seconds | Torch, MB | Card, MB | Host, MB | Graphs recorded so far |")
    tenth = len(rows) // 10
    for first, last in ((0, 1), (1, tenth), (len(rows) // 2 - tenth, len(rows) // 2), (len(rows) - tenth, len(rows))):
        _, *memory, recorded = rows[last - 1]
        seconds, sizes = statistics.median(row[0] for row in rows[first:last]), (f"{it / 1e6:.0f}" for it in memory)
        print(f"| {first + 1} to {last} | {seconds:.3f} | {' | '.join(sizes)} | {recorded} |")


def card_in_use() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


if __name__ == "__main__":
    main()
