"""The page of a sweep or a comparison."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from motion_lib.errors import InputError
from motion_lib.paths import user_path
from protomotions_eval.reporting.checkpoints import RUN_SUMMARIES, SWEEP_FILE, find_checkpoints
from protomotions_eval.reporting.ranking import Comparison, paired, rank
from protomotions_eval.reporting.report.page import (
    COLOURS,
    MAX_ROWS,
    PAGE,
    Table,
    has_current_page,
    link,
    media_of,
    render,
    sensitivity_plots,
)
from protomotions_eval.reporting.report.result import result_page, write_report
from protomotions_eval.results import media
from protomotions_eval.results.stored import load_result
from protomotions_eval.utils.files import staged, write_atomically
from protomotions_eval.utils.ownership import check_replaceable

COMPARISON_FILE = "comparison.json"
_TABLE_CHECKPOINTS = 12

COPIES = "linked-pages"
_DIGITS = 16  # A copied page's folder is named by this many digits of its hash.


def write_sweep_report(out: str | Path) -> Path:
    """Writes a sweep's `report.html` and `comparison.json`, and each run's page if it is missing or stale.

    A checkpoint that broke, is unfinished or cannot be compared with the others is listed with the reason.
    """
    out = user_path(out)
    if not (out / SWEEP_FILE).exists():
        raise InputError(f"{out}: it has no {SWEEP_FILE}; give a folder that `sweep` wrote")
    comparison = rank(find_checkpoints([out]), refuse=False)
    for summary in out.glob(RUN_SUMMARIES):
        if not has_current_page(summary.parent):
            with suppress(InputError):  # A damaged run gets no page, but the sweep still does.
                write_report(summary.parent)
    return save_comparison(comparison, out, "Sweep")


def save_comparison(comparison: Comparison, folder: Path, kind: str) -> Path:
    """Writes `comparison.json` and a page that links to nothing outside `folder`."""
    check_replaceable(folder, (COMPARISON_FILE, PAGE))  # This must refuse before any page is copied in.
    summary = comparison.summary
    ranked = [entry for mode in summary["modes"].values() for entry in mode["ranking"]]
    places = _place_pages([Path(run) for entry in ranked for run in entry["folders"].values()], folder)
    urls = {run: link(place / PAGE) for run, place in places.items()}
    entries = {name: {entry["label"]: entry for entry in mode["ranking"]} for name, mode in summary["modes"].items()}
    means = {it: np.mean([mode[it]["success_rate"] for mode in entries.values()]) for it in summary["checkpoints"]}
    labels = sorted(means, key=lambda label: -means[label])
    colours = {label: index if index < COLOURS else "" for index, label in enumerate(labels)}
    blind = {label for label, it in summary["checkpoints"].items() if (it["task"] or {}).get("blind")}
    seeing_first = sorted(labels, key=lambda label: label in blind)
    modes = {
        name: mode
        | {
            "entries": entries[name],
            "pages": {
                label: {seed: urls[Path(run)] for seed, run in entry["folders"].items() if Path(run) in urls}
                for label, entry in entries[name].items()
            },
            "pictures": _pictures([entries[name][it] for it in seeing_first], places, folder),
            "plots": sensitivity_plots(
                (label, index, entries[name][label]["sensitivity"]) for index, label in enumerate(labels[:COLOURS])
            ),
        }
        for name, mode in summary["modes"].items()
    }
    settings = next((mode["settings"] for mode in modes.values()), None)
    task = settings and settings["task"]
    page = render(
        "comparison.html",
        kind=kind,
        summary=summary,
        settings=settings,
        task=task,
        labels=labels,
        colours=colours,
        blind=blind,
        modes=modes,
        paired=paired,
        axis=_axis(summary),
        table=_clip_table(comparison, labels, "Episode" if task else "Clip") if len(labels) > 1 else None,
    )
    text = json.dumps(summary, indent=2, allow_nan=False) + "\n"
    write_atomically(folder, {COMPARISON_FILE: text, PAGE: page})
    _remove_unlinked_pages(folder, places.values())
    return folder / PAGE


def _axis(summary: dict[str, Any]) -> tuple[float, float]:
    """Returns the start and the width of a scale that holds every difference to a mode's best."""
    bounds = [-0.001, 0.001]
    for mode in summary["modes"].values():
        best, *others = (entry["label"] for entry in mode["ranking"])
        bounds += [bound for label in others if (pair := paired(mode, label, best)) for bound in pair["interval"]]
    return min(bounds), max(bounds) - min(bounds)


