"""Times training with the default settings, and the snapshot and restore around an evaluation."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

from agents.config import TrainConfig
from agents.trainer import train
from protomotions_eval.evaluator.provenance import device_name
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER

REPEATS = 30


def median_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("motions", nargs="+")
    parser.add_argument("--fps", type=float)
    parser.add_argument("--num-envs", type=int)
    settings = vars(parser.parse_args()) | {"init_from": SHIPPED_TRACKER, "epochs": 3, "evaluator.max_steps": 32}
    with tempfile.TemporaryDirectory() as out:
        trainer = train(TrainConfig.load(overrides=settings), out)
    env = trainer.agent.env

    def snapshot_and_restore() -> None:
        trainer.evaluator.initialize_eval()
        trainer.evaluator.cleanup_after_evaluation()
        env.done.cpu()  # Waits for the device.

    rate = trainer.config.ppo.horizon * env.num_envs / median_seconds(trainer.agent.train_epoch)
    print(f"{env.num_envs:,} envs on {device_name(env.device)}")
    print(f"Rollout and update: {rate:,.0f} env-steps/s")
    print(f"Snapshot and restore: {1000 * median_seconds(snapshot_and_restore):.1f} ms")


if __name__ == "__main__":
    main()
