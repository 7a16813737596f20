"""Fine-tune the shipped tracker on generated clips, evaluating as it goes, and score the result. Needs no files."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="DIR", help="folder for the clips, the run and the score")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")


def run(arguments: argparse.Namespace) -> None:
    from agents.demo import run_demo

    run_demo(arguments.out, arguments.device)