def _pictures(entries: list[dict[str, Any]], places: dict[Path, Path], folder: Path) -> dict[str, Any] | None:
    """Returns the pictures of the first run that has any, with its label and seed. All runs have the same scenes."""
    for entry in entries:
        for seed, run in entry["folders"].items():
            place = places.get(Path(run))
            if place and (shown := [item for item in media_of(folder / place, place) if not item["video"]]):
                return {"label": entry["label"], "seed": seed, "shown": shown}
    return None


def _clip_table(comparison: Comparison, labels: list[str], noun: str) -> dict[str, Any]:
    """Tabulates the clips on which checkpoints disagree, the widest gap first, and then the other fragile ones."""
    baseline, modes = comparison.summary["baseline"], comparison.clips
    others = [label for label in labels if label != baseline][: _TABLE_CHECKPOINTS - 1]
    rates = {it: np.concatenate([mode.rates[it] for mode in modes.values()]) for it in (baseline, *others)}
    names, spread = np.concatenate([mode.names for mode in modes.values()]), np.ptp(list(rates.values()), axis=0)
    fragile = {label: (own > 0) & (own < 1) for label, own in rates.items()}
    rows = np.flatnonzero((spread > 0) | fragile[baseline])  # Where all agree, all are as fragile as the baseline.
    table = Table(rows[np.lexsort((names[rows], -spread[rows]))][:MAX_ROWS])
    table.add(noun, "name", names)
    if len(modes) > 1:
        mode_names = np.repeat(list(modes), [len(mode.names) for mode in modes.values()])
        table.filter_by(table.add("Mode", "text", mode_names), "All modes")
    columns = {it: table.add(it, "rate", own, unit="baseline" if it == baseline else "") for it, own in rates.items()}
    options = []
    for label in others:
        options.append({"title": f"Lost by {label}", "column": columns[baseline], "above": columns[label]})
        options.append({"title": f"Gained by {label}", "column": columns[label], "above": columns[baseline]})
    table.add_menu("Gained or lost", options)
    if affected := [label for label in rates if fragile[label].any()]:
        options = [{"title": f"Fragile for {it}", "column": columns[it], "between": [0, 1]} for it in affected]
        table.add_menu("Fragile or not", options)
    return table.content() | {"total": len(rows), "checkpoints": len(rates), "has_fragile": bool(affected)}


def _place_pages(runs: Iterable[Path], folder: Path) -> dict[Path, Path]:
    """Returns each run's page folder relative to `folder`. It copies in any page that is stale or lies elsewhere.

    A run whose metrics or media index cannot be read has no page, and is left out.
    """
    places, root = {}, folder.resolve()
    for run in runs:
        try:
            shown, is_current = media_of(run), has_current_page(run)
            if is_current and run.resolve().is_relative_to(root):
                places[run] = run.resolve().relative_to(root)
                continue
            page = (run / PAGE).read_bytes() if is_current else result_page(run, load_result(run))
        except InputError:
            continue
        # The name follows the content, so the earlier comparison's links stay right until its page is replaced.
        places[run] = Path(COPIES, hashlib.sha256(page).hexdigest()[:_DIGITS])
        if shown:  # The index is copied too, since it tells `clear_media` later which files are ours.
            names = dict.fromkeys(["index.json", *(item["file"] for item in shown)])
            with staged(folder / places[run] / media.FOLDER, names) as staging:
                for name in names:
                    shutil.copyfile(run / media.FOLDER / name, staging / name)
        write_atomically(folder / places[run], {PAGE: page})
    return places


def _remove_unlinked_pages(folder: Path, linked: Iterable[Path]) -> None:
    """Removes the copies that earlier comparisons left. Any other file among them stays."""
    for copy in set(folder.glob(f"{COPIES}/{'[0-9a-f]' * _DIGITS}/")) - {folder / place for place in linked}:
        page = copy / PAGE
        if page.is_file() and hashlib.sha256(page.read_bytes()).hexdigest().startswith(copy.name):
            page.unlink()
        media.clear_media(copy)
        for emptied in (copy / media.FOLDER, copy, copy.parent):
            with suppress(OSError):
                emptied.rmdir()
