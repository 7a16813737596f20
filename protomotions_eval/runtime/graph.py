"""A step of torch and Warp work, replayed as CUDA graphs."""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

import torch
import warp as wp

from protomotions_eval.utils.interrupts import ctrl_c_held

_recording: ContextVar["CapturedStep | None"] = ContextVar("recording", default=None)


@contextmanager
def shared_stream(device: torch.device) -> Iterator[None]:
    """Puts torch and Warp on one stream, after the caller's earlier work and before its later work."""
    if device.type != "cuda":
        yield
        return
    outer, (stream, warp_stream) = torch.cuda.current_stream(device), _streams(device)
    stream.wait_stream(outer)
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream), wp.ScopedStream(warp_stream, sync_exit=True):
            yield
    finally:
        outer.wait_stream(stream)


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Pauses garbage collection. A graph capture fails if an older graph or a Warp array is freed during it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, wp.Stream]:
    stream = torch.cuda.Stream(device)
    return stream, wp.stream_from_torch(stream)


class CapturedStep:
    """Calls `step`, a method that must work in place on fixed tensors. Call it inside `shared_stream`.

    On a GPU the first call runs as written, which compiles kernels and sizes workspaces. The second is
    recorded, and from then on a call is a replay. On a CPU every call runs as written.
    """

    def __init__(self, step: Callable[[], None], device: torch.device) -> None:
        # A weak reference avoids a cycle with the step's owner, so its GPU memory is freed as soon as it is dropped.
        self._step = weakref.WeakMethod(step)
        self._device = device
        self._warm = False
        self._segments: list[Callable[[], None]] = []
        self._open_graph = ExitStack()
        self._warp_captures: list[wp.ScopedCapture] = []  # They own memory and modules that the graphs use.

    def __call__(self) -> None:
        if not self._warm:
            self._run()
            self._warm = self._device.type == "cuda"
            return
        if not self._segments:
            # A KeyboardInterrupt at the start or end of a capture would leave the stream capturing for good.
            with ctrl_c_held():
                self._record()
        for segment in self._segments:
            segment()

    def _run(self) -> None:
        step = self._step()
        assert step is not None, "the step's owner is gone"
        step()

    def _record(self) -> None:
        token = _recording.set(self)
        try:
            with garbage_collection_paused(), self._open_graph:
                self._begin_graph()
                self._run()
        except BaseException:
            self._segments.clear()
            raise
        finally:
            _recording.reset(token)

    def _begin_graph(self) -> None:
        graph = torch.cuda.CUDAGraph()
        stream, warp_stream = _streams(self._device)
        # Other threads, such as NCCL's watchdog and data loaders, may call CUDA while we record.
        self._open_graph.enter_context(torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"))
        capture = wp.ScopedCapture(stream=warp_stream, force_module_load=False, external=True)
        self._warp_captures.append(self._open_graph.enter_context(capture))
        self._segments.append(graph.replay)

    def _insert(self, work: Callable[[], None]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # The step may begin with this work.
            self._open_graph.close()
        self._segments.append(work)
        self._begin_graph()


def outside_graph(work: Callable[[], None]) -> None:
    """Runs work that cannot be recorded. A step that is being recorded is split into two graphs around it."""
    recording = _recording.get()
    if recording is None:
        work()
    else:
        recording._insert(work)
