"""Results whose verdicts are given, saved by the product's own writer. They need no simulator."""

import copy
import csv
import hashlib
import json
from pathlib import Path

import numpy as np

from motion_lib.library import ClipInfo
from protomotions_eval.results.result import Effort, Episodes, MetricColumn, Result, Verdicts
from protomotions_eval.results.stored import save_result

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0" / "results"
_SUMMARY = json.loads((RELEASED / "summary.json").read_text())
_BODIES = ["torso_link", "left_ankle_roll_link", "right_ankle_roll_link", "left_rubber_hand"]


def made_up(success, *, names=None, contents=None, conditions=None, mode="nominal", seed=0, evaluator=(), **origin):
    """`success` is [clips] or [clips, repeats]. Clips of equal `contents`, by default their numbers, are the same."""
    success = np.array(success, bool).reshape(len(success), -1)
    (count, repeats), success = success.shape, success.ravel()
    names = names or [f"clip{i:06}" for i in range(count)]
    contents = range(count) if contents is None else contents
    digests = [hashlib.sha256(str(content).encode()).hexdigest() for content in contents]
    clips = [ClipInfo(name, digest, None, ()) for name, digest in zip(names, digests, strict=True)]
    rng, ids = np.random.default_rng(seed), np.repeat(np.arange(count), repeats)
    length = 100 + 37 * ids % 400
    steps = np.where(success, length, rng.integers(length))
    reasons = np.where(success, "", rng.choice(["anchor_height_error", "relative_body_pos"], len(ids)))
    fell = reasons == "anchor_height_error"
    verdicts = {
        "protomotions-g1": Verdicts(reasons, steps),
        "fall": Verdicts(np.where(fell, reasons, ""), np.where(fell, steps, length)),
    }
    means = {name: rng.uniform(0.02, 0.2, len(ids)) for name in _SUMMARY["metrics"]}
    metrics = {name: MetricColumn("m", steps, it * steps, 2 * it, it / 2) for name, it in means.items()}
    bodies = np.where(success, "", rng.choice(_BODIES, len(ids)))
    repeat = np.tile(np.arange(repeats), count)
    episodes = Episodes(
        [clips[i] for i in ids], ids, repeat, length, length, verdicts, metrics, bodies, conditions or {}
    )
    provenance = copy.deepcopy(_SUMMARY["provenance"]) | {"seed": seed} | origin
    provenance["evaluator"] |= {"mode": {"name": mode}, "seed": seed, "repeats": repeats} | dict(evaluator)
    return Result(episodes, Effort(1.0, int(steps.sum()), int(steps.sum()), 0), provenance)


def saved(folder, success, **options):
    save_result(made_up(success, **options), folder)
    return folder


def saved_sweep(folder, checkpoints, modes=("nominal", "execution"), seeds=(0, 1), errors=None, names=None):
    """`checkpoints` maps a label to its success on each clip. Outside `nominal`, low friction makes all fail."""
    for label, success in checkpoints.items():
        for mode in modes:
            for seed in seeds:
                friction = np.random.default_rng(seed).uniform(0.5, 2, len(success))
                drawn = {} if mode == "nominal" else {"friction": friction}
                own = np.array(success, bool) & ((friction > 0.9) | (not drawn))
                options = {"conditions": drawn, "mode": mode, "seed": seed, "checkpoint_sha256": label}
                saved(folder / label / mode / f"seed_{seed}", own, names=names, **options)
    (folder / "sweep.json").write_text(json.dumps({"format_version": 1, "errors": errors or {}}))
    return folder


def read_rows(folder):
    with (folder / "episodes.csv").open(newline="") as file:
        return list(csv.DictReader(file))
