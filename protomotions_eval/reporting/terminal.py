"""Prints results and progress bars to the terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import TYPE_CHECKING, Any

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from motion_lib.errors import counted, printable
from protomotions_eval.results.result import Result

if TYPE_CHECKING:
    from protomotions_eval.evaluator.scheduler import Progress


_HEADLINE_METRICS = ("goal_distance", "global_pos_error", "local_pos_error", "joint_error", "normalized_jerk")
_NAMES_SHOWN = 5


class _PlainConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Escapes control characters. Rich calls this for every printed string and table cell."""
        return super().render_str(printable(text), **options)


def console(stderr: bool = False) -> Console:
    """Returns a console on which markup and escape sequences in the names of clips and files have no effect."""
    return _PlainConsole(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=stderr)


def _bar(visible: bool, clock: progress.ProgressColumn) -> progress.Progress:
    """Returns a progress bar that is drawn only on a terminal, and is erased when it ends."""
    errors = Console(stderr=True)
    return progress.Progress(
        *(progress.TextColumn("{task.description}"), progress.BarColumn(), clock),
        console=errors,
        transient=True,
        disable=not (visible and errors.is_terminal),
        redirect_stdout=sys.stdout.isatty(),  # Redirecting a piped stdout would send its lines to the screen.
    )


@contextmanager
def counting_bar(title: str, done: int, total: int, visible: bool) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each of `total` pieces of work."""
    with _bar(visible, progress.TimeRemainingColumn()) as bar:
        task, counts = bar.add_task(f"{title} {done:,}/{total:,}", total=total, completed=done), count(done + 1)
        yield lambda: bar.update(task, description=f"{title} {next(counts):,}/{total:,}", advance=1)


@contextmanager
def progress_bar(visible: bool) -> Iterator[Callable[["Progress"], None]]:
    """Yields a callback for `MimicEvaluator.on_progress`."""
    with _bar(visible, progress.TimeElapsedColumn()) as bar:
        task = bar.add_task("Preparing kernels", total=None)

        def update(now: "Progress") -> None:
            # Both shares underestimate: steps when episodes fail early, and episodes because the longest start first.
            share = max(now.scored_steps / now.planned_steps, now.episodes_ended / now.episodes)
            bar.update(task, description=f"{now.episodes_ended:,}/{now.episodes:,} episodes", completed=share, total=1)

        yield update


def cap_note(max_steps: int) -> str:
    return f"Episodes are capped at {counted(max_steps, 'step')}; what would come later is not scored."


def interval_text(interval: list[float]) -> str:
    return "{:.1%} to {:.1%}".format(*interval)


def count_and_list(names: list[str]) -> str:
    """Returns the number of names, followed by the first few."""
    listed = ", ".join([*names[:_NAMES_SHOWN], *["..."] * (len(names) > _NAMES_SHOWN)])
    return f"{len(names):,} ({listed})" if names else "none"


def print_result(result: Result) -> None:
    summary, effort, origin, out = result.summary(), result.effort, result.provenance, console()
    rules = Table("Rule", "Success", "95% interval", "Episodes", "Progress", box=box.SIMPLE_HEAD, show_edge=False)
    for name, rule in summary["rules"].items():
        interval = interval_text(rule["success_interval_95"])
        tally = f"{rule['num_succeeded']:,}/{result.num_evaluated:,}"
        rules.add_row(name, f"{rule['success_rate']:.1%}", interval, tally, f"{rule['progress']:.1%}")
    metrics = Table("Metric", "Mean", "Unit", box=box.SIMPLE_HEAD, show_edge=False)
    asked_for = (*origin["evaluator"]["extra_metrics"], *origin["evaluator"]["custom_metrics"])
    headline = [name for name in (*_HEADLINE_METRICS, *asked_for) if name in summary["metrics"]]
    for name in headline or summary["metrics"]:  # Another env may have none of the built-in metrics.
        metric = summary["metrics"][name]
        metrics.add_row(name, "-" if metric["mean"] is None else f"{metric['mean']:.4g}", metric["unit"])
    out.print(rules, "", metrics, "", sep="\n")

    if summary["episodes_differ"]:
        clips, others = summary["num_clips"], summary["other_clips_interval_95"]
        out.print(
            f"The intervals are for {'this clip' if clips == 1 else f'these {clips:,} clips'}."
            + (f" On other clips like these, expect {interval_text(others)} under {summary['rule']}." if others else "")
        )
    if fragile := sorted(summary["fragile"].items(), key=lambda item: item[1]):
        shares = [f"{name} {rate:.0%}" for name, rate in fragile]
        out.print(f"Fragile clips, which succeed in some repeats only: {count_and_list(shares)}")
    if summary["mode"] != "nominal":
        out.print(f"Mode: {summary['mode']}")
    if summary["failures"]:
        out.print("Failures: " + ", ".join(f"{reason} {times:,}" for reason, times in summary["failures"].items()))
    if summary["num_capped"]:
        out.print(cap_note(summary["max_steps"]))
    if duplicates := sum(map(len, summary["duplicates"].values())):
        out.print(f"{counted(duplicates, 'clip')} had another's content, which was scored only once.")
    if summary["num_defective"]:
        defective, failed = summary["num_defective"], summary["num_defective_failed"]
        out.print(f"`inspect` shows defects in {counted(defective, 'clip')}, of which {failed:,} failed.")
    if skipped := origin.get("skipped_files"):
        out.print(f"Skipped {counted(len(skipped), 'file')} that could not be used; see summary.json.")
    whose = "The tracker's contract" if "task" in origin else "The contract"
    out.print(f"{whose} is from {origin['contract_source']}, at {origin['contract']['control_fps']:g} Hz.")
    if not origin["repeatable"]:
        out.print("This run is not known to repeat to the bit.")
    out.print(
        f"{counted(effort.scored_steps, 'step')} in {effort.seconds:.1f} s on {origin['engine']}, {origin['device']}."
    )
    if "task" in origin:
        out.print(f"The policy took another {effort.policy_seconds:.1f} s.")
