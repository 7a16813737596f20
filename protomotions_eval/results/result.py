"""The episodes of one evaluation, and their summary."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from motion_lib.library import ClipInfo
from protomotions_eval.results.provenance import Provenance, StoredMode
from protomotions_eval.results.statistics import estimate

FORMAT_VERSION = 2
NON_FINITE_REASON = "non_finite"
VERDICT_COLUMNS = ("clip", "repeat", "success", "failure", "steps", "steps_total", "capped", "progress", "defects")
CLOSING_COLUMNS = ("clip_sha256", "failure_body")
CONDITION_PREFIX = "condition/"


@dataclass(frozen=True)
class Verdicts:
    """The outcome of every episode under one rule. Arrays are [episodes]."""

    failure: np.ndarray
    """The metric that exceeded its limit, `non_finite`, a task's `timeout`, or the empty string for a success."""
    steps: np.ndarray
    """The control steps before the rule failed."""

    @property
    def success(self) -> np.ndarray:
        return self.failure == ""


@dataclass(frozen=True)
class MetricColumn:
    """One metric's accumulators. Arrays are [episodes]."""

    unit: str
    counts: np.ndarray
    sums: np.ndarray
    maxima: np.ndarray
    minima: np.ndarray

    @property
    def means(self) -> np.ndarray:
        """Each episode's mean. It is NaN for an episode that ended before the metric had a value."""
        return np.divide(self.sums, self.counts, out=np.full_like(self.sums, np.nan), where=self.counts > 0)

    def summary(self, success: np.ndarray) -> dict[str, Any]:
        counted = self.counts > 0
        return {
            "unit": self.unit,
            "mean": float(self.means[counted].mean()) if counted.any() else None,
            "max": float(self.maxima[counted].max()) if counted.any() else None,
            "min": float(self.minima[counted].min()) if counted.any() else None,
            "pooled": self._pooled(counted),
            "pooled_success": self._pooled(counted & success),
            "episodes": int(counted.sum()),
        }

    def _pooled(self, chosen: np.ndarray) -> float | None:
        return float(self.sums[chosen].sum() / self.counts[chosen].sum()) if chosen.any() else None


@dataclass(frozen=True)
class Episodes:
    """One entry per episode, ordered by clip name and repeat."""

    clips: list[ClipInfo]
    motion_ids: np.ndarray
    repeats: np.ndarray
    clip_steps: np.ndarray
    frame_limits: np.ndarray
    """The most steps that each episode may take: `clip_steps`, or the cap if that is lower."""
    verdicts: dict[str, Verdicts]
    """The verdicts by rule, the primary rule first."""
    metrics: dict[str, MetricColumn]
    failure_bodies: np.ndarray
    """The body at which the primary rule failed, or the empty string."""
    conditions: dict[str, np.ndarray]
    """What each episode drew, by factor. Empty in a mode that varies nothing."""
    goal_progress: np.ndarray | None = None
    """In a task, the share of the way to the goal that each episode covered."""

    @property
    def primary(self) -> Verdicts:
        return next(iter(self.verdicts.values()))

    @property
    def capped(self) -> np.ndarray:
        return self.frame_limits < self.clip_steps

    @property
    def ended_by_cap(self) -> np.ndarray:
        """The episodes that had neither failed nor, in a task, reached their goal when the cap ended them."""
        reached_goal = self.primary.success & (self.goal_progress is not None)
        return self.capped & (self.primary.steps == self.frame_limits) & ~reached_goal

    def progress(self, verdicts: Verdicts) -> np.ndarray:
        """Returns how far each episode got, from 0 to 1. A success has 1."""
        return verdicts.steps / self.frame_limits if self.goal_progress is None else self.goal_progress

    def columns(self) -> dict[str, np.ndarray]:
        """Returns the table of `episodes.csv`, in a form that `pandas.DataFrame` accepts."""
        primary, names = self.primary, np.array([clip.name for clip in self.clips])
        verdict = (primary.success, primary.failure, primary.steps, self.clip_steps, self.capped)
        defects = np.array([" ".join(defect.kind for defect in clip.defects) for clip in self.clips])
        values = (names, self.repeats, *verdict, self.progress(primary), defects)
        columns = dict(zip(VERDICT_COLUMNS, values, strict=True))
        columns |= {name: metric.means for name, metric in self.metrics.items()}
        for rule, verdicts in list(self.verdicts.items())[1:]:
            columns |= {f"{field}/{rule}": getattr(verdicts, field) for field in ("success", "failure", "steps")}
        closing = (np.array([clip.digest for clip in self.clips]), self.failure_bodies)
        columns |= dict(zip(CLOSING_COLUMNS, closing, strict=True))
        return columns | {CONDITION_PREFIX + factor: drawn for factor, drawn in self.conditions.items()}


