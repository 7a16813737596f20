"""Paths as users type them."""

import os
from pathlib import Path


def user_path(path: str | Path) -> Path:
    """With `~` as the home folder. Unlike `Path.expanduser`, it takes a name such as `~old.csv` for a file's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
