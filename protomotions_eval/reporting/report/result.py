"""The page of one result."""

from collections import Counter
from collections.abc import Mapping
from itertools import cycle
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from motion_lib.paths import user_path
from protomotions_eval.reporting.report.page import MAX_ROWS, PAGE, Table, media_of, render, sensitivity_plots
from protomotions_eval.reporting.sensitivity import sensitivity
from protomotions_eval.results.result import Result, is_exact
from protomotions_eval.results.statistics import Estimate, estimate
from protomotions_eval.results.stored import StoredResult, load_result
from protomotions_eval.utils.files import write_atomically

_HEADLINE_METRICS = ("goal_distance", "local_pos_error", "global_pos_error", "joint_error")
_ALL_COLUMNS_UP_TO = 20_000  # With more rows, optional columns are left out, since they would be most of the page.

_BINS = 20
_COLOURS = (1, 3, 4, 5, 0)  # These are the style sheet's series colours without the green.
# By a word in a body's name, its position on the robot figure: (x from the middle, y from the top).
_PARTS = {
    "head": (0, 18),
    "shoulder": (27, 48),
    "elbow": (37, 80),
    "wrist": (43, 110),
    "hand": (43, 110),
    "torso": (0, 62),
    "waist": (0, 88),
    "pelvis": (0, 102),
    "hip": (14, 112),
    "knee": (16, 154),
    "ankle": (17, 196),
    "foot": (17, 196),
}


def write_report(folder: str | Path, result: Result | StoredResult | None = None) -> Path:
    """Writes the `report.html` of a result's folder, with the videos and pictures that it has, and returns its path.

    Args:
        result: The folder's result, if it is still in memory. None: it is read.
    """
    folder = user_path(folder)
    stored = StoredResult.of(result) if isinstance(result, Result) else result or load_result(folder)
    write_atomically(folder, {PAGE: result_page(folder, stored)})
    return folder / PAGE


