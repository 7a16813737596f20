"""Score many checkpoints under the same conditions. Run it again to resume, or to add more."""

import argparse
from typing import Any

from motion_lib.errors import InputError, counted
from protomotions_eval.cli.settings import SCORE_KEYS, add_flag, add_flags, add_override_flags
from protomotions_eval.cli.task import TASK_ONLY_KEYS, task_settings

_SWEEP_KEYS = ("root", "glob", "videos", "meshes", "fresh_process", "workers", "retries", "timeout")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from protomotions_eval.tasks.config import TaskConfig
    from protomotions_eval.workflows.config import SweepConfig

    parser.add_argument(
        "checkpoints", nargs="*", metavar="[LABEL=]CHECKPOINT", help="a policy for `score` or, with --task, for `task`"
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="folder of the sweep")
    group, each_run, with_task = map(parser.add_argument_group, ("sweep", "each run", "with --task"))
    add_flags(each_run, SweepConfig, (key for key in SCORE_KEYS if key not in ("mode", "seed")))
    add_override_flags(each_run)
    add_flags(with_task, TaskConfig, TASK_ONLY_KEYS)
    add_flag(group, TaskConfig, "task", help="sweep camera policies on this task, such as touch, instead of trackers")
    # --mode and --seed accumulate here. With `score`'s single-valued flags, a second use would drop the first.
    add_flag(group, SweepConfig, "modes", "--mode", nargs="+", action="extend", metavar="NAME|FILE")
    add_flag(group, SweepConfig, "seeds", "--seed", nargs="+", action="extend", metavar="N")
    add_flags(group, SweepConfig, _SWEEP_KEYS)
    add_flag(group, SweepConfig, "ray", nargs="?", const="local", metavar="ADDRESS")
    group.add_argument(
        "--contract-for",
        action="append",
        default=[],
        metavar="LABEL=CONTRACT",
        help="--contract for one label, or for a pattern such as 'twist*'",
    )


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.reporting.terminal import console
    from protomotions_eval.reporting.webhook import notify, posting_errors
    from protomotions_eval.workflows.sweep.driver import run_sweep

    with posting_errors("sweep", arguments.out):
        result = run_sweep(out=arguments.out, config=arguments.config, progress=True, **_settings(arguments))
    console().print("", result.table(), "", sep="\n")
    console().print(f"The report is {result.report}")
    notify(result.lines(), result.report)
    if result.errors:
        lines = [f"{label}: {message}" for label, message in result.errors.items()]
        heading = f"{len(lines):,} of {counted(len(result.success), 'checkpoint')} could not be scored:"
        raise ChildProcessError("\n- ".join([heading, *lines]))


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    settings = task_settings(arguments)
    if arguments.checkpoints:
        settings["checkpoints"] = arguments.checkpoints
    for assignment in arguments.contract_for:
        label, equals, contract = assignment.partition("=")
        if not (label and equals and contract):
            raise InputError(f"--contract-for {assignment}: expected LABEL=CONTRACT, such as twist2=twist2")
        settings["contracts"] = settings.get("contracts", {}) | {label: contract}
    return settings
