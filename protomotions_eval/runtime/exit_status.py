"""The status that the process is about to exit with, which Python does not tell its exit handlers."""

from contextvars import ContextVar

exit_status: ContextVar[int] = ContextVar("exit_status", default=0)
"""The command line sets it. An exit handler that ends the process itself, as Isaac Sim's does, must pass it on."""
