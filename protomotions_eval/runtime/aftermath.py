"""What is on disk, for the message of a command that is cut short."""

from collections.abc import Callable
from contextvars import ContextVar


def nothing_replaced() -> str:
    return "Earlier results and checkpoints are intact."


what_is_left: ContextVar[Callable[[], str]] = ContextVar("what_is_left", default=nothing_replaced)
"""Whoever replaces a result sets it. It is no note on the error, which may come long after the replacing."""
