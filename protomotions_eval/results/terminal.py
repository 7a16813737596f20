"""A result on the screen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box, progress
from rich.console import Console
from rich.table import Table

from protomotions_eval.results.result import Result

if TYPE_CHECKING:
    from protomotions_eval.evaluator.scheduler import Progress

_HEADLINE_METRICS = ("global_pos_error", "local_pos_error", "joint_error", "normalized_jerk")


def console() -> Console:
    """Names of clips and files are printed as they are, never read as markup."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress_bar(visible: bool) -> Iterator[Callable[["Progress"], None]]:
    """Yields a callback for `MimicEvaluator.on_progress`."""
    errors = Console(stderr=True)
    columns = (progress.TextColumn("{task.description}"), progress.BarColumn(), progress.TimeElapsedColumn())
    with progress.Progress(
        *columns, console=errors, transient=True, disable=not (visible and errors.is_terminal)
    ) as bar:
        task = bar.add_task("Preparing kernels", total=None)

        def update(now: "Progress") -> None:
            # Steps miss the episodes that fail early, and episodes miss that the longest start first.
            share = max(now.scored_steps / now.planned_steps, now.episodes_ended / now.episodes)
            bar.update(task, description=f"{now.episodes_ended:,}/{now.episodes:,} episodes", completed=share, total=1)

        yield update


def print_result(result: Result) -> None:
    summary, effort, origin, out = result.summary(), result.effort, result.provenance, console()
    rules = Table("Rule", "Success", "95% interval", "Episodes", "Progress", box=box.SIMPLE_HEAD, show_edge=False)
    for name, rule in summary["rules"].items():
        interval = "{:.1%} to {:.1%}".format(*rule["success_interval_95"])
        count = f"{rule['num_succeeded']:,}/{result.num_evaluated:,}"
        rules.add_row(name, f"{rule['success_rate']:.1%}", interval, count, f"{rule['progress']:.1%}")
    metrics = Table("Metric", "Mean", "Unit", box=box.SIMPLE_HEAD, show_edge=False)
    asked_for = (*origin["evaluator"]["extra_metrics"], *origin["evaluator"]["custom_metrics"])
    for name in (*(["goal_distance"] if "task" in origin else []), *_HEADLINE_METRICS, *asked_for):
        metric = summary["metrics"][name]
        metrics.add_row(name, "-" if metric["mean"] is None else f"{metric['mean']:.4g}", metric["unit"])
    out.print(rules, "", metrics, "", sep="\n")

    if summary["mode"] != "nominal":
        out.print(f"Mode: {summary['mode']}")
    if summary["failures"]:
        out.print("Failures: " + ", ".join(f"{reason} {count:,}" for reason, count in summary["failures"].items()))
    if summary["num_capped"]:
        out.print(f"{summary['num_capped']:,} episodes were capped at {summary['max_steps']:,} steps.")
    if duplicates := sum(map(len, summary["duplicates"].values())):
        out.print(f"{duplicates:,} clips repeat another's content and were not scored again.")
    if summary["num_defective"]:
        defective, failed = summary["num_defective"], summary["num_defective_failed"]
        out.print(
            f"{defective:,} clips have defects of their own, and {failed:,} of those failed; `inspect` shows them."
        )
    if skipped := origin.get("skipped_files"):
        out.print(f"{len(skipped):,} files could not be used and were skipped; summary.json lists them.")
    if not origin["repeatable"]:
        out.print("This run is not repeatable to the bit.")
    out.print(f"{effort.scored_steps:,} steps in {effort.seconds:.1f} s on {origin['engine']}, {origin['device']}.")
    if "task" in origin:
        out.print(f"The policy took another {effort.policy_seconds:.1f} s.")
