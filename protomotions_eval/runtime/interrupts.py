"""Ctrl-C, which Python raises between any two lines of the main thread."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_RETRY_SECONDS = 0.02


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
