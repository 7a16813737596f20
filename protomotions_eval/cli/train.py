"""Train a tracker with PPO, evaluating and reweighting its clips as it learns."""

import argparse
import signal
from functools import partial

from protomotions_eval.cli.settings import add_training_flags, overrides
from protomotions_eval.utils.interrupts import stops_deferred


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="CONFIG", help="YAML settings, such as configs/train.yaml")
    parser.add_argument("--out", required=True, metavar="DIR", help="folder of the run; a run that is there is resumed")
    add_training_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    # From the very start. A rank that SIGTERM ended while it started up would leave the others waiting for it, and
    # torchrun sends one to rank 0 as soon as another rank fails, which must not keep it from posting the error.
    with stops_deferred(signal.SIGTERM):
        from agents.config import TrainConfig
        from agents.launch import reported_by_rank_zero
        from agents.trainer import BEST, train
        from protomotions_eval.reporting.terminal import console
        from protomotions_eval.reporting.webhook import notify_result, posting_errors

        reporter = partial(posting_errors, "training", arguments.out)
        with reported_by_rank_zero(reporter):
            config = TrainConfig.load(arguments.file, overrides(arguments))
        trainer = train(config, arguments.out, reporter=reporter)
        if trainer.fabric.is_global_zero and trainer.result is not None:
            console().print(f"The best checkpoint is {trainer.out / BEST}")
            console().print(f"For the curves: tensorboard --logdir {trainer.out}")
            notify_result(trainer.result, arguments.out)
