"""A result as scalars for a logger, under ProtoMotions' tag names."""

import math
from typing import Any

import numpy as np

from protomotions_eval.results.result import Result


def scalars(result: Result, prefix: str = "eval") -> dict[str, float]:
    summary = result.summary()
    metrics, episodes = summary["metrics"], summary["num_evaluated"]
    tags: dict[str, Any] = {key: summary[key] for key in ("success_rate", "num_evaluated", "progress")}
    tags |= {f"success_rate/{name}": rule["success_rate"] for name, rule in list(summary["rules"].items())[1:]}
    tags |= {f"{name}/{key}": metric[key] for name, metric in metrics.items() for key in ("mean", "max", "min")}
    for reason in (*result.provenance["evaluator"]["criteria"][0]["limits"], "non_finite"):
        tags[f"{reason}/failure_rate"] = summary["failures"].get(reason, 0) / episodes
    jerks = (name for name in ("normalized_jerk", "high_jerk_frame_percentage") if name in metrics)
    tags |= {f"{name}_mean": metrics[name]["mean"] for name in jerks}
    if all(metrics.get(name, {}).get("episodes") for name in ("action_delta_mean", "action_delta_max")):
        for name in ("action_delta_mean", "action_delta_max"):
            tags |= {f"{name}_rad": metrics[name]["mean"], f"{name}_deg": math.degrees(metrics[name]["mean"])}
        tags["action_rate_mean_rad_s"] = tags["action_delta_mean_rad"] * result.provenance["contract"]["control_fps"]
    return {f"{prefix}/{tag}": value for tag, value in tags.items() if value is not None}


def sampling_scalars(weights: np.ndarray) -> dict[str, float]:
    """Describes the clips' sampling weights. The entropy is 1 for uniform sampling and 0 if one clip has all weight."""
    chances = weights[weights > 0] / weights.sum()
    entropy = -(chances * np.log(chances)).sum() / np.log(len(weights)) if len(weights) > 1 else 1.0
    return {"sampling/entropy": float(entropy), "sampling/top1_prob": float(chances.max())}


def worst_clips(result: Result, count: int = 10) -> str:
    """Lists the episodes with the least progress, as a Markdown code block so that names stay plain text."""
    columns = result.episodes.columns()
    errors = np.nan_to_num(columns.get("local_pos_error", np.zeros(result.num_evaluated)))
    worst = np.lexsort((-errors, columns["progress"]))[:count]
    names = (" ".join(name.splitlines()) for name in columns["clip"][worst])
    return "\n".join(
        f"    {columns['progress'][i]:4.0%}  {columns['failure'][i] or 'success':25}  {name}"
        for i, name in zip(worst, names, strict=True)
    )
