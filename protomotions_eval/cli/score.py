"""Score a policy on each distinct clip."""

import argparse

from protomotions_eval.cli.settings import add_setting_flags, overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "policy",
        metavar="POLICY",
        help="a checkpoint of ours or rsl_rl's, ONNX or TorchScript; without --motions, its embedded clip is scored",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="folder for the result files")
    add_setting_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.results.terminal import console, print_result
    from protomotions_eval.scoring import score

    settings = overrides(arguments)
    print_result(score(arguments.policy, out=arguments.out, config=arguments.config, progress=True, **settings))
    console().print(f"Results are in {arguments.out}")
