"""Expands folders, glob patterns and lists into the clip files that they stand for."""

import glob
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from motion_lib import PACKED_SUFFIX, lists, packed
from motion_lib.errors import InputError, error_context
from motion_lib.formats import LEROBOT_INFO, is_lerobot_dataset
from motion_lib.options import Names, ReadSettings, Source
from motion_lib.paths import matching, user_path, walk

# ONNX files and lists are read only when they are named.
_FOUND_IN_FOLDERS = (".csv", ".npz", ".pkl", ".motion", ".pt", PACKED_SUFFIX)
_SONIC_TABLES = ("joint_pos.csv", "joint_vel.csv", *(f"body_{it}.csv" for it in ("pos", "quat", "lin_vel", "ang_vel")))
# The CSV files that commands write. Each is recognised by the JSON file beside it.
_RESULT_TABLES = {"episodes.csv": "summary.json", "differences.csv": "sim2sim.json"}
_MAX_LIST_DEPTH = 4

Paths = str | Path | Iterable[str | Path]


def find_sources(paths: Paths, defaults: ReadSettings) -> tuple[list[Source], list[str]]:
    """Returns each source once, in path order, and an error message for each path that gives no source."""
    problems: list[str] = []
    paths = [paths] if isinstance(paths, str | Path) else paths
    found = (it for path in paths for it in _expand(Source(user_path(path), defaults=defaults), problems))
    sources = {replace(source, path=Path(os.path.abspath(source.path))) for source in found}  # noqa: PTH100
    read = {source.path for source in sources if not source.is_passed_over}
    sources = {source for source in sources if not (source.is_passed_over and source.path in read)}
    return sorted(sources, key=lambda it: (it.path, not it.is_named, repr(it.entry), repr(it.defaults))), problems


def names_from(given: Iterable[str]) -> Names:
    """Parses clip names and shell patterns. The path of a list stands for the names of its clips."""
    exact, patterns = set(), []
    for item in given:
        if Path(item).suffix.lower() in lists.SUFFIXES:
            with error_context(item):
                entries = lists.read_list(user_path(item)).entries
            exact |= {entry.name or entry.clip or clip_name(path) for path, entry in entries}
        elif glob.has_magic(item):
            patterns.append(item)
        else:
            exact.add(item)
    return Names(frozenset(exact), tuple(patterns))


def clip_name(path: Path) -> str:
    """Returns a file's stem, or the whole name of a folder."""
    return path.stem if path.suffix.lower() in (*_FOUND_IN_FOLDERS, ".onnx") else path.name


def _expand(source: Source, problems: list[str], depth: int = 0) -> list[Source]:
    try:
        with error_context(source.path):
            if source.path.is_dir():
                return [source] if is_lerobot_dataset(source.path) else _sources_in_folder(source)
            if not source.path.exists():
                found = [it for match in _matches(source) for it in _expand(match, problems, depth)]
                return found if source.path.suffix.lower() == PACKED_SUFFIX else _mark_outputs(found)
            if source.path.suffix.lower() in lists.SUFFIXES:
                return [it for listed in _listed(source, depth) for it in _expand(listed, problems, depth + 1)]
            return [replace(source, path=_clip_path(source.path))]
    except InputError as error:
        problems.append(str(error))
        return []


def _sources_in_folder(source: Source) -> list[Source]:
    found = (folder / name for folder, files in walk(source.path) for name in files)
    paths = {_clip_path(path) for path in found if _may_be_clip(path)}
    if not paths and source.is_named:
        kinds = f"{', '.join(_FOUND_IN_FOLDERS)} files, SONIC folders or LeRobot datasets"
        raise InputError(f"this folder has no clips; expected {kinds}")
    return _mark_outputs([replace(source, path=path, is_named=False) for path in paths])


def _mark_outputs(found: list[Source]) -> list[Source]:
    """Marks the packs, rollouts and datasets that this package wrote, so that they are not scored as more clips.

    Packed clips and recorded datasets are read where there are no clip files. Saved rollouts have to be named.
    """
    has_clip_files = any(it.path.suffix.lower() != PACKED_SUFFIX and not _is_recorded(it.path) for it in found)

    def is_output(path: Path) -> bool:
        if path.suffix.lower() == PACKED_SUFFIX:
            return has_clip_files or not _holds_packed_clips(path)
        return has_clip_files and _is_recorded(path)

    return [replace(it, is_passed_over=True) if not it.is_named and is_output(it.path) else it for it in found]


def _is_recorded(path: Path) -> bool:
    """Returns whether this is a dataset from `record`, which keeps the result of its episodes inside."""
    return (path / "result" / "summary.json").is_file()


def _holds_packed_clips(path: Path) -> bool:
    with suppress(InputError, OSError):
        return packed.PackedFile(path).content == "clips"
    return True  # The reader reports the damage.


def _matches(source: Source) -> list[Source]:
    is_asked_for = source.path.suffix.lower() in (*lists.SUFFIXES, ".onnx")
    found = (path for path in matching(source.path) if path.exists())
    paths = [path for path in found if is_asked_for or path.is_dir() or _may_be_clip(path)]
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
        yield Source(path, entry.with_defaults(source.entry), defaults.with_defaults(source.defaults))


def _may_be_clip(path: Path) -> bool:
    is_result = path.name in _RESULT_TABLES and path.with_name(_RESULT_TABLES[path.name]).exists()
    is_run_config = path.parent.name == "params" and path.name in ("env.pkl", "agent.pkl")
    is_clip_file = path.suffix.lower() in _FOUND_IN_FOLDERS and not (is_result or is_run_config or path.is_dir())
    return is_clip_file or _is_lerobot_info(path)


def _clip_path(path: Path) -> Path:
    """Returns the clip's folder for a SONIC table or a LeRobot dataset's info file, and any other path unchanged."""
    if _is_lerobot_info(path):
        return path.parents[1]
    return path.parent if path.name in _SONIC_TABLES else path


def _is_lerobot_info(path: Path) -> bool:
    return path.parts[-2:] == LEROBOT_INFO.parts and is_lerobot_dataset(path.parents[1])
