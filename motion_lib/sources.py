"""From paths to the files that they stand for: folders, globs and lists."""

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from motion_lib import lists, packed
from motion_lib.errors import InputError, blamed_on
from motion_lib.options import Source, Stated
from motion_lib.paths import user_path
from motion_lib.selection import Names

# A policy's embedded clip, and a list, are read only when they are asked for.
_FOUND_IN_FOLDERS = (".csv", ".npz", ".pkl", ".motion", ".pt", packed.SUFFIX)
_SONIC_TABLES = {
    "joint_pos.csv",
    "joint_vel.csv",
    "body_pos.csv",
    "body_quat.csv",
    "body_lin_vel.csv",
    "body_ang_vel.csv",
}
_MAX_LIST_DEPTH = 4
LEROBOT_INFO = Path("meta", "info.json")

Paths = str | Path | Iterable[str | Path]


def find_sources(paths: Paths, defaults: Stated) -> tuple[list[Source], list[str]]:
    """Each source once, in path order, and what is wrong with the paths that lead to none."""
    problems: list[str] = []
    paths = [paths] if isinstance(paths, str | Path) else paths
    found = (it for path in paths for it in _expand(Source(user_path(path), defaults=defaults), problems))
    sources = {replace(source, path=Path(os.path.abspath(source.path))) for source in found}  # noqa: PTH100
    return sorted(sources, key=lambda it: (it.path, not it.is_named, repr(it.entry), repr(it.defaults))), problems


def names_from(given: Iterable[str]) -> Names:
    """Names and shell patterns. The path of a list stands for the names of its clips."""
    exact, patterns = set(), []
    for item in given:
        if Path(item).suffix.lower() in lists.SUFFIXES:
            with blamed_on(item):
                entries = lists.read_list(user_path(item)).entries
            exact |= {entry.name or entry.clip or clip_name(path) for path, entry in entries}
        elif glob.has_magic(item):
            patterns.append(item)
        else:
            exact.add(item)
    return Names(frozenset(exact), tuple(patterns))


def clip_name(path: Path) -> str:
    """A file's stem, or the whole name of a folder."""
    return path.stem if path.suffix.lower() in (*_FOUND_IN_FOLDERS, ".onnx") else path.name


def is_lerobot_dataset(path: Path) -> bool:
    return (path / LEROBOT_INFO).is_file() and any(path.glob("data/chunk-*"))


def _expand(source: Source, problems: list[str], depth: int = 0) -> list[Source]:
    try:
        with blamed_on(source.path):
            if source.path.is_dir():
                return [source] if is_lerobot_dataset(source.path) else _in_folder(source)
            if not source.path.exists():
                return [it for match in _matches(source) for it in _expand(match, problems, depth)]
            if source.path.suffix.lower() in lists.SUFFIXES:
                return [it for listed in _listed(source, depth) for it in _expand(listed, problems, depth + 1)]
            return [replace(source, path=_whole_clip(source.path))]
    except InputError as error:
        problems.append(str(error))
        return []


def _in_folder(source: Source) -> list[Source]:
    # Unlike Path.rglob, glob follows linked folders and passes over hidden files, such as macOS's "._" ones.
    found = (source.path / name for name in glob.iglob("**", root_dir=source.path, recursive=True))  # noqa: PTH207
    paths = {_whole_clip(path) for path in found if _may_be_clip(path)}
    if not paths and source.is_named:
        kinds = f"{', '.join(_FOUND_IN_FOLDERS)} files, SONIC folders or LeRobot datasets"
        raise InputError(f"this folder has no clips; expected {kinds}")
    return [replace(source, path=path, is_named=False) for path in paths]


def _matches(source: Source) -> list[Source]:
    paths = [Path(match) for match in glob.iglob(str(source.path), recursive=True)]  # noqa: PTH207
    is_asked_for = source.path.suffix.lower() in (*lists.SUFFIXES, ".onnx")
    paths = [path for path in paths if path.exists() and (is_asked_for or path.is_dir() or _may_be_clip(path))]
    if not paths:
        raise InputError("no such file or folder, and no clip matches it as a pattern; check the path")
    return [replace(source, path=path, is_named=False) for path in paths]


def _listed(source: Source, depth: int) -> Iterator[Source]:
    if depth == _MAX_LIST_DEPTH:
        raise InputError(f"lists may name lists only {_MAX_LIST_DEPTH} deep; does this one name itself?")
    defaults, entries = lists.read_list(source.path)
    for path, entry in entries:
        if entry.weight is not None and source.entry.weight is not None:
            entry = entry.model_copy(update={"weight": entry.weight * source.entry.weight})
        yield Source(path, entry.over(source.entry), defaults.over(source.defaults))


def _may_be_clip(path: Path) -> bool:
    is_result = path.name == "episodes.csv" and path.with_name("summary.json").exists()
    is_run_config = path.parent.name == "params" and path.name in ("env.pkl", "agent.pkl")
    is_clip_file = path.suffix.lower() in _FOUND_IN_FOLDERS and not (is_result or is_run_config or path.is_dir())
    return is_clip_file or _is_lerobot_info(path)


def _whole_clip(path: Path) -> Path:
    """One of SONIC's tables stands for its folder, and so does a LeRobot dataset's description."""
    if _is_lerobot_info(path):
        return path.parents[1]
    return path.parent if path.name in _SONIC_TABLES else path


def _is_lerobot_info(path: Path) -> bool:
    return path.parts[-2:] == LEROBOT_INFO.parts and is_lerobot_dataset(path.parents[1])
