"""Torch functions whose result for an env does not depend on how many other envs there are.

BLAS and torch choose their kernels, and so their rounding, by the shape of the batch. A function that is
always called on the same number of rows, at one precision and on one thread, always rounds alike.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch

from motion_lib.errors import InputError
from protomotions_eval.runtime.graph import outside_graph

# Enough rows for an efficient matrix product, and few enough to pad a small batch cheaply.
ROWS_PER_CALL = {"cpu": 64, "cuda": 2048}

Tensors = Sequence[torch.Tensor]


@contextmanager
def fixed_arithmetic(device: torch.device) -> Iterator[None]:
    """Computes in plain float32 without gradients, whatever precision or autocast the trainer has switched on."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn]  # type: ignore[attr-defined]
    with ExitStack() as undo, torch.no_grad(), torch.autocast(device.type, enabled=False):
        if device.type == "cuda":
            for backend in backends:
                undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
        else:
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


class RowwiseCall:
    """Writes `function(*inputs)` into `outputs`. All tensors are [envs, ...]. Call it inside `fixed_arithmetic`.

    Inputs are padded to whole blocks of rows, unless the function has a true `pads_itself`, as a remote policy does.

    Attributes:
        repeatable: False once the function is seen to round a row differently by its place in the batch.
    """

    def __init__(
        self, name: str, function: Callable[..., Tensors], inputs: Tensors, outputs: Tensors, threads: int = 1
    ) -> None:
        self.name = name
        self.repeatable = True
        self._function, self._inputs, self._outputs = function, inputs, outputs
        self._on_gpu = inputs[0].is_cuda
        self._threads = 1 if self._on_gpu else threads
        self._rows = ROWS_PER_CALL[inputs[0].device.type]
        self._starts = range(0, len(inputs[0]), self._rows)
        self._padded = [tensor.new_zeros((len(self._starts) * self._rows, *tensor.shape[1:])) for tensor in inputs]
        self._end = len(inputs[0] if getattr(function, "pads_itself", False) else self._padded[0])
        self._capturable: bool | None = None

    def __call__(self) -> None:
        if self._capturable is None:
            self._capturable = self._check_function()
        if self._capturable:
            self._run()
        else:
            outside_graph(self._run)

    def _run(self) -> None:
        for padded, tensor in zip(self._padded, self._inputs, strict=True):
            padded[: len(tensor)] = tensor
        # The calling thread takes a share too, so a single share never waits for a worker.
        own, *others = (self._starts[i :: self._threads] for i in range(min(self._threads, len(self._starts))))
        pending = [_workers(self._threads - 1).submit(self._run_share, share) for share in others]
        self._run_share(own)
        for future in pending:
            future.result()

    @torch.no_grad()
    def _run_share(self, starts: range) -> None:
        for start in starts:
            rows = slice(start, min(start + self._rows, self._end))
            results = self._function(*(padded[rows] for padded in self._padded))
            for output, result in zip(self._outputs, results, strict=True):
                output[rows] = result[: len(output) - start]

    def _check_function(self) -> bool:
        """Checks the output shapes and that rows are independent. Returns whether the function can be captured."""
        rows = torch.arange(self._rows, device=self._inputs[0].device) % len(self._inputs[0])
        for padded, tensor in zip(self._padded, self._inputs, strict=True):
            padded[:] = tensor[0]  # Padding is real data, so the function never meets a zero quaternion.
        among_others = [result.clone() for result in self._function(*(tensor[rows] for tensor in self._inputs))]
        among_copies = self._function(*(padded[: self._rows].clone() for padded in self._padded))
        for output, mixed, alike in zip(self._outputs, among_others, among_copies, strict=True):
            if mixed.shape != (self._rows, *output.shape[1:]):
                expected = ", ".join(["envs", *map(str, output.shape[1:])])
                raise InputError(
                    f"{self.name} gave shape {list(mixed.shape)} for {self._rows} envs; expected [{expected}]"
                )
            first, alike = mixed[:1].expand_as(mixed).float(), alike.float()
            if not torch.allclose(first, alike, rtol=1e-3, atol=1e-4, equal_nan=True):
                raise InputError(
                    f"{self.name} gives one env different results for the same input; it must not draw random "
                    "numbers, mix envs or keep state (a policy keeps state and noise in its context)"
                )
            self.repeatable &= torch.allclose(first, alike, rtol=0, atol=0, equal_nan=True)
        return not (self._on_gpu and self._waits_for_gpu())

    def _waits_for_gpu(self) -> bool:
        previous = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._function(*(padded[: self._rows] for padded in self._padded))
            finally:
                torch.cuda.set_sync_debug_mode(previous)
        return any("called a synchronizing" in str(warning.message) for warning in caught)


@cache
def _workers(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "rowwise", initializer=torch.set_num_threads, initargs=(1,))


def fixed_blocks(rows: int, size: int) -> tuple[torch.Tensor, ...]:
    """Returns blocks of `size` indices that cover the rows in order. The last block is padded with the last row."""
    return torch.arange(-(-rows // size) * size).clamp(max=rows - 1).split(size)
