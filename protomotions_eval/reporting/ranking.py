"""Checkpoints in order of success, and how far the differences between them can be trusted."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from motion_lib.errors import InputError
from protomotions_eval.reporting.checkpoints import Checkpoint, Pooled, check_settings, load_checkpoint, settings_of
from protomotions_eval.reporting.sensitivity import sensitivity
from protomotions_eval.results.statistics import bonferroni, estimate

FORMAT_VERSION = 2
CONFIDENCE = 0.95
_ORIGIN_KEYS = ("checkpoint", "checkpoint_sha256", "engine", "device", "commit", "repeatable")
_ALL_PAIRS_UP_TO = 12  # With more checkpoints than this, only pairs with the best or the baseline are listed.


@dataclass(frozen=True)
class ClipRates:
    """One mode's clips. Arrays are [clips]."""

    names: np.ndarray
    """The names that the first checkpoint's results give them."""
    rates: dict[str, np.ndarray]
    """By checkpoint, the share of each clip's episodes that succeeded."""


@dataclass(frozen=True)
class Comparison:
    """What `compare` found: each mode's ranking, the paired differences with their intervals, and the gate."""

    summary: dict[str, Any]
    """The content of `comparison.json`."""
    clips: dict[str, ClipRates]
    """By mode, each checkpoint's success rate on each clip."""

    @property
    def regressions(self) -> list[str]:
        """A sentence for each way in which the gate failed. Empty without a gate."""
        return self.summary.get("gate", {}).get("regressions", [])


class _ModeRanking:
    """Gathers one mode's checkpoints. It keeps only the verdicts of each, so that their rows can be freed."""

    def __init__(self, label: str, pooled: Pooled, rule: str | None) -> None:
        self._label, self._rule, self._seeds = label, rule, list(pooled.runs)
        self._settings, self._clip_sets = settings_of(pooled.first, rule), _clip_sets(pooled)
        names, places = pooled.clips()
        self._places = places[_pairing_order(pooled, places)]
        self._success: dict[str, np.ndarray] = {}
        self._exact: dict[str, np.ndarray] = {}
        self.clips, self._entries = ClipRates(names, {}), list[dict[str, Any]]()

    def check(self, label: str, pooled: Pooled, allow: Collection[str]) -> list[str]:
        ours, theirs = {**self._settings, "seeds": self._seeds}, settings_of(pooled.first, self._rule)
        allowed = check_settings((self._label, label), ours, theirs | {"seeds": list(pooled.runs)}, allow)
        for a, b in zip(self._clip_sets, _clip_sets(pooled), strict=True):
            if a.keys() != b.keys():
                sides = (self._label, [a[it] for it in a if it not in b]), (label, [b[it] for it in b if it not in a])
                extra = (f"{len(names):,} only in {side}, such as {names[0]!r}" for side, names in sides if names)
                raise InputError(f"the clips differ in content: {', and '.join(extra)}; score both on the same clips")
        return allowed

    def add(self, label: str, pooled: Pooled, analyses: int) -> None:
        places, success = pooled.clips()[1], pooled.verdicts("success")
        order, own = _pairing_order(pooled, places), pooled.success()
        self._success[label], self._exact[label] = success[order], pooled.exact()[order]
        self.clips.rates[label] = own.by_clip
        entry = {
            "label": label,
            "success_rate": own.mean,
            "success_interval_95": own.interval,
            "other_clips_interval_95": own.other_clips_interval,
            "episodes_differ": own.episodes_differ,
            "num_fragile": int(((own.by_clip > 0) & (own.by_clip < 1)).sum()),
            "progress": float(np.mean([run.summary["rules"][pooled.rule]["progress"] for run in pooled.runs.values()])),
            "failures": dict(Counter(pooled.verdicts("failure")[~success].tolist()).most_common()),
            "folders": {str(seed): str(run.folder) for seed, run in pooled.runs.items()},
            "sensitivity": sensitivity(success, places, pooled.conditions(), bonferroni(CONFIDENCE, analyses)),
        }
        self._entries.append(entry)

    def summary(self, baseline: str, confidence: float) -> dict[str, Any]:
        entries = sorted(self._entries, key=lambda entry: (-entry["success_rate"], -entry["progress"]))
        rates, labels = [entry["success_rate"] for entry in entries], [entry["label"] for entry in entries]
        others = [label for label in labels if label != baseline]
        pairs = [(label, baseline) for label in others]
        if len(labels) <= _ALL_PAIRS_UP_TO:
            pairs += [(lower, higher) for higher, lower in combinations(others, 2)]
        elif labels[0] != baseline:
            pairs += [(label, labels[0]) for label in others[1:]]
        return {
            "seeds": self._seeds,
            "num_clips": len(self.clips.names),
            "num_episodes": len(self._places),
            "settings": self._settings,
            "ranking": [{"rank": rates.index(entry["success_rate"]) + 1} | entry for entry in entries],
            "pairs": [self._pair(*pair, confidence, name_clips=pair[1] == baseline) for pair in pairs],
        }

    def _pair(self, label: str, against: str, confidence: float, name_clips: bool) -> dict[str, Any]:
        differences = self._success[label].astype(float) - self._success[against]
        change = estimate(differences, self._places, self._exact[label] & self._exact[against], -1, confidence)
        moved = {"gained": change.by_clip > 0, "lost": change.by_clip < 0}
        return {
            "label": label,
            "against": against,
            "difference": round(change.mean, 12) + 0.0,  # Gains and losses that cancel give a plain 0.
            "interval": change.interval,
            "verdict": _verdict(change.interval, change.by_clip),
            "episodes_differ": change.episodes_differ,
            "other_clips_interval": change.other_clips_interval,
            "other_clips_verdict": _verdict(change.other_clips_interval, change.by_clip),
            **{f"num_{way}": int(chosen.sum()) for way, chosen in moved.items()},
            **{way: sorted(self.clips.names[chosen].tolist()) for way, chosen in moved.items() if name_clips},
        }


