"""Train a tracker with PPO, evaluating and reweighting its clips as it learns."""

import argparse

from protomotions_eval.cli.settings import add_training_flags, overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="CONFIG", help="YAML settings, such as configs/train.yaml")
    parser.add_argument("--out", required=True, metavar="DIR", help="folder of the run; a run that is there is resumed")
    add_training_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from agents.config import TrainConfig
    from agents.trainer import BEST, train
    from protomotions_eval.results.webhook import notify_result, posting_errors

    with posting_errors("training", arguments.out):
        trainer = train(TrainConfig.load(arguments.file, overrides(arguments)), arguments.out)
    if trainer.fabric.is_global_zero and trainer.result is not None:
        print(f"The best checkpoint is {trainer.out / BEST}\nFor the curves: tensorboard --logdir {trainer.out}")
        notify_result(trainer.result, arguments.out)
