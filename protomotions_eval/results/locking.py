"""One writer at a time in a folder that runs resume from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from motion_lib.errors import InputError
from protomotions_eval.results.files import prepare_folder


@contextmanager
def exclusive(folder: Path, refusal: str) -> Iterator[None]:
    """The system lifts the lock when its process ends, however that happens. A second writer is told `refusal`."""
    prepare_folder(folder)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"{folder}: {refusal}") from None
    with lock:
        yield