def table_order(columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns the indices of the episodes as the page first lists them: the failures by their time, then the successes.

    Ties keep the order of the columns, which is by clip name and repeat.
    """
    return np.lexsort((np.where(columns["success"], 0, columns["steps"]), columns["success"]))


def result_page(folder: Path, stored: StoredResult) -> bytes:
    """Returns the page's HTML. It links to nothing but the files in the `media` folder beside it."""
    summary, columns, origin = stored.summary, stored.columns, stored.provenance
    clips = np.unique(columns["clip_sha256"], return_inverse=True)[1]
    media, analysis = media_of(folder), sensitivity(columns["success"], clips, stored.conditions)
    name = origin.get("sweep", {}).get("label") or PurePath(origin["checkpoint"] or "").name
    # The `num_capped` of release 0.2.0 includes episodes that ended before the cap, so the rows are counted instead.
    was_running = columns["failure"] == "timeout" if "task" in origin else columns["success"]
    return render(
        "result.html",
        title=name or folder.resolve().name,
        summary=summary,
        origin=origin,
        task=origin.get("task"),
        limits={criterion["name"]: criterion["limits"] for criterion in origin["evaluator"]["criteria"]},
        estimates=_estimates(stored, clips),
        fragile=_fragile_clips(columns, clips),
        headline_metrics=_headline_metrics(summary),
        has_capped_clips=columns["capped"].any(),
        num_cut_short=int((columns["capped"] & was_running).sum()),
        failures=_failure_charts(columns),
        analysis=analysis,
        sensitivity=sensitivity_plots([("", 0, analysis)]),
        media=media,
        table=_episode_table(stored, clips, media),
    )


def _estimates(stored: StoredResult, clips: np.ndarray) -> dict[str, Estimate]:
    """Computes each rule's intervals from the rows, so that an earlier release's result gets those of `compare`."""
    columns, (primary, *others) = stored.columns, stored.summary["rules"]
    exact = is_exact(stored.provenance, columns["repeat"])
    success = {primary: columns["success"]} | {rule: columns[f"success/{rule}"] for rule in others}
    return {rule: estimate(own, clips, exact) for rule, own in success.items()}


def _fragile_clips(columns: Mapping[str, np.ndarray], clips: np.ndarray) -> list[tuple[str, int, int]]:
    """Returns (name, successes, episodes) of each clip that both succeeds and fails, the least successful first."""
    episodes, successes = np.bincount(clips), np.bincount(clips, columns["success"]).astype(int)
    names = columns["clip"][np.unique(clips, return_index=True)[1]]
    order = np.flatnonzero((successes > 0) & (successes < episodes))
    order = order[np.lexsort((names[order], (successes / episodes)[order]))]
    return list(zip(names[order].tolist(), successes[order].tolist(), episodes[order].tolist(), strict=True))


def _headline_metrics(summary: dict[str, Any]) -> list[str]:
    return [name for name in _HEADLINE_METRICS if summary["metrics"].get(name, {}).get("mean") is not None]


def _episode_table(stored: StoredResult, clips: np.ndarray, media: list[dict[str, Any]]) -> dict[str, Any]:
    summary, columns, success = stored.summary, stored.columns, stored.columns["success"]
    is_task, fps = "task" in stored.provenance, stored.provenance["contract"]["control_fps"]
    table = Table(table_order(columns)[:MAX_ROWS])
    table.add("Episode" if is_task else "Clip", "name", columns["clip"])
    if columns["repeat"].any():
        table.add("Repeat", "repeat", columns["repeat"])
    if columns["repeat"].any() and clips.any():
        rate = table.add("All repeats", "rate", (np.bincount(clips, success) / np.bincount(clips))[clips])
        options = {"Fragile clips": {"between": [0, 1]}, "Clips that always fail": {"in": [0]}}
        options["Clips that always succeed"] = {"in": [1]}
        table.add_menu("All clips", [{"title": title, "column": rate} | test for title, test in options.items()])
    verdict = table.add("Result", "verdict", np.where(success, "success", "failure"))
    table.filter_by(verdict, "All results")
    table.add("Progress", "timeline", columns["progress"])
    table.add("Ended at", "seconds", columns["steps"] / fps, unit="s")
    table.add("Limit" if is_task else "Length", "seconds", columns["steps_total"] / fps, unit="s")
    for title, name, menu in (("Reason", "failure", "reason"), ("Body", "failure_body", "body")):
        if (columns[name] != "").any():
            table.filter_by(table.add(title, "text", columns[name]), f"Any {menu}")
    videos = _videos(columns, media)
    if not is_task or (videos != "").any():
        table.add("Video", "video", videos)
    whole, headline = len(success) <= _ALL_COLUMNS_UP_TO, _headline_metrics(summary)
    for name in dict.fromkeys([*headline, *summary["metrics"]] if whole else headline):
        if name in columns:
            unit = summary["metrics"][name]["unit"]
            table.add(name, "number", columns[name], unit=unit, optional=name not in headline[:1])
    for rule in list(summary["rules"])[1:]:
        table.add(rule, "verdict", np.where(columns[f"success/{rule}"], "success", "failure"), optional=True)
    if (columns["defects"] != "").any():
        defects = table.add("Defects", "text", columns["defects"], optional=True)
        table.filter_by_word(defects, "Any defects", some="With a defect", none="Without defects")
    for factor, drawn in stored.conditions.items() if whole else ():
        if drawn.dtype.kind == "U":
            table.add(factor, "text", drawn, optional=True)
        else:
            table.add(factor, "number", drawn.astype(float), optional=True)
    return table.content()


def _videos(columns: dict[str, np.ndarray], media: list[dict[str, Any]]) -> np.ndarray:
    """Returns the URLs of each episode's videos, separated by spaces."""
    urls: dict[tuple[str, int], list[str]] = {}
    for item in media:
        if item["video"] and item["clip"] is not None:
            urls.setdefault((item["clip"], item["repeat"] or 0), []).append(item["url"])
    if not urls:
        return np.full(len(columns["clip"]), "")
    episodes = zip(columns["clip"].tolist(), columns["repeat"].tolist(), strict=True)
    return np.array([" ".join(urls.get(episode, ())) for episode in episodes])


def _failure_charts(columns: dict[str, np.ndarray]) -> dict[str, Any] | None:
    failed = ~columns["success"]
    if not failed.any():
        return None
    reasons, progress = columns["failure"][failed], columns["progress"][failed].clip(0, 1)
    stacks, top = [], np.zeros(_BINS, int)
    for colour, (reason, count) in zip(cycle(_COLOURS), Counter(reasons.tolist()).most_common()):
        bottom, top = top, top + np.histogram(progress[reasons == reason], _BINS, (0, 1))[0]
        bars = list(zip(bottom.tolist(), top.tolist(), strict=True))
        stacks.append({"reason": reason, "count": count, "colour": colour, "bars": bars})
    bodies = Counter(filter(None, columns["failure_body"][failed].tolist()))
    return {
        "count": len(reasons),
        "stacks": stacks,
        "tallest": int(top.max()),
        "bodies": bodies.most_common(),
        "spots": _spots(bodies),
    }


def _spots(bodies: Counter[str]) -> list[tuple[int, int, float]]:
    """Returns (x, y, relative size) of the failure marks on the robot figure, or none if a body has no place on it."""
    spots: Counter[tuple[int, int]] = Counter()
    for body, count in bodies.items():
        name = body.lower()
        x, y = next((place for word, place in _PARTS.items() if word in name), (None, 0))
        side = ("left" in name) - ("right" in name)
        if x is None or (x and not side):
            return []
        spots[side * x, y] += count
    return [(x, y, count / max(spots.values())) for (x, y), count in spots.most_common()]
