"""Writes files atomically, locks folders, and removes what killed writers left."""

import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from motion_lib.errors import InputError
from motion_lib.paths import user_path
from protomotions_eval.utils.interrupts import ctrl_c_held
from protomotions_eval.utils.ownership import check_replaceable, has_fixed_name

_PREFIX, _SUFFIX, _LOCK, _HOST = ".writing-", ".tmp", ".lock", ".host"
_NAME = re.compile(r"\.writing-[a-z0-9_]{8}(\.tmp)?")  # Releases up to 0.2.0 added no suffix, and took no lock.
_MAX_IDLE_SECONDS = 24 * 3600


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """Yields a temporary folder in `parent`. It first removes those that killed writers left there."""
    remove_abandoned(parent)
    with (
        tempfile.TemporaryDirectory(_SUFFIX, _PREFIX, parent, ignore_cleanup_errors=True) as staging,
        FileLock(Path(staging, _LOCK)),
    ):
        Path(staging, _HOST).write_text(socket.gethostname())
        yield Path(staging)


def remove_abandoned(folder: Path) -> None:
    """Removes the staging folders of writers that have died. Other writers may be at work in `folder`."""
    for staging in folder.glob(f"{_PREFIX}*"):
        # An OSError means that the lock is held, or that the folder is another user's or has just been removed.
        with suppress(OSError):
            if _NAME.fullmatch(staging.name) and (_is_from_this_host(staging) or _is_idle(staging)):
                if (staging / _LOCK).exists():
                    with FileLock(staging / _LOCK, blocking=False):
                        pass
                shutil.rmtree(staging)


def remove_unfinished(folder: Path, *below: str) -> None:
    """Removes what killed writers left in a run's folder, and in those that the patterns match.

    The caller holds the run's lock, so the folders of earlier releases need not have been idle for long.
    """
    for staging in [it for pattern in (".", *below) for it in folder.glob(f"{pattern}/{_PREFIX}*")]:
        if staging.suffix == _SUFFIX:
            remove_abandoned(staging.parent)
        else:
            shutil.rmtree(staging, ignore_errors=True)


def _is_from_this_host(staging: Path) -> bool:
    return (staging / _HOST).is_file() and (staging / _HOST).read_text() == socket.gethostname()


def _is_idle(staging: Path) -> bool:
    return all(time.time() - path.lstat().st_mtime > _MAX_IDLE_SECONDS for path in (staging, *staging.rglob("*")))


def prepare_folder(folder: str | Path) -> Path:
    """Creates the folder and checks that it is writable, so that a long run does not fail at its end."""
    folder = user_path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"{folder}: cannot write here ({error.strerror}); choose another folder") from None
    return folder


def write_atomically(folder: Path, contents: Mapping[str, bytes | str]) -> None:
    write_together({folder: contents})


def write_together(folders: Mapping[Path, Mapping[str, bytes | str]]) -> None:
    """Writes files by folder and name. It replaces no folder's files until those of every folder are written."""
    with ExitStack() as replacing:
        for folder, contents in folders.items():
            staging = replacing.enter_context(staged(folder, contents.keys()))
            for name, content in contents.items():
                # A clip's name may hold bytes that are not UTF-8, as paths do.
                data = content if isinstance(content, bytes) else content.encode("utf-8", "surrogateescape")
                (staging / name).write_bytes(data)


@contextmanager
def staged(folder: Path, names: Collection[str]) -> Iterator[Path]:
    """Yields a temporary folder in which to write these files, and then moves them into `folder`.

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
    """Returns the reentrant lock to hold while changing a folder's result, so that two processes never mix files."""
    return FileLock(prepare_folder(folder).resolve() / ".result.lock", is_singleton=True)


@contextmanager
def exclusive(folder: Path, refusal: str) -> Iterator[None]:
    """Locks the folder, or raises `refusal` if it is locked. The system releases the lock if the process dies."""
    prepare_folder(folder)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"{folder}: {refusal}") from None
    with lock:
        yield


def is_url(source: str | Path) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))
