"""Score a policy on each distinct clip."""

import argparse

from protomotions_eval.cli.settings import add_score_flags, overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "policy",
        metavar="POLICY",
        help="a checkpoint of ours or rsl_rl's, ONNX or TorchScript; without --motions, its embedded clip is scored",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="folder for the result files")
    parser.add_argument("--videos", type=int, default=0, metavar="N", help="film N failures and N successes")
    parser.add_argument("--meshes", metavar="DIR", help="Unitree's STL files for the videos (default: primitives)")
    add_score_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.reporting.publishing import announce
    from protomotions_eval.reporting.webhook import posting_errors
    from protomotions_eval.workflows.score import score

    own = {key: getattr(arguments, key) for key in ("out", "config", "videos", "meshes")}
    with posting_errors("scoring", arguments.out):
        result = score(arguments.policy, progress=True, **own, **overrides(arguments))
    announce(result, arguments.out)
