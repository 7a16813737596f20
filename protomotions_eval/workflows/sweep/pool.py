"""Hands calls to whichever worker is free, and replaces the workers that are lost."""

import logging
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any, Protocol

import cloudpickle

from motion_lib.errors import InputError
from protomotions_eval.workflows.config import SweepKeys
from protomotions_eval.workflows.sweep.target import Inputs, SweepTarget
from protomotions_eval.workflows.sweep.worker import Failure, Machine, Worker

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
# The threshold is the command line's: collecting garbage while torch is imported would double the start-up time.
_WORKER_MAIN = """
import gc, sys
gc.set_threshold(100_000)
sys.path[:], sys.argv[1:] = sys.argv[1:], []
from {module} import _serve
_serve({descriptor}, {driver})
"""


class Remote(Protocol):
    """A `Worker` in another process."""

    def ask(self, *request: Any) -> Future:
        """Calls `Worker.answer`. The future fails only if the worker is lost."""

    def explain(self, error: BaseException) -> str:
        """Says in a few words how the worker was lost."""

    def stop(self) -> None: ...


@dataclass(eq=False)
class Call:
    """A call of a `Worker` method, whose first argument is the checkpoint's label."""

    method: str
    label: str
    arguments: Sequence[Any] = ()
    inputs: Inputs | None = None
    server: str | None = None
    """The policy server that the call uses. Calls that use the same server never run at the same time."""
    crashes: int = 0


@dataclass(eq=False)
class _Slot:
    """A worker and the request that it is answering."""

    remote: Remote
    pending: Future | None = None
    call: Call | None = None
    """None while the worker is idle or only being pinged."""
    deadline: float = math.inf
    inputs: Inputs | None = None

    def ping(self) -> None:
        self.call, self.pending = None, self.remote.ask("machine", None)


class WorkerPool:
    """Runs calls on up to `size` workers.

    A call goes only to a worker that has answered, so a worker that a cluster never starts delays no work.

    Attributes:
        machine: What the workers run on, once one has answered.
    """

    machine: Machine

    def __init__(self, spawn: Callable[[], Remote], size: int, keys: SweepKeys) -> None:
        self.size, self._spawn, self._keys = size, spawn, keys
        self._slots: list[_Slot] = []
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
        while queue or any(slot.call for slot in self._slots):
            slot = self._next_to_answer()
            call, answer = slot.call, self._take_answer(slot)
            crashed = isinstance(answer, Failure) and answer.is_crash
            if crashed or (fresh and call):
                self._slots.remove(slot)
                slot.remote.stop()
            if crashed:
                # Idle workers may have died with the same machine, and would use up the call's retries.
                for idle in (other for other in self._slots if other.pending is None):
                    idle.ping()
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
            self._assign(queue)  # Assign first, so that no worker idles while the caller writes files.
            if call is not None:
                yield call, answer

    def close(self) -> None:
        while self._slots:
            self._slots.pop().remote.stop()

    def _assign(self, queue: deque[Call]) -> None:
        for slot in self._slots:
            if slot.pending is None and (call := self._take_call(queue)) is not None:
                slot.call = call
                new_inputs = None if call.inputs is slot.inputs else call.inputs
                slot.inputs = call.inputs or slot.inputs
                slot.deadline = time.monotonic() + (self._keys.timeout or math.inf)
                slot.pending = slot.remote.ask(call.method, new_inputs, call.label, *call.arguments)
        while len(self._slots) < min(self.size, len(queue) + sum(slot.call is not None for slot in self._slots)):
            self._slots.append(_Slot(self._spawn()))
            self._slots[-1].ping()

    def _take_call(self, queue: deque[Call]) -> Call | None:
        in_use = {slot.call.server for slot in self._slots if slot.call} - {None}
        call = next((call for call in queue if call.server not in in_use), None)
        if call is not None:
            queue.remove(call)
        return call

    def _next_to_answer(self) -> _Slot:
        """Waits until a worker answers or its deadline expires. Answers to pings come first."""
        busy = {slot.pending: slot for slot in self._slots if slot.pending is not None}
        earliest = min(busy.values(), key=lambda slot: slot.deadline)
        timeout = None if earliest.deadline == math.inf else max(earliest.deadline - time.monotonic(), 0)
        done = wait(busy, timeout, FIRST_COMPLETED).done
        answered = (slot for future, slot in busy.items() if future in done)
        return min(answered, key=lambda slot: slot.call is not None, default=earliest)

    def _take_answer(self, slot: _Slot) -> Any:
        future, slot.pending, slot.call, slot.deadline = slot.pending, None, None, math.inf
        if future is None or not future.done():
            return Failure(f"it exceeded the timeout of {self._keys.timeout:g} s", is_crash=True)
        if (error := future.exception()) is not None:
            return Failure(f"its worker was lost ({slot.remote.explain(error)})", is_crash=True)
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
    """A `Worker` in a child process.

    Unlike a `multiprocessing.Process`, it does not run the user's script again, and it accepts a lambda as a metric.
    """

    def __init__(self, target: SweepTarget) -> None:
        pickled = cloudpickle.dumps(target)
        self._connection, child_end = Pipe()
        code = _WORKER_MAIN.format(module=__name__, descriptor=child_end.fileno(), driver=os.getpid())
        # The child inherits the blocked signal, so Ctrl-C reaches only the driver, which then stops its workers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            command = [sys.executable, "-X", "faulthandler", "-c", code, *sys.path]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[child_end.fileno()])
        finally:
            child_end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._thread = ThreadPoolExecutor(1, "sweep-worker")
        self._thread.submit(self._connection.send_bytes, pickled)

    def ask(self, *request: Any) -> Future:
        return self._thread.submit(self._exchange, request)

    def explain(self, error: BaseException) -> str:
        with suppress(subprocess.TimeoutExpired, ValueError):
            status = self._process.wait(timeout=5)
            return signal.Signals(-status).name if status < 0 else f"exit status {status}"
        return repr(error)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._thread.shutdown()
        self._connection.close()

    def _exchange(self, request: Sequence[Any]) -> Any:
        self._connection.send_bytes(cloudpickle.dumps(request))
        while not self._connection.poll(_POLL_SECONDS):
            if self._process.poll() is not None:  # A process that the worker forked may keep the pipe open.
                raise EOFError
        return cloudpickle.loads(self._connection.recv_bytes())


def _serve(descriptor: int, driver: int) -> None:
    """Runs in the worker process: receives the target, then answers requests until the driver is gone."""
    threading.Thread(target=_exit_with_driver, args=[driver], daemon=True).start()
    with Connection(descriptor) as connection, suppress(EOFError, ConnectionError):
        worker = Worker(cloudpickle.loads(connection.recv_bytes()))
        while True:
            connection.send_bytes(cloudpickle.dumps(worker.answer(*cloudpickle.loads(connection.recv_bytes()))))


def _exit_with_driver(driver: int) -> None:
    """Ends this process when the driver dies, even in the middle of a batch, so that its GPU is released."""
    while os.getppid() == driver:
        time.sleep(_POLL_SECONDS)
    os._exit(1)