@dataclass(frozen=True)
class Effort:
    seconds: float
    scored_steps: int
    """Env-steps of envs that held a job."""
    simulated_steps: int
    """Env-steps of all envs, including the background ones."""
    episodes_redone: int
    """Episodes that overflowed the simulator's buffers and were started again in larger ones."""
    policy_seconds: float = 0.0
    """The time spent waiting for a task's camera policy, which `seconds` does not include."""


@dataclass(frozen=True)
class Result:
    """One evaluation: each episode's verdicts and metrics, the time and steps that it took, and how it was made."""

    episodes: Episodes
    effort: Effort
    provenance: Provenance

    @property
    def success_rate(self) -> float:
        """The share of episodes that succeeded under the primary rule."""
        return float(self.episodes.primary.success.mean())

    @property
    def num_evaluated(self) -> int:
        """The number of episodes."""
        return len(self.episodes.clips)

    @property
    def failed_clips(self) -> list[ClipInfo]:
        """The clips of which an episode failed the primary rule."""
        return list(dict.fromkeys(self.episodes.clips[i] for i in np.flatnonzero(~self.episodes.primary.success)))

    @property
    def fragile_clips(self) -> dict[ClipInfo, float]:
        """The clips of which some episodes pass the primary rule and some fail it, with the share that passes."""
        episodes = self.episodes
        _, first, clips = np.unique(episodes.motion_ids, return_index=True, return_inverse=True)
        rates = np.bincount(clips, episodes.primary.success) / np.bincount(clips)
        return {episodes.clips[first[i]]: float(rates[i]) for i in np.flatnonzero((rates > 0) & (rates < 1))}

    def summary(self) -> dict[str, Any]:
        """Returns the content of `summary.json`."""
        episodes = self.episodes
        motion_ids, clips = np.unique(episodes.motion_ids, return_inverse=True)
        exact = is_exact(self.provenance, episodes.repeats)
        estimates = {name: estimate(verdicts.success, clips, exact) for name, verdicts in episodes.verdicts.items()}
        rules = {
            name: {
                "success_rate": float(verdicts.success.mean()),
                "success_interval_95": estimates[name].interval,
                "other_clips_interval_95": estimates[name].other_clips_interval,
                "num_succeeded": int(verdicts.success.sum()),
                "progress": float(episodes.progress(verdicts).mean()),
                "failures": dict(Counter(verdicts.failure[~verdicts.success].tolist()).most_common()),
            }
            for name, verdicts in episodes.verdicts.items()
        }
        rule = next(iter(rules))
        defects = {clip.name: dict(clip.defects) for clip in episodes.clips if clip.defects}
        return {
            "format_version": FORMAT_VERSION,
            "rule": rule,
            "mode": self.provenance["evaluator"]["mode"]["name"],
            **rules[rule],
            "num_evaluated": self.num_evaluated,
            "num_clips": len(motion_ids),
            "episodes_differ": estimates[rule].episodes_differ,
            "max_steps": self.provenance["evaluator"]["max_steps"],
            "num_capped": int(episodes.ended_by_cap.sum()),
            "num_defective": len(defects),
            "num_defective_failed": sum(bool(clip.defects) for clip in self.failed_clips),
            "rules": rules,
            "metrics": {name: metric.summary(episodes.primary.success) for name, metric in episodes.metrics.items()},
            "duplicates": {clip.name: list(clip.aliases) for clip in episodes.clips if clip.aliases},
            "defects": defects,
            "fragile": {clip.name: rate for clip, rate in self.fragile_clips.items()},
            "effort": asdict(self.effort),
            "provenance": self.provenance,
        }


def is_exact(provenance: Provenance, repeats: np.ndarray) -> np.ndarray:
    """Returns, for a run's episodes with these repeat numbers, whether nothing in each is drawn at random."""
    evaluator = provenance["evaluator"]
    if provenance.get("policy_noise") or _draws_at_random(evaluator["mode"]):
        return np.zeros(len(repeats), bool)
    return (repeats == 0) | (not evaluator.get("start_nudge"))


def _draws_at_random(mode: StoredMode) -> bool:
    ranges = {name: bounds for name, bounds in mode.items() if isinstance(bounds, list) and name != "noise_scale"}
    sizes = [ranges[name][-1] for name in ("start_joint_pos", "start_velocity", "push_velocity") if name in ranges]
    noisy = any(mode.get("sensor_noise", {}).values()) and any(mode.get("noise_scale", [1]))
    return bool(noisy or mode.get("com_shift") or any(sizes) or any(it[:1] != it[1:] for it in ranges.values()))
