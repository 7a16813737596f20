"""Packs libraries of two sizes, cut from real clips and saved as CSV, and times packing, opening and reading them.

Each figure comes from a fresh process and includes its imports. Memory is that of the largest process.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import protomotions_eval as pe
from protomotions_eval.workflows.bench import cut_windows

_OPEN = "import sys, protomotions_eval as pe; pe.load_motions(sys.argv[1])"
_READ = f"{_OPEN}.qpos"  # The frames are read and checked when they are first used.


def measure(*arguments: str | Path) -> tuple[float, float]:
    """The seconds and the peak megabytes of one Python process."""
    # A child inherits the peak of the process that starts it, so a small one stands in between.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    started = time.perf_counter()
    kilobytes = subprocess.check_output([sys.executable, "-c", launcher, sys.executable, *arguments])
    return time.perf_counter() - started, int(kilobytes) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("motions", nargs="+")
    parser.add_argument("--fps", type=float, required=True, help="of the given clips, and of the CSV files")
    parser.add_argument("--clips", type=int, nargs="+", default=[1000, 10_000])
    arguments = parser.parse_args()

    real = pe.load_motions(arguments.motions, fps=arguments.fps, control_fps=arguments.fps)
    lengths = (np.random.default_rng(0).uniform(2, 6, max(arguments.clips)) * arguments.fps).astype(int)
    windows = cut_windows(real, max(arguments.clips), lengths, seed=0)
    print(f"{os.cpu_count()} cores\n")
    print("| Clips | Frames | Pack, s | Pack, MB | File, MB | Open, s | Open, MB | Open and read, s |")
    print("|---" * 8 + "|")
    for count in arguments.clips:
        with tempfile.TemporaryDirectory() as folder:
            for index, clip in enumerate(windows[:count]):
                np.savetxt(Path(folder, f"{index}.csv"), clip.qpos, "%.6f", ",")
            file = Path(folder, "all.motionlib")
            flags = ["--fps", str(arguments.fps), "--quat-order", "wxyz", "--out", str(file)]
            pack_seconds, pack_memory = measure("-m", "protomotions_eval", "pack", folder, *flags)
            open_seconds, open_memory = measure("-c", _OPEN, file)
            read_seconds, _ = measure("-c", _READ, file)
            library = pe.load_motions(file)
            print(
                f"| {len(library):,} | {len(library.qpos):,} | {pack_seconds:.1f} | {pack_memory:,.0f} | "
                f"{file.stat().st_size / 1e6:,.0f} | {open_seconds:.2f} | {open_memory:,.0f} | {read_seconds:.2f} |"
            )


if __name__ == "__main__":
    main()