def rank(
    checkpoints: Sequence[Checkpoint],
    *,
    baseline: str | None = None,
    rule: str | None = None,
    allow: Collection[str] = (),
    refuse: bool = True,
) -> Comparison:
    """Ranks each mode. Without `refuse`, a checkpoint that cannot be read or compared is listed among the errors."""
    errors = {it.label: it.error for it in checkpoints if it.error is not None}
    usable = [it for it in checkpoints if it.error is None]
    modes: dict[str, _ModeRanking] = {}
    origins: dict[str, dict[str, Any]] = {}
    allowed: list[str] = []
    for checkpoint in usable:
        label = checkpoint.label
        try:
            pools = load_checkpoint(checkpoint, rule)
            modes = modes or {name: _ModeRanking(label, pooled, rule) for name, pooled in pools.items()}
            names = next(iter(origins), label), label
            check_settings(names, {"mode": ", ".join(modes)}, {"mode": ", ".join(pools)}, None)
            allowed += [note for name, mode in modes.items() for note in mode.check(label, pools[name], allow)]
        except InputError as error:
            if refuse:
                raise
            errors[label] = str(error)
            continue
        analyses = len(usable) * sum(name != "nominal" for name in modes)
        for name, mode in modes.items():
            mode.add(label, pools[name], analyses)
        origin = next(iter(pools.values())).first.provenance
        origins[label] = {key: origin.get(key) for key in _ORIGIN_KEYS}
        origins[label] |= {"action_ema": origin["evaluator"].get("action_ema"), "task": origin.get("task")}

    if baseline is not None and baseline not in origins:
        problem = f"has no results ({errors[baseline]})" if baseline in errors else "is not among the checkpoints"
        raise InputError(f"the baseline {baseline!r} {problem}; choose from {', '.join(origins)}")
    baseline = baseline or next(iter(origins), "")
    # Picking the best checkpoint compares every pair, so the correction counts unlisted pairs too.
    comparisons = len(modes) * len(origins) * (len(origins) - 1) // 2
    summary = {
        "format_version": FORMAT_VERSION,
        "confidence": CONFIDENCE,
        "comparisons": comparisons,
        "baseline": baseline or None,
        "checkpoints": origins,
        "errors": errors,
        "allowed_differences": list(dict.fromkeys(allowed)),
        "modes": {name: mode.summary(baseline, bonferroni(CONFIDENCE, comparisons)) for name, mode in modes.items()},
    }
    return Comparison(summary, {name: mode.clips for name, mode in modes.items()})


def paired(mode: dict[str, Any], label: str, against: str) -> dict[str, Any] | None:
    """Returns the difference of `label` from `against` in a mode's summary, or None if that pair is not listed."""
    for pair in mode["pairs"]:
        if (pair["label"], pair["against"]) == (label, against):
            return pair
        if (pair["label"], pair["against"]) == (against, label):
            intervals, verdicts = ("interval", "other_clips_interval"), ("verdict", "other_clips_verdict")
            return {
                "label": label,
                "against": against,
                "difference": 0.0 - pair["difference"],
                **{key: pair[key] and [-bound for bound in reversed(pair[key])] for key in intervals},
                **{key: {"better": "worse", "worse": "better"}.get(pair[key], pair[key]) for key in verdicts},
                "episodes_differ": pair["episodes_differ"],
                "num_gained": pair["num_lost"],
                "num_lost": pair["num_gained"],
            }
    return None


def _clip_sets(pooled: Pooled) -> list[dict[str, str]]:
    """Returns, for each seed, the clips' names by hash."""
    tables = (run.columns for run in pooled.runs.values())
    return [dict(zip(it["clip_sha256"].tolist(), it["clip"].tolist(), strict=True)) for it in tables]


def _pairing_order(pooled: Pooled, places: np.ndarray) -> np.ndarray:
    """Sorts episodes by clip content, repeat and seed, so that those of two checkpoints line up."""
    return np.lexsort((pooled.column("repeat"), places))  # The sort is stable, and the seeds are in order already.


def _verdict(interval: list[float] | None, changes_by_clip: np.ndarray) -> str | None:
    if interval is None:
        return None
    low, high = interval
    return "better" if low > 0 else "worse" if high < 0 else "unclear" if changes_by_clip.any() else "same"
