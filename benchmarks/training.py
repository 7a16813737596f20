"""Fine-tunes the shipped tracker with the default settings, and prints its speed, its KL and what it does to the score.

It also times the snapshot and restore around an evaluation.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from lightning.fabric import Fabric

from agents.config import TrainConfig
from agents.trainer import Trainer
from protomotions_eval.evaluator.provenance import device_name
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER
from protomotions_eval.sim.engines import choose_device

REPEATS = 30


def median_seconds(work: Callable[[], object], repeats: int = REPEATS) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("motions", nargs="+")
    parser.add_argument("--fps", type=float)
    parser.add_argument("--num-envs", type=int)
    parser.add_argument("--epochs", type=int, default=REPEATS)
    parser.add_argument("--from-scratch", dest="init_from", action="store_const", const=None, default=SHIPPED_TRACKER)
    scoring = {"criteria": "fall", "repeats": 1, "reweighting": None}
    config = TrainConfig.load(overrides=vars(parser.parse_args()) | {"evaluator": scoring})
    device = choose_device(config)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # As in `train`.
    with tempfile.TemporaryDirectory() as out:
        trainer = Trainer(config, Fabric(accelerator=device.type, devices=1), Path(out))
    env, epochs = trainer.agent.env, []

    def score() -> str:
        summary = trainer.evaluator.evaluate().summary()
        return (
            f"{summary['success_rate']:.1%} finished, joint error {summary['metrics']['joint_error']['mean']:.4f} rad"
        )

    def snapshot_and_restore() -> None:
        trainer.evaluator.initialize_eval()
        trainer.evaluator.cleanup_after_evaluation()
        env.done.cpu()  # Waits for the device.

    print(f"{env.num_envs:,} envs on {device_name(env.device)}")
    print(f"Before: {score()}")
    seconds = median_seconds(lambda: epochs.append(trainer.agent.train_epoch()), config.epochs)
    kl, reward = [epoch["kl"] for epoch in epochs], statistics.mean(epoch["reward"] for epoch in epochs[-10:])
    print(f"After {len(epochs)} epochs: {score()}, reward {reward:.2f}")
    print(f"KL, for a target of {config.ppo.target_kl}: {kl[0]:.4f} at first, {min(kl):.4f} to {max(kl):.4f} in all")
    print(f"Updates undone: {sum(epoch.get('updates_undone', 0) for epoch in epochs)}")
    print(f"Rollout and update: {config.ppo.horizon * env.num_envs / seconds:,.0f} env-steps/s")
    print(f"Snapshot and restore: {1000 * median_seconds(snapshot_and_restore):.1f} ms")


if __name__ == "__main__":
    main()
