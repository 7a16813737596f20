"""Score many checkpoints under the same conditions. Run it again to resume, or to add more."""

import argparse
from typing import Any

from motion_lib.errors import InputError, counted
from protomotions_eval.cli.settings import add_setting_flags, given
from protomotions_eval.cli.task import add_task_flags, task_settings

_MANY = {"nargs": "+", "action": "extend"}
# A flag sets the config key of its own name.
_FLAGS: dict[str, dict[str, Any]] = {
    "task": {"metavar": "NAME", "help": "sweep camera policies on this task, such as touch, and not trackers on clips"},
    "root": {"metavar": "DIR", "help": "folder in which --glob looks (default: the working directory)"},
    "glob": {"metavar": "PATTERN", "help": "more checkpoints, such as '*/model_*.pt'"},
    "modes": _MANY
    | {"metavar": "NAME|FILE", "help": "nominal (default), base_test, execution, YAML files, or a task's modes"},
    "seeds": _MANY | {"metavar": "N", "help": "seeds of all that is random in an episode (default: 0)"},
    "videos": {"type": int, "metavar": "N", "help": "film N failures and N successes of each new run"},
    "meshes": {"metavar": "DIR", "help": "Unitree's STL files for the videos (default: primitives)"},
    "fresh_process": {"action": "store_true", "default": None, "help": "start a new process for each run"},
    "workers": {"type": int, "metavar": "N", "help": "more than one run on Ray (default: 1, or with --ray one a GPU)"},
    "ray": {"nargs": "?", "const": "local", "metavar": "ADDRESS", "help": "use Ray: this cluster, or a local one"},
    "retries": {"type": int, "metavar": "N", "help": "new starts of runs whose worker was lost (default: 2)"},
    "timeout": {"type": float, "metavar": "SECONDS", "help": "give up a worker whose batch takes longer"},
}
# These replace the flags of `score` that take one value, where a second use would silently drop the first.
_ALIASES = {"modes": ["--mode"], "seeds": ["--seed"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoints",
        nargs="*",
        metavar="[LABEL=]CHECKPOINT",
        help="what `score` opens or, with --task, what `task` does",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="folder of the sweep")
    # Flags that several of these define end up in the one that is filled last.
    titles = ("sweep", "each run", "with --task")
    groups: list[Any] = [parser.add_argument_group(title, conflict_handler="resolve") for title in titles]
    group, each_run, with_task = groups
    add_task_flags(with_task)
    add_setting_flags(each_run)
    parser.set_defaults(mode=None, seed=None)
    for key, options in _FLAGS.items():
        group.add_argument("--" + key.replace("_", "-"), *_ALIASES.get(key, []), **options)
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
    settings = task_settings(arguments) | given(arguments, _FLAGS)
    if arguments.checkpoints:
        settings["checkpoints"] = arguments.checkpoints
    for assignment in arguments.contract_for:
        label, equals, contract = assignment.partition("=")
        if not (label and equals and contract):
            raise InputError(f"--contract-for {assignment}: expected LABEL=CONTRACT, such as twist2=twist2")
        settings["contracts"] = settings.get("contracts", {}) | {label: contract}
    return settings
