"""From paths to clips: files, folders, globs and lists."""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from motion_lib.clip import Clip
from motion_lib.errors import InputError, blamed_on
from motion_lib.formats import csv, npz, onnx
from motion_lib.formats.options import MAX_CLIP_BYTES, ReadOptions

_READERS: dict[str, Callable[[Path, ReadOptions], Clip]] = {".csv": csv.read, ".npz": npz.read, ".onnx": onnx.read}
# A policy's embedded clip is read only when that policy is named.
_FOUND_IN_FOLDERS = (".csv", ".npz")
_LIST_SUFFIX = ".txt"


def read_clips(paths: Iterable[str | Path], options: ReadOptions) -> Iterator[Clip]:
    """Yields the clips one at a time, so that a large library is never held at its source precision."""
    files = sorted({Path(os.path.abspath(file)) for path in paths for file in _expand(Path(path))})  # noqa: PTH100
    for file, name in _unique_names(files).items():
        with blamed_on(file):
            clip = _read(file, options)
        yield replace(clip, name=name)


def _read(file: Path, options: ReadOptions) -> Clip:
    if file.stat().st_size > MAX_CLIP_BYTES:
        raise InputError(f"it is larger than the limit of {MAX_CLIP_BYTES >> 20} MiB; split it")
    reader = _READERS.get(file.suffix.lower())
    if reader is None:
        raise InputError(f"its format is not supported; convert it to one of {', '.join(_READERS)}")
    return reader(file, options)


def _expand(path: Path) -> list[Path]:
    path = path.expanduser()
    if path.is_dir():
        # Unlike Path.rglob, glob follows linked folders and passes over hidden files, such as macOS's "._" ones.
        found = (path / name for name in glob.iglob("**", root_dir=path, recursive=True))  # noqa: PTH207
        files = [file for file in found if file.suffix.lower() in _FOUND_IN_FOLDERS and not file.is_dir()]
        if not files:
            raise InputError(f"{path}: this folder has no clips; expected {' or '.join(_FOUND_IN_FOLDERS)} files")
        return files
    if path.exists():
        return _listed(path) if path.suffix.lower() == _LIST_SUFFIX else [path]
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207
    if not matches:
        raise InputError(f"{path}: no such file or folder, and no match as a pattern; check the path")
    return [file for match in matches for file in _expand(Path(match))]


def _listed(path: Path) -> list[Path]:
    """A text file with one clip file a line, relative to the list."""
    lines = (line.strip() for line in path.read_text("utf-8-sig", "surrogateescape").splitlines())
    files = [path.parent / line for line in lines if line and not line.startswith("#")]
    if not files:
        raise InputError(f"{path}: this list names no clips; give one clip file a line")
    return files


def _unique_names(files: list[Path]) -> dict[Path, str]:
    """A clip is named by its file's stem. Where stems collide, by as much of the path as tells them apart."""
    by_stem = defaultdict(list)
    for file in files:
        by_stem[file.stem].append(file)
    names: dict[Path, str] = {}
    for stem, namesakes in by_stem.items():
        shared = os.path.commonpath(namesakes)
        names |= {file: stem if len(namesakes) == 1 else file.relative_to(shared).as_posix() for file in namesakes}
    return names
