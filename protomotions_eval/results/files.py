"""A result on disk."""

import csv
import io
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from motion_lib.errors import InputError
from motion_lib.library import MotionLib
from motion_lib.lists import list_line
from motion_lib.packed import save_packed
from motion_lib.paths import user_path
from protomotions_eval.results.result import Result
from protomotions_eval.runtime.interrupts import ctrl_c_held

STAGING_PREFIX = ".writing-"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def prepare_folder(folder: str | Path) -> Path:
    """Finds out before a long run, not after it, whether its results can be written."""
    folder = user_path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"{folder}: cannot write here ({error.strerror}); choose another folder") from None
    return folder


def save_result(result: Result, folder: str | Path) -> None:
    """Writes `episodes.csv`, `failed_clips.txt` and `summary.json`."""
    write_atomically(user_path(folder), result_files(result))


def result_files(result: Result) -> dict[str, str]:
    failed = "".join(f"{list_line(clip)}\n" for clip in result.failed_clips)
    return {
        "episodes.csv": as_csv(result.episodes.columns()),
        "failed_clips.txt": failed,
        "summary.json": json.dumps(result.summary(), indent=2, allow_nan=False) + "\n",
    }


def save_library(library: MotionLib, joint_names: Sequence[str], path: Path) -> None:
    with staged(path.parent, [path.name]) as staging:
        save_packed(library, joint_names, staging / path.name)


def write_atomically(folder: Path, contents: Mapping[str, bytes | str]) -> None:
    write_together({folder: contents})


def write_together(folders: Mapping[Path, Mapping[str, bytes | str]]) -> None:
    """No folder's files are replaced until those of every folder are written."""
    with ExitStack() as replacing:
        for folder, contents in folders.items():
            staging = replacing.enter_context(staged(folder, contents.keys()))
            for name, content in contents.items():
                (staging / name).write_bytes(content if isinstance(content, bytes) else _encoded(content))


@contextmanager
def staged(folder: Path, names: Collection[str]) -> Iterator[Path]:
    """Yields a place to write these files of `folder`.

    No file is replaced until all are on disk, so a full disk or a kill while writing leaves the earlier ones.
    """
    with tempfile.TemporaryDirectory(dir=prepare_folder(folder), prefix=STAGING_PREFIX) as staging:
        yield Path(staging)
        for name in names:
            with Path(staging, name).open("r+b") as file:
                os.fsync(file.fileno())
        with ctrl_c_held():
            for name in names:
                Path(staging, name).replace(folder / name)


def remove_unfinished(folder: Path, *below: str) -> None:
    """Removes what killed writers left in the folder, and in those that the patterns match. No other may be at work."""
    for staging in [it for pattern in (".", *below) for it in folder.glob(f"{pattern}/{STAGING_PREFIX}*")]:
        shutil.rmtree(staging)


def as_csv(columns: dict[str, np.ndarray]) -> str:
    text = io.StringIO()
    # Python 3.11 leaves a carriage return unquoted when lines end in a line feed alone.
    has_return = any("\r" in "".join(column.tolist()) for column in columns.values() if column.dtype.kind == "U")
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL if has_return else csv.QUOTE_MINIMAL)
    writer.writerow(columns)
    writer.writerows(zip(*map(_cells, columns.values()), strict=True))
    return text.getvalue()


def _encoded(text: str) -> bytes:
    """A name may hold bytes that are not UTF-8, as paths do."""
    return text.encode("utf-8", "surrogateescape")


def _cells(column: np.ndarray) -> list[str] | list[int]:
    if column.dtype.kind == "f":
        # Nine digits tell any two float32 apart.
        return ["" if value != value else f"{value:.9g}" for value in column.tolist()]
    if column.dtype.kind == "U":
        # The apostrophe keeps a spreadsheet from running a clip's name as a formula.
        return [f"'{text}" if text.lstrip("'").startswith(_FORMULA_STARTS) else text for text in column.tolist()]
    return column.astype(int).tolist()
