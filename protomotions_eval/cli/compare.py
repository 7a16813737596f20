"""Rank checkpoints by their results, with paired differences, the clips gained and lost, and a regression gate."""

import argparse
from pathlib import Path

REGRESSION_STATUS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="a result, a checkpoint's folder of a sweep, or a whole sweep")
    add("--out", default="comparison", metavar="DIR", help="folder for the report and its JSON (default: comparison)")
    add("--baseline", metavar="LABEL", help="the checkpoint that gains, losses and gates refer to (default: the first)")
    add("--rule", metavar="NAME", help="one of the rules that all were scored under (default: their primary one)")
    add("--allow", action="append", default=[], metavar="SETTING", help="let this setting differ, such as engine")
    gates = parser.add_argument_group(f"gates, which exit with status {REGRESSION_STATUS} on a regression")
    gates.add_argument("--gate", action="store_true", help="fail if a checkpoint is clearly worse than the baseline")
    gates.add_argument("--margin", type=float, metavar="SHARE", help="the same, if by more than this; 0.02 is 2 points")
    gates.add_argument("--max-lost", type=int, metavar="N", help="fail if a checkpoint does worse on more than N clips")


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.reporting.compare import compare, print_comparison
    from protomotions_eval.reporting.terminal import console

    options = {key: getattr(arguments, key) for key in ("out", "baseline", "rule", "allow", "max_lost")}
    margin = 0.0 if arguments.gate and arguments.margin is None else arguments.margin
    comparison = compare(arguments.folders, margin=margin, **options)
    print_comparison(comparison)
    console().print(f"The report is {Path(arguments.out, 'report.html')}")
    if comparison.regressions:
        raise SystemExit(REGRESSION_STATUS)
