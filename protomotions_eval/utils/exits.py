"""What a command reports when it ends early: the cause, the state of its files, and its exit status."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

exit_status: ContextVar[int] = ContextVar("exit_status", default=0)
"""The command line sets it. An exit handler that ends the process itself, as Isaac Sim's does, must pass it on."""

# safetensors, torch, CUDA and Warp tell these only in their messages.
_NO_SPACE = re.compile("No space left|quota exceeded|File too large")
_NO_MEMORY = re.compile("out of memory|Failed to allocate|can't allocate memory|ALLOC_FAILED")


def nothing_replaced() -> str:
    return "Earlier results and checkpoints are intact."


state_on_disk: ContextVar[Callable[[], str]] = ContextVar("state_on_disk", default=nothing_replaced)
"""Whoever replaces a result sets it. It is no note on the error, which may come long after the replacing."""


def shortage_behind(error: BaseException | None) -> str | None:
    """What ran out, and the fix. Libraries raise errors of their own over the first, so those behind it count too."""
    seen = []  # An error that is raised again can lie behind itself.
    while error is not None and error not in seen:
        seen.append(error)
        if isinstance(error, OSError) and _NO_SPACE.search(str(error)):
            return f"the disk is full ({error}); free some space or choose another --out"
        if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))):
            cause = re.split(r"\. |\n", str(error))[0] or "on the host"
            return f"out of memory ({cause}); lower --num-envs or give fewer clips"
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def shortages_told_once() -> Iterator[None]:
    """TensorBoard's thread would print its error, which the main thread's next write then raises again."""
    report = threading.excepthook
    threading.excepthook = lambda ended: None if shortage_behind(ended.exc_value) else report(ended)
    try:
        yield
    finally:
        threading.excepthook = report
