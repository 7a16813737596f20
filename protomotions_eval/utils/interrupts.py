"""Defers Ctrl-C and SIGTERM to points at which work can stop without leaving anything half done."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

_SECOND_PRESS_SECONDS = 1.0  # Wrappers such as `timeout` and `uv run` can deliver one Ctrl-C twice.


class Interrupted(KeyboardInterrupt):
    """A Ctrl-C that was deferred until the work could stop safely."""


class Terminated(SystemExit):
    """A SIGTERM that was deferred until the work could stop safely. Its exit status is the shell's usual 143."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class StopRequest:
    """A signal handler that records the signal for later. A second Ctrl-C is raised at once.

    Attributes:
        number: The first signal that was received, or 0.
    """

    def __init__(self) -> None:
        self.number = 0
        self._first_press: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.number = self.number or number
        if number != signal.SIGINT:
            return
        if self._first_press is None:
            self._first_press = time.monotonic()
            if os.isatty(2):  # `sys.stderr` is avoided, since the interrupted code may hold its lock.
                os.write(2, b"\nStopping once the work is saved. Press Ctrl-C again to stop at once.\n")
        elif time.monotonic() - self._first_press > _SECOND_PRESS_SECONDS:
            raise KeyboardInterrupt

    def raise_if_pending(self) -> None:
        number, self.number = self.number, 0
        if number:
            raise Interrupted if number == signal.SIGINT else Terminated


@contextmanager
def stops_deferred(*numbers: signal.Signals) -> Iterator[StopRequest]:
    """Defers these signals to the end of the block. Long work polls the yielded request between its steps.

    Nested blocks share one request. A signal that the process was told to ignore stays ignored.
    """
    handlers = {number: signal.getsignal(number) for number in numbers}
    request = next((it for it in handlers.values() if isinstance(it, StopRequest)), StopRequest())
    with ExitStack() as undo:
        for number, handler in handlers.items():
            if handler not in (None, signal.SIG_IGN) and threading.current_thread() is threading.main_thread():
                undo.callback(signal.signal, number, signal.signal(number, request))
        yield request
    request.raise_if_pending()


@contextmanager
def ctrl_c_held() -> Iterator[None]:
    """Defers Ctrl-C to the end of the block, for short work that must not be left half done."""
    presses: list[int] = []
    try:
        with _recording_ctrl_c(presses, pass_on=False):
            yield
    finally:
        if presses:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def ctrl_c_unwrapped() -> Iterator[None]:
    """Turns an error that follows a Ctrl-C back into KeyboardInterrupt, such as the ImportError of a C extension."""
    presses: list[int] = []
    try:
        with _recording_ctrl_c(presses, pass_on=True):
            yield
    except Exception as error:
        if not presses:
            raise
        raise KeyboardInterrupt from error


@contextmanager
def _recording_ctrl_c(presses: list[int], pass_on: bool) -> Iterator[None]:
    """Appends each Ctrl-C to `presses`. It does nothing where Python raises no KeyboardInterrupt."""
    handler: Any = signal.getsignal(signal.SIGINT)

    def record(number: int, frame: FrameType | None) -> None:
        presses.append(number)
        if pass_on:
            handler(number, frame)

    with ExitStack() as undo:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, record))
        yield
