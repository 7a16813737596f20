"""Tells the files that this package wrote from a user's files of the same name, which are never replaced.

A file is recognised by how it begins. That holds for every release, and for a file that was copied or cut short.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from motion_lib.errors import InputError
from motion_lib.paths import user_path

_HEAD_BYTES = 2**16


def _json_with(key: str) -> str:
    return rf'\{{\s*"format_version":\s*\d+,.*"{key}":'


def _csv_with(*columns: str) -> str:
    """Returns a pattern for the header, which a spreadsheet may have quoted or given another delimiter."""
    return "[,;\t]".join(f'"?{column}"?' for column in columns)


# The pattern with which each of our files begins, by the end of its path.
_BEGINNINGS = {
    "summary.json": _json_with("success_rate"),
    "episodes.csv": _csv_with("clip", "repeat", "success", "failure", "steps", "steps_total"),
    "report.html": r"(?i:<!doctype html>).*protomotions-eval</title>",
    "comparison.json": _json_with("baseline"),
    "sweep.json": _json_with("checkpoints"),
    "watch.json": _json_with("settings"),
    "sim2sim.json": _json_with("success_rates"),
    "differences.csv": _csv_with("clip", "repeat", "steps_total", "success/"),
    "media/index.json": _json_with("items"),
}
# A clip list has no recognisable beginning. It is ours if one of these files, relative to its folder, is ours.
# A sweep removes a run's summary before it writes the run again, so sweep.json counts too.
_WRITTEN_WITH = {
    "failed_clips.txt": ("summary.json", "episodes.csv", "../../../sweep.json"),
    "differing_clips.txt": ("sim2sim.json", "differences.csv"),
}


def has_fixed_name(path: Path) -> bool:
    """Returns whether `is_ours` knows this file name. For a name that the user chose, call `refuse_foreign`."""
    return path.name in _WRITTEN_WITH or _beginning_of(path) is not None


def is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.name in _WRITTEN_WITH:
        return any(is_ours(path.parent / name) for name in _WRITTEN_WITH[path.name])
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).decode("utf-8-sig", "replace")
    beginning = _beginning_of(path)
    return beginning is not None and re.match(beginning, head, re.DOTALL) is not None


def check_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Refuses if the folder holds a user's file under one of these names. It skips names that are not fixed."""
    for path in filter(has_fixed_name, map(folder.joinpath, names)):
        refuse_foreign(path, is_ours)


def refuse_foreign(path: Path, recognise: Callable[[Path], bool]) -> None:
    """Raises if something is at `path`, unless it is an empty file or one for which `recognise` is true."""
    if not os.path.lexists(path):
        return
    with suppress(FileNotFoundError):
        if path.is_file() and (path.stat().st_size == 0 or recognise(path)):
            return
    if os.path.lexists(path):  # Another process may have removed a file of ours in the meantime.
        raise InputError(f"{path}: it is not a file that protomotions-eval wrote; move it, or choose another --out")


def refuse_inputs(folder: Path, names: Iterable[str], settings: Mapping[str, Any]) -> None:
    """Refuses to replace a clip list, such as `failed_clips.txt`, that `motions`, `only` or `exclude` names."""
    lists = [path for path in map(folder.joinpath, names) if path.name in _WRITTEN_WITH and path.exists()]
    for path, key in product(lists, ("motions", "only", "exclude")):
        # Unlike Path.is_file, os.path.isfile does not raise on a clip's name that is too long to be a file's.
        given = filter(os.path.isfile, map(user_path, settings.get(key) or ()))
        if any(map(path.samefile, given)):
            raise InputError(f"{path}: it is an input ({key}), and the result would replace it; choose another --out")


def _beginning_of(path: Path) -> str | None:
    return _BEGINNINGS.get(path.name) or _BEGINNINGS.get(f"{path.parent.name}/{path.name}")
