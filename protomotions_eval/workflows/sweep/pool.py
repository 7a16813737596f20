"""Hands calls to whichever worker is free, and replaces the workers that are lost."""

import gc
import logging
import math
import os
import pickle
import re
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing import resource_tracker
from typing import TYPE_CHECKING, Any, Protocol

# Unlike multiprocessing, loky neither runs the user's script again nor refuses a metric that is a lambda.
from joblib.externals.loky import ProcessPoolExecutor, process_executor
from joblib.externals.loky.backend.reduction import dumps

from motion_lib.errors import InputError
from protomotions_eval.workflows.sweep.config import SweepKeys
from protomotions_eval.workflows.sweep.target import Inputs
from protomotions_eval.workflows.sweep.worker import Failure, Machine

if TYPE_CHECKING:
    from protomotions_eval.workflows.sweep.target import SweepTarget
    from protomotions_eval.workflows.sweep.worker import Worker


_log = logging.getLogger(__name__)

_worker: "Worker"


class Remote(Protocol):
    """A `Worker` in another process."""

    def ask(self, *request: Any) -> Future:
        """Calls `Worker.answer`. The future fails only if the worker is lost."""

    def explain(self, error: BaseException) -> str:
        """How it was lost, in a few words."""

    def stop(self) -> None: ...


@dataclass(eq=False)
class Call:
    """Of a `Worker` method, whose first argument is the label."""

    method: str
    label: str
    arguments: Sequence[Any] = ()
    inputs: Inputs | None = None
    server: str | None = None
    """Calls that name the same one never run at the same time."""
    crashes: int = 0


@dataclass(eq=False)
class _Seat:
    remote: Remote
    pending: Future | None = None
    call: Call | None = None
    """None while the worker is only being asked whether it is there."""
    deadline: float = math.inf
    inputs: Inputs | None = None

    def greet(self) -> None:
        self.call, self.pending = None, self.remote.ask("machine", None)


class WorkerPool:
    """A call goes only to a worker that has just answered, so one that a cluster never starts holds up no work.

    Attributes:
        machine: What the workers run on, once one has answered.
    """

    machine: Machine

    def __init__(self, spawn: Callable[[], Remote], size: int, keys: SweepKeys) -> None:
        self.size, self._spawn, self._keys = size, spawn, keys
        self._seats: list[_Seat] = []
        self._failed_starts = 0

    def run(self, calls: Sequence[Call], fresh: bool = False) -> Iterator[tuple[Call, Any]]:
        """Yields each call with its answer or `Failure`. A failure cancels its label's calls that have not begun.

        Args:
            fresh: Whether each call gets a new process.
        """
        if fresh:
            self.close()
        queue, failed = deque(calls), set()
        self._assign(queue)
        while queue or any(seat.call for seat in self._seats):
            seat = self._next_to_answer()
            call, answer = seat.call, self._take_answer(seat)
            crashed = isinstance(answer, Failure) and answer.is_crash
            if crashed or (fresh and call):
                self._seats.remove(seat)
                seat.remote.stop()
            if crashed:
                # Its machine may have taken idle workers along, and they would use up the call's retries.
                for idle in (other for other in self._seats if other.pending is None):
                    idle.greet()
            if call is None:
                self._check_start(answer)
            elif crashed and call.crashes < self._keys.retries and call.label not in failed:
                _log.warning("%s: %s; starting it again", call.label, answer.message)
                call.crashes += 1
                queue.appendleft(call)
                call = None
            elif isinstance(answer, Failure):
                failed.add(call.label)
                queue = deque(other for other in queue if other.label != call.label)
            self._assign(queue)  # Before the caller writes files, so that no worker waits for that.
            if call is not None:
                yield call, answer

    def close(self) -> None:
        while self._seats:
            self._seats.pop().remote.stop()

    def _assign(self, queue: deque[Call]) -> None:
        for seat in self._seats:
            if seat.pending is None and (call := self._take_call(queue)) is not None:
                seat.call = call
                news = None if call.inputs is seat.inputs else call.inputs
                seat.inputs = call.inputs or seat.inputs
                seat.deadline = time.monotonic() + (self._keys.timeout or math.inf)
                seat.pending = seat.remote.ask(call.method, news, call.label, *call.arguments)
        while len(self._seats) < min(self.size, len(queue) + sum(seat.call is not None for seat in self._seats)):
            self._seats.append(_Seat(self._spawn()))
            self._seats[-1].greet()

    def _take_call(self, queue: deque[Call]) -> Call | None:
        in_use = {seat.call.server for seat in self._seats if seat.call} - {None}
        call = next((call for call in queue if call.server not in in_use), None)
        if call is not None:
            queue.remove(call)
        return call

    def _next_to_answer(self) -> _Seat:
        """Or to pass its deadline."""
        busy = {seat.pending: seat for seat in self._seats if seat.pending is not None}
        urgent = min(busy.values(), key=lambda seat: seat.deadline)
        patience = None if urgent.deadline == math.inf else max(urgent.deadline - time.monotonic(), 0)
        done = wait(busy, patience, FIRST_COMPLETED).done
        answered = (seat for future, seat in busy.items() if future in done)
        return min(answered, key=lambda seat: seat.call is not None, default=urgent)  # Newcomers first.

    def _take_answer(self, seat: _Seat) -> Any:
        future, seat.pending, seat.call, seat.deadline = seat.pending, None, None, math.inf
        if future is None or not future.done():
            return Failure(f"it passed the timeout of {self._keys.timeout:g} s", is_crash=True)
        if (error := future.exception()) is not None:
            return Failure(f"its worker was lost ({seat.remote.explain(error)})", is_crash=True)
        return future.result()

    def _check_start(self, answer: Machine | Failure) -> None:
        if isinstance(answer, Machine):
            self._failed_starts, self.machine = 0, getattr(self, "machine", answer)
            if answer.engine != self.machine.engine:
                raise InputError(
                    f"one worker runs {self.machine.engine} and another {answer.engine}; "
                    "install the same on every machine, and pass --sim and --device"
                )
        elif not answer.is_crash:
            raise InputError(answer.message)
        else:
            self._failed_starts += 1
            self.size -= self._failed_starts > self._keys.retries
            if self.size == 0:
                raise ChildProcessError(f"no worker can start: {answer.message}")


class ProcessWorker:
    def __init__(self, target: "SweepTarget") -> None:
        self._executor = ProcessPoolExecutor(1, initializer=_begin, initargs=(bytes(dumps(target)), os.getpid()))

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


def _begin(target: bytes, driver: int) -> None:
    global _worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The driver hears Ctrl-C too, and stops us.
    process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize  # loky would take a simulator for a leak, and start anew.
    threading.Thread(target=_end_with, args=[driver], daemon=True).start()
    gc.set_threshold(100_000)  # As the command does: searching torch's objects for garbage would double the start.
    from protomotions_eval.workflows.sweep.worker import Worker

    _worker = Worker(pickle.loads(target))


def _answer(*request: Any) -> Any:
    return _worker.answer(*request)


def _end_with(driver: int) -> None:
    """The worker of a killed driver would hold the GPU for ever."""
    while os.getppid() == driver:
        time.sleep(0.5)
    os._exit(1)
