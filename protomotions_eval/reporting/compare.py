"""The `compare` command: ranks stored results, gates on regressions, and prints the ranking."""

from collections.abc import Collection, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from motion_lib.errors import InputError, counted
from motion_lib.paths import user_path
from protomotions_eval.reporting.checkpoints import ALLOWABLE, find_checkpoints
from protomotions_eval.reporting.ranking import Comparison, paired, rank
from protomotions_eval.reporting.report.comparison import COMPARISON_FILE, save_comparison
from protomotions_eval.reporting.report.page import PAGE
from protomotions_eval.reporting.terminal import cap_note, console, count_and_list, interval_text
from protomotions_eval.utils.ownership import check_replaceable, is_ours


def compare(
    folders: Sequence[str | Path] | str | Path,
    *,
    out: str | Path | None = None,
    baseline: str | None = None,
    rule: str | None = None,
    allow: Collection[str] = (),
    margin: float | None = None,
    max_lost: int | None = None,
) -> Comparison:
    """Ranks checkpoints that were scored on the same clips, rule and conditions, and refuses others.

    Args:
        folders: Each is one result, a checkpoint's folder of a sweep, or a whole sweep.
        out: A folder for `report.html` and `comparison.json`.
        baseline: The label of the checkpoint against which clips are gained and lost. None: the first.
        rule: One of the rules that all were scored under. None: their primary one.
        allow: Settings that may differ, such as `engine`.
        margin: Sets a gate. A checkpoint regresses if its difference's whole interval is this far below the baseline.
        max_lost: Sets a gate. A checkpoint regresses if it does worse than the baseline on more clips than this.
    """
    if unknown := [key for key in allow if key not in ALLOWABLE]:
        raise InputError(f"{unknown[0]!r} cannot be allowed to differ; choose from {', '.join(ALLOWABLE)}")
    if margin is not None and not 0 <= margin < 1:
        raise InputError(f"the margin is {margin:g}; give a share from 0 to below 1, such as 0.02 for 2 points")
    if max_lost is not None and max_lost < 0:
        raise InputError("max_lost is a number of clips; give 0 or more")
    if out is not None:
        if is_ours((out := user_path(out)) / "summary.json"):
            raise InputError(f"{out}: it holds a result, whose report would be replaced; choose another folder")
        check_replaceable(out, (COMPARISON_FILE, PAGE))

    paths = [folders] if isinstance(folders, str | Path) else list(folders)
    if not all(isinstance(path, str | PathLike) for path in paths):
        raise InputError("compare reads folders; write each result to one, with `out` or `save_result`")
    comparison = rank(find_checkpoints(list(map(user_path, paths))), baseline=baseline, rule=rule, allow=allow)
    summary = comparison.summary
    problems = "".join(f"\n- {label}: {error}" for label, error in summary["errors"].items())
    if not summary["checkpoints"]:
        raise InputError(f"there are no results to compare; score or sweep first{problems}")
    if margin is not None or max_lost is not None:
        if problems:  # A checkpoint that crashed must not count as one that did not regress.
            raise InputError(f"a gate needs every checkpoint's results; mend these, or leave them out:{problems}")
        if len(summary["checkpoints"]) < 2:
            raise InputError("a gate needs a baseline and another checkpoint; give two folders")
        regressions = list(_regressions(summary, margin, max_lost))
        summary["gate"] = {"margin": margin, "max_lost": max_lost, "regressions": regressions}
    if out is not None:
        save_comparison(comparison, out, "Comparison")
    return comparison


