"""Compiles kernels in parallel. By default Warp compiles one module at a time, as each is first launched."""

import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import warp as wp

from protomotions_eval.runtime.graph import garbage_collection_paused
from protomotions_eval.runtime.kernels import BLOCK_DIM

_MAX_THREADS = 8  # Each thread parses Warp's headers again and needs a compiler's memory.
_dry_run_lock = threading.Lock()  # Concurrent dry runs would restore each other's replacement of `Module.load`.

Variant = tuple[wp.Module, int]
"""A Warp module and the block size that it is compiled for."""


def compile_together(variants: Iterable[Variant], device: torch.device, threads: int) -> None:
    """Compiles the variants on several threads. Those that are in Warp's cache are only loaded."""
    target = wp.device_from_torch(device)
    wp.synchronize_device(target)  # Creates the device's context and stream before the threads can race to do so.
    with ThreadPoolExecutor(min(threads, _MAX_THREADS), "compiling") as pool:
        list(pool.map(lambda variant: wp.force_load(target, [variant[0]], variant[1]), dict.fromkeys(variants)))


def own_variants() -> list[Variant]:
    """Returns the variants of every kernel that this package has imported so far."""
    imported = [module for name, module in sys.modules.copy().items() if name.startswith("protomotions_eval.")]
    return [(it.module, BLOCK_DIM) for module in imported for it in vars(module).values() if isinstance(it, wp.Kernel)]


def variants_of(work: Callable[[], None], device: torch.device) -> list[Variant]:
    """Returns the variants that `work` would launch. It takes a dry run, as MuJoCo Warp creates kernels on use.

    No kernel runs, since Warp skips a launch whose module does not load. The capture holds back copies and loops.
    """
    variants: list[Variant] = []
    caller = threading.get_ident()

    def record(module: wp.Module, device: wp.Device, block_dim: int | None = None, *rest: Any, **named: Any) -> Any:
        # A call without a block size queries the compiled kernel, so it needs the real module.
        if block_dim is None or threading.get_ident() != caller:
            return load(module, device, block_dim, *rest, **named)
        variants.append((module, block_dim))
        return None

    with _dry_run_lock, garbage_collection_paused():
        load, wp.Module.load = wp.Module.load, record
        try:
            with wp.ScopedCapture(str(device), force_module_load=False):
                work()
        finally:
            wp.Module.load = load
    return variants
