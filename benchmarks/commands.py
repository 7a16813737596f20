"""Times each command from its start to its exit, in a new process, as users run it."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER


def commands(policy: str, clips: list[str], one_clip: list[str], name: str) -> dict[str, list[str]]:
    """Later ones use what earlier ones wrote."""
    tracker, packed = str(SHIPPED_TRACKER), ["--motions", "all.motionlib"]
    config = str(Path(__file__).parents[1] / "configs/train.yaml")
    return {
        "--help": ["--help"],
        "inspect": ["inspect", *clips],
        "pack": ["pack", *clips, "--out", "all.motionlib"],
        "export": ["export", tracker, "--out", "run/model_1.onnx"],
        "score, one step": ["score", policy, "--motions", *clips, "--max-steps", "1", "--out", "step"],
        "score, one clip": ["score", policy, "--motions", *one_clip, "--out", "one"],
        "score, all clips": ["score", policy, *packed, "--out", "all"],
        "sweep, two checkpoints on one clip": ["sweep", policy, tracker, "--motions", *one_clip, "--out", "sweep"],
        "compare": ["compare", "sweep", "--out", "compared"],
        "watch, one checkpoint and clip": ["watch", "run", "--once", "--motions", *one_clip],
        "sim2sim, one clip": ["sim2sim", policy, "--motions", *one_clip, "--out", "sims"],
        "replay, 8 s of video": ["replay", "one", name],
        "task, 16 episodes and their media": [
            "task",
            "touch",
            "--policy",
            "expert",
            "--episodes",
            "16",
            "--out",
            "task",
        ],
        "train, one epoch": ["train", config, "--motions", *one_clip, "--set", "epochs=1", "--out", "trained"],
        "demo": ["demo", "--out", "demo"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", type=Path)
    parser.add_argument("clips", type=Path, help="a folder of clips; the first by name is the one clip")
    parser.add_argument("--fps", required=True)
    parser.add_argument("--only", nargs="+", default=[""], metavar="START", help="the rows that start with these words")
    parser.add_argument("--cold", action="store_true", help="give each command an empty cache of compiled kernels")
    arguments = parser.parse_args()

    first, fps = min(arguments.clips.absolute().iterdir()), ["--fps", arguments.fps]
    rows = commands(str(arguments.policy.absolute()), [str(first.parent), *fps], [str(first), *fps], first.stem)
    print("| Command | Seconds |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, words in rows.items():
            if name.startswith(tuple(arguments.only)):
                cache = {"WARP_CACHE_PATH": tempfile.mkdtemp(dir=folder)} if arguments.cold else {}
                command, started = [sys.executable, "-m", "protomotions_eval", *words], time.perf_counter()
                subprocess.run(command, cwd=folder, env=os.environ | cache, stdout=subprocess.DEVNULL, check=True)
                print(f"| `{name}` | {time.perf_counter() - started:.2f} |", flush=True)


if __name__ == "__main__":
    main()