def print_comparison(comparison: Comparison) -> None:
    summary, out = comparison.summary, console()
    lines: list[str] = []
    for name, mode in summary["modes"].items():
        rule, clips, episodes = mode["settings"]["rule"], mode["num_clips"], mode["num_episodes"]
        size = ("" if mode["settings"]["task"] else f"{counted(clips, 'clip')}, ") + counted(episodes, "episode")
        scope = "; intervals are for these clips" if any(it["episodes_differ"] for it in mode["ranking"]) else ""
        out.print(f"{name}: {size}, rule {rule}{scope}", _ranking_table(mode), "", sep="\n")
        lines += [f"{name}: {line}" for line in _findings(mode, summary["baseline"])]
    lines += map(cap_note, {mode["settings"]["max_steps"] for mode in summary["modes"].values()} - {None})
    if summary["comparisons"] > 1:
        lines.append(f"The differences' intervals hold together at 95%, over {summary['comparisons']:,} comparisons.")
    lines += [f"Allowed to differ: {difference}" for difference in summary["allowed_differences"]]
    lines += [f"Not ranked: {label}: {error}" for label, error in summary["errors"].items()]
    if "gate" in summary:
        lines += [f"Regression: {regression}" for regression in comparison.regressions] or _gate_passed(summary)
    out.print("\n".join(lines))


def _against(baseline: str, mode: dict[str, Any]) -> list[dict[str, Any]]:
    return [pair for pair in mode["pairs"] if pair["against"] == baseline]


def _regressions(summary: dict[str, Any], margin: float | None, max_lost: int | None) -> Iterator[str]:
    for name, mode in summary["modes"].items():
        for pair in _against(summary["baseline"], mode):
            label, against, (low, high) = pair["label"], pair["against"], pair["interval"]
            if margin is not None and high < -margin:
                yield f"{label} is {-100 * high:.1f} to {-100 * low:.1f} points below {against} in {name}"
            if max_lost is not None and pair["num_lost"] > max_lost:
                yield f"{label} lost {pair['num_lost']:,} of {against}'s clips in {name}; the limit is {max_lost:,}"


def _gate_passed(summary: dict[str, Any]) -> list[str]:
    """Says that the gate is passed, with a warning for each loss beyond the margin that is not significant."""
    margin = summary["gate"]["margin"]
    doubts = [
        f"{pair['label']} is {-100 * pair['difference']:.1f} points below {pair['against']} in {name}, on too few "
        "episodes to be sure of a regression; score with more --repeats, or gate with --max-lost."
        for name, mode in summary["modes"].items()
        for pair in _against(summary["baseline"], mode)
        if margin is not None and pair["difference"] < -margin
    ]
    return ["The gate is passed.", *doubts]


def _ranking_table(mode: dict[str, Any]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    table.add_column("#")
    table.add_column("Checkpoint", overflow="fold")
    for title in ("Success", "95% interval", "To best", "Interval", ""):
        table.add_column(title, no_wrap=True)
    for entry in mode["ranking"]:
        cells = [f"{entry['success_rate']:.1%}", interval_text(entry["success_interval_95"])]
        if pair := paired(mode, entry["label"], mode["ranking"][0]["label"]):
            difference, low, high = (100 * value for value in (pair["difference"], *pair["interval"]))
            cells += [f"{difference:+.1f}", f"{low:+.1f} to {high:+.1f}", pair["verdict"]]
        table.add_row(str(entry["rank"]), entry["label"], *cells)
    return table


def _findings(mode: dict[str, Any], baseline: str) -> Iterator[str]:
    for pair in _against(baseline, mode):
        if pair["gained"] or pair["lost"]:
            gained, lost = (count_and_list(pair[way]) for way in ("gained", "lost"))
            yield f"against {baseline}, {pair['label']} gained {gained} and lost {lost}."
    for pair in _against(baseline, mode):
        if pair["other_clips_interval"]:
            low, high = (100 * bound for bound in pair["other_clips_interval"])
            yield (
                f"on other clips like these, {pair['label']} against {baseline} is {pair['other_clips_verdict']} "
                f"({low:+.1f} to {high:+.1f} points)."
            )
    for entry in mode["ranking"]:
        effects = [
            f"{factor['name']} ({effect['name']} {100 * effect['change']:+.0f} points)"
            for factor in entry["sensitivity"]["factors"]
            for effect in factor["effects"]
            if effect["found"]
        ]
        if effects:
            yield f"{entry['label']} is sensitive to {', '.join(effects)}."
