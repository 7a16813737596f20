"""Helpers for reading other trainers' settings. Python tags in their YAML are read as plain data."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from motion_lib.errors import InputError
from motion_lib.yaml_files import load_yaml

Settings = dict[str, Any]

UNBOUNDED = 100
"""A bound on actions, targets or observations that is at least this large is treated as no bound."""

_MAX_BYTES = 2**20
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def read_settings(file: Path) -> Settings:
    """Reads a YAML mapping. The caller adds the file's name to errors."""
    if file.stat().st_size > _MAX_BYTES:
        raise InputError(f"settings may hold {_MAX_BYTES >> 20} MiB; give a YAML file")
    settings = load_yaml(file.read_bytes(), typed=True)
    if not isinstance(settings, dict):
        raise InputError("expected lines of the form `key: value`")
    return settings


def has_key(file: Path, key: str) -> bool:
    """Returns whether the file exists and has this key at its top level.

    The file is not parsed, because an `env.yaml` or `deploy.yaml` may belong to another tool, such as conda.
    """
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return re.search(rf"^{key}:".encode(), stream.read(_MAX_BYTES), re.MULTILINE) is not None


def finite_clip(bounds: Sequence[float] | None) -> list[float] | None:
    """Returns `[low, high]` without infinities, which a contract cannot hold, or None if it clips nothing."""
    if bounds is None:
        return None
    finite = np.clip(bounds, -_FLOAT32_MAX, _FLOAT32_MAX)
    return None if np.abs(finite).min() == _FLOAT32_MAX else finite.tolist()


@contextmanager
def known_layout(name: str) -> Iterator[None]:
    """Turns a missing key or a wrong type in another project's settings into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError, re.error) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"it is not laid out like {name} ({problem}); write a contract for --contract") from None


def refuse_if(condition: Any, setting: str) -> None:
    if condition:
        raise InputError(f"{setting} cannot be reproduced; to score without it, write a contract for --contract")


def refuse_others(settings: Settings, known: set[str], owner: str) -> None:
    """Refuses any enabled setting that is not in `known`, since the caller would ignore it."""
    for key, value in settings.items():
        refuse_if(value and key not in known, f"{key} of {owner}")
