"""A worker in a child process, so that a checkpoint that kills it does not end the sweep."""

import gc
import os
import pickle
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from typing import TYPE_CHECKING, Any

# Unlike multiprocessing, loky neither runs the user's script again nor refuses a metric that is a lambda.
from joblib.externals.loky import ProcessPoolExecutor, process_executor
from joblib.externals.loky.backend.reduction import dumps

if TYPE_CHECKING:  # A new process imports this module first, and torch only when `_begin` has prepared for that.
    from protomotions_eval.sweep.subject import Subject
    from protomotions_eval.sweep.worker import Worker

_worker: "Worker"


class ProcessWorker:
    def __init__(self, subject: "Subject") -> None:
        self._executor = ProcessPoolExecutor(1, initializer=_begin, initargs=(bytes(dumps(subject)), os.getpid()))

    def ask(self, *request: Any) -> Future:
        try:
            with _deaf_children():  # The first request starts the process.
                return self._executor.submit(_answer, *request)
        except process_executor.BrokenProcessPool as error:  # It died while it had no work.
            lost: Future = Future()
            lost.set_exception(error)
            return lost

    def explain(self, error: BaseException) -> str:
        exit_code = re.search(r"exit codes of the workers are \{(.+)\}", str(error))
        return exit_code[1] if exit_code else repr(error)

    def stop(self) -> None:
        calls = self._executor._call_queue
        self._executor.shutdown(kill_workers=True)
        # loky does not wait for the daemon thread that feeds the worker. Cut off by our exit while it frees its
        # semaphores, it would leave warnings of leaks. One that is stuck on the dead worker's pipe frees nothing.
        if calls._thread is not None:
            calls._thread.join(timeout=1)


@contextmanager
def _deaf_children() -> Iterator[None]:
    """Covers the half second of imports before `_begin`, since a new process inherits the signals that are blocked."""
    with ExitStack() as undo:
        if os.name == "posix":
            resource_tracker.ensure_running()  # Or loky would, and Python 3.11 unblocks Ctrl-C when it starts that.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            undo.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def _begin(subject: bytes, driver: int) -> None:
    global _worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The driver hears Ctrl-C too, and stops us.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize  # loky would take a simulator for a leak, and start anew.
    threading.Thread(target=_end_with, args=[driver], daemon=True).start()
    gc.set_threshold(100_000)  # As the command does: searching torch's objects for garbage would double the start.
    from protomotions_eval.sweep.worker import Worker

    _worker = Worker(pickle.loads(subject))


def _answer(*request: Any) -> Any:
    return _worker.answer(*request)


def _end_with(driver: int) -> None:
    """The worker of a killed driver would hold the GPU for ever."""
    while os.getppid() == driver:
        time.sleep(0.5)
    os._exit(1)
