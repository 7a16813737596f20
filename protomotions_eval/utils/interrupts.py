"""Ctrl-C, which Python raises between any two lines of the main thread, and SIGTERM."""

import _thread
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_RETRY_SECONDS = 0.02
_SECOND_PRESS_SECONDS = 1.0  # Wrappers such as `timeout` and `uv run` can deliver one Ctrl-C twice.


class Interrupted(KeyboardInterrupt):
    """A Ctrl-C that was deferred until the work could stop in good order."""


class Terminated(SystemExit):
    """A SIGTERM that was deferred likewise. Its status is the one that a shell gives to a process that this ends."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


class StopRequest:
    """A signal handler that only takes note. A second Ctrl-C is raised at once.

    Attributes:
        number: The first signal that has come, or 0.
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
            if os.isatty(2):  # Not through `sys.stderr`, whose lock the interrupted code may hold.
                os.write(2, b"\nStopping once the work is saved. Press Ctrl-C again to stop at once.\n")
        elif time.monotonic() - self._first_press > _SECOND_PRESS_SECONDS:
            raise KeyboardInterrupt

    def raise_if_pending(self) -> None:
        number, self.number = self.number, 0
        if number:
            raise Interrupted if number == signal.SIGINT else Terminated


@contextmanager
def stops_deferred(*numbers: signal.Signals) -> Iterator[StopRequest]:
    """For long work that looks at the request between its steps. A signal takes effect when the block has ended.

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
    """For short work that must not be left half done. A Ctrl-C takes effect when the block has ended."""
    presses: list[int] = []
    try:
        with _noting(presses, pass_on=False):
            yield
    finally:
        if presses:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def ctrl_c_heard() -> Iterator[None]:
    """Ends the block with KeyboardInterrupt even if a library makes another error of it, or Python drops it.

    An extension that is being imported makes an ImportError of it. Python drops one that is raised in `__del__`.
    """
    presses: list[int] = []
    report = sys.unraisablehook

    def press_again(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(_RETRY_SECONDS, _thread.interrupt_main).start()  # At once, it would land in this hook.
        else:
            report(dropped)

    sys.unraisablehook = press_again
    try:
        with _noting(presses, pass_on=True):
            yield
    except Exception as error:
        if not presses:
            raise
        raise KeyboardInterrupt from error
    finally:
        sys.unraisablehook = report


@contextmanager
def _noting(presses: list[int], pass_on: bool) -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():  # Nothing is raised here.
        yield
        return

    def note(number: int, frame: FrameType | None) -> None:
        presses.append(number)
        if pass_on:
            handler(number, frame)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
