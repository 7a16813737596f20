"""Trains the shipped tracker on G1 Moves and the demo clips, and scores it on whole clips, seen and held out.

Clips are cut into ten-second windows and mirrored, so that an evaluation is short and reweighting is fine-grained.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import protomotions_eval as pe
from agents.config import TrainConfig
from agents.trainer import LAST, train
from motion_lib.demo import IMPOSSIBLE, demo_clips
from protomotions_eval.policies.checkpoint import Checkpoint

WINDOW_STEPS = 500
HELD_OUT_EVERY = 5


def windows(clip: pe.Clip) -> list[pe.Clip]:
    steps = len(clip.qpos) - 1
    starts = np.linspace(0, max(steps - WINDOW_STEPS, 0), -(-steps // WINDOW_STEPS)).astype(int)
    return [clip.window(start, WINDOW_STEPS + 1) for start in starts]


def mirrored(clip: pe.Clip) -> pe.Clip:
    """Reflects a clip in the xz plane."""
    joints = pe.g1().joint_names
    twins = [name.replace("left", "right") if "left" in name else name.replace("right", "left") for name in joints]
    columns = [*range(7), *(7 + joints.index(name) for name in twins)]
    signs = [1, -1, 1, 1, -1, 1, -1, *(-1 if "roll" in name or "yaw" in name else 1 for name in joints)]
    return replace(clip, name=f"{clip.name}/mirrored", qpos=clip.qpos[:, columns] * signs)


def split(motions: str) -> dict[str, list[pe.Clip]]:
    library = pe.load_motions(motions, fps=60)
    clips = [library.clip(i) for i in range(len(library))]
    held_out = clips[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
    demo = [clip for clip in demo_clips(pe.g1()) if clip.name != IMPOSSIBLE]
    return {"training": [clip for clip in clips if clip not in held_out], "held_out": held_out, "demo": demo}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("motions", help="the folder of G1 Moves' CSV files")
    parser.add_argument("out", type=Path)
    parser.add_argument("--epochs", type=int, default=1100)
    parser.add_argument("--no-reweighting", action="store_true")
    parser.add_argument("--compare-with", help="another tracker to score on the same clips")
    arguments = parser.parse_args()

    sets = split(arguments.motions)
    pieces = [window for clip in sets["training"] for window in windows(clip)] + sets["demo"]
    overrides = {"epochs": arguments.epochs} | ({"evaluator.reweighting": None} if arguments.no_reweighting else {})
    config = TrainConfig.load(Path(__file__).parents[1] / "configs/shipped-tracker.yaml", overrides)
    started = time.perf_counter()
    trainer = train(config, arguments.out, pe.MotionLib([*pieces, *map(mirrored, pieces)], 50.0))
    figures = {"env_steps": trainer.counters.env_steps, "seconds": time.perf_counter() - started}

    # What ships is the model alone, without the optimiser and the episodes.
    last = Checkpoint.read(arguments.out / LAST)
    model = {name: tensor for name, tensor in last.tensors.items() if name.startswith("model.")}
    (arguments.out / "tracker.safetensors").write_bytes(replace(last, tensors=model).to_bytes())

    for policy in filter(None, [arguments.out / LAST, arguments.compare_with]):
        episodes = pe.score(policy, [clip for clips in sets.values() for clip in clips], criteria="fall").episodes
        finished = {clip.name for clip, ok in zip(episodes.clips, episodes.primary.success, strict=True) if ok}
        counts = {name: f"{sum(clip.name in finished for clip in clips)}/{len(clips)}" for name, clips in sets.items()}
        figures[Path(policy).name] = counts
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
