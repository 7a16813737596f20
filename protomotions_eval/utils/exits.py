"""What a command reports when it ends early: the cause, the state of its files, and its exit status."""

import re
from collections.abc import Callable
from contextvars import ContextVar

exit_status: ContextVar[int] = ContextVar("exit_status", default=0)
"""The command's exit status, for an exit handler that ends the process itself, as Isaac Sim's does."""

# safetensors, torch, CUDA and Warp report a full disk or memory only in the text of their errors.
_NO_SPACE = re.compile("No space left|quota exceeded|File too large")
_NO_MEMORY = re.compile("out of memory|Failed to allocate|can't allocate memory|ALLOC_FAILED")


def nothing_replaced() -> str:
    return "Earlier results and checkpoints are intact."


state_on_disk: ContextVar[Callable[[], str]] = ContextVar("state_on_disk", default=nothing_replaced)
"""Returns the sentence about the files on disk that ends an error message. Code that replaces a result sets it."""


def shortage_behind(error: BaseException | None) -> str | None:
    """Returns a message with the fix if the error or one of its causes is a full disk or a lack of memory."""
    seen = []  # A re-raised error can be among its own causes.
    while error is not None and error not in seen:
        seen.append(error)
        if isinstance(error, OSError) and _NO_SPACE.search(str(error)):
            return f"the disk is full ({error}); free some space or choose another --out"
        if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))):
            cause = re.split(r"\. |\n", str(error))[0] or "on the host"
            return f"out of memory ({cause}); lower --num-envs or give fewer clips"
        error = error.__cause__ or error.__context__
    return None
