"""Clip readers, one module per format.

Each has `read(path, options) -> list[Recording]`, which returns what the file holds and raises `InputError` without
the path. `motion_lib.conventions` then infers the conventions and checks the values, in the same way for every format.
"""

from pathlib import Path

LEROBOT_INFO = Path("meta", "info.json")


def is_lerobot_dataset(path: Path) -> bool:
    return (path / LEROBOT_INFO).is_file() and any(path.glob("data/chunk-*"))
