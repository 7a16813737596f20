"""Score a camera policy on a task, on top of a tracker."""

import argparse
from typing import Any

from protomotions_eval.cli.settings import RUN_KEYS, add_flags, add_override_flags, overrides

TASK_ONLY_KEYS = ("episodes", "tracker", "decoder", "lookahead", "image_size", "blind", "stateless")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", metavar="NAME", help="touch, navigate, or a task that another package has registered")
    parser.add_argument(
        "--policy",
        required=True,
        nargs="+",
        action="extend",
        metavar="PATH|URL|expert",
        help="a LeRobot checkpoint's folder, the URLs of its servers, or the task's scripted expert",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="folder for the result files")
    add_task_flags(parser)


def add_task_flags(parser: argparse.ArgumentParser) -> None:
    from protomotions_eval.tasks.config import TaskConfig

    add_flags(parser, TaskConfig, ("mode", *TASK_ONLY_KEYS, "contract", *RUN_KEYS, "max_steps"))
    add_override_flags(parser)


def task_settings(arguments: argparse.Namespace, *keywords: str) -> dict[str, Any]:
    """Returns the config keys for `score_task` from `--set` and the flags."""
    return overrides(arguments, "task", "on_episode", *keywords)


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.reporting.publishing import announce
    from protomotions_eval.reporting.webhook import posting_errors
    from protomotions_eval.workflows.task import score_task

    settings = task_settings(arguments) | {"out": arguments.out, "config": arguments.config}
    with posting_errors("task", arguments.out):
        result = score_task(arguments.task, arguments.policy, progress=True, **settings)
    announce(result, arguments.out)
