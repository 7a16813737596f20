"""Train a tracker with PPO, evaluating and reweighting its clips as it learns."""

import argparse
import signal
from functools import partial

from protomotions_eval.cli import settings

# A rank that SIGTERM ended during its imports would leave the others waiting for it. torchrun also sends SIGTERM to
# rank 0 as soon as another rank fails, and rank 0 must still post the error.
DEFERRED_SIGNALS = (signal.SIGTERM,)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from protomotions_eval.tasks.config import TrackingConfig  # `TrainConfig` shares these keys, and imports torch.

    parser.add_argument("file", metavar="CONFIG", help="YAML settings, such as configs/train.yaml")
    parser.add_argument("--out", required=True, metavar="DIR", help="folder of the run; a run that is there is resumed")
    settings.add_flag(parser, TrackingConfig, "motions", help=settings.PATHS_HELP)
    settings.add_flags(parser, TrackingConfig, (*settings.CLIP_KEYS, "sim", "device", "num_envs"))
    settings.add_flag(parser, TrackingConfig, "seed", help="The seed of the weights and of all draws. Default: 0.")
    settings.add_override_flags(parser, config_file=False)


def run(arguments: argparse.Namespace) -> None:
    from agents.config import TrainConfig
    from agents.launch import reported_by_rank_zero
    from agents.trainer import BEST, train
    from protomotions_eval.reporting.terminal import console
    from protomotions_eval.reporting.webhook import notify_result, posting_errors

    reporter = partial(posting_errors, "training", arguments.out)
    with reported_by_rank_zero(reporter):
        config = TrainConfig.load(arguments.file, settings.overrides(arguments))
    trainer = train(config, arguments.out, reporter=reporter)
    if trainer.fabric.is_global_zero and trainer.result is not None:
        console().print(f"The best checkpoint is {trainer.out / BEST}")
        console().print(f"For the curves: tensorboard --logdir {trainer.out}")
        notify_result(trainer.result, arguments.out)
