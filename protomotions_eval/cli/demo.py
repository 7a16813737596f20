"""Fine-tune the shipped tracker on generated clips, evaluating as it goes, and score the result. Needs no files."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="DIR", help="folder for the clips, the run and the score")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def run(arguments: argparse.Namespace) -> None:
    from agents.demo import train_demo
    from protomotions_eval.reporting.publishing import announce
    from protomotions_eval.reporting.terminal import console
    from protomotions_eval.workflows.score import score

    best, config = train_demo(arguments.out, arguments.device)
    out = best.with_name("score")
    announce(score(best, config.motions, out=out, device=config.device, progress=True), out)
    console().print(f"For the curves: tensorboard --logdir {best.parent}")
