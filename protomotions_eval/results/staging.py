"""The `.writing-*` folders in which files are written before they take their places, and their removal after a kill.

A writer holds a lock in its folder, which the system releases however the process ends. It then records its host
name there, because some network file systems do not show one machine's locks to another.
"""

import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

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
        # A lock that is held raises an OSError. So does a folder that is another user's, or that has just gone.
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
