"""Inputs for commands, from a release's stored files."""

from pathlib import Path

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0"
CLIPS = ["--motions", RELEASED / "clips.motionlib"]
SCORE = ["score", RELEASED / "last.safetensors", *CLIPS]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "tensorboard" not in path.parts}
