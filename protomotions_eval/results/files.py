"""A result on disk."""

import csv
import io
import json
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import numpy as np
from filelock import FileLock

from motion_lib.errors import InputError
from motion_lib.library import MotionLib
from motion_lib.lists import list_line
from motion_lib.packed import save_packed
from motion_lib.paths import user_path
from protomotions_eval.results.ownership import check_replaceable, has_fixed_name, refuse_inputs
from protomotions_eval.results.result import Result
from protomotions_eval.results.staging import remove_unfinished as remove_unfinished
from protomotions_eval.results.staging import staging_folder
from protomotions_eval.runtime.interrupts import ctrl_c_held

RESULT_FILES = ("episodes.csv", "failed_clips.txt", "summary.json")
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
    """Writes `episodes.csv`, `failed_clips.txt` and `summary.json`, in place of an earlier result's but no others."""
    folder, motions = user_path(folder), result.provenance.get("motions") or {}
    refuse_inputs(folder, RESULT_FILES, {"motions": motions.get("paths"), **motions.get("settings", {})})
    write_atomically(folder, result_files(result))


def result_files(result: Result) -> dict[str, str]:
    failed = "".join(f"{list_line(clip)}\n" for clip in result.failed_clips)
    summary = json.dumps(result.summary(), indent=2, allow_nan=False) + "\n"
    return dict(zip(RESULT_FILES, (as_csv(result.episodes.columns()), failed, summary), strict=True))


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
    A user's file under one of our fixed names, such as `summary.json`, is refused.
    """
    check_replaceable(folder, names)
    belong_together = sum(has_fixed_name(folder / name) for name in names) > 1
    with staging_folder(prepare_folder(folder)) as staging:
        yield staging
        for name in names:
            with (staging / name).open("r+b") as file:
                os.fsync(file.fileno())
        with result_lock(folder) if belong_together else nullcontext(), ctrl_c_held():
            for name in names:
                (staging / name).replace(folder / name)


def result_lock(folder: Path) -> FileLock:
    """Held while a folder's result is replaced or added to, so that two processes leave no mix of their files.

    A second process waits for it. The thread that holds it may take it again.
    """
    return FileLock(prepare_folder(folder).resolve() / ".result.lock", is_singleton=True)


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
