"""Prints how long each run of a finished sweep took from the end of the previous batch to its first steps."""

import argparse
from pathlib import Path

from protomotions_eval.results.stored import load_summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path)
    folder = parser.parse_args().sweep

    print("| Run | Device | Runs in its batch | Start (s) | Batch (s) |\n|---|---|---|---|---|")
    for file in sorted(folder.glob("*/*/seed_*/summary.json"), key=lambda file: file.stat().st_mtime_ns):
        summary = load_summary(file.parent)
        device, note = (summary["provenance"][key] for key in ("device", "sweep"))
        times = f"{note['start_seconds']:.2f} | {summary['effort']['seconds']:.1f}"
        print(f"| {file.parent.relative_to(folder)} | {device} | {note['runs_in_batch']} | {times} |")


if __name__ == "__main__":
    main()
