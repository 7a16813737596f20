"""Compiles kernels side by side. Left alone, Warp compiles one module at a time, as each is first launched."""

import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
import warp as wp

from protomotions_eval.runtime.graph import garbage_collection_paused
from protomotions_eval.runtime.kernels import BLOCK_DIM

_MAX_THREADS = 8  # Each parses Warp's headers anew, and holds a compiler's memory.
_one_rehearsal = threading.Lock()  # A second would save the first one's stand-in as the original.

Variant = tuple[wp.Module, int]
"""A module and a block size, which is compiled into it."""


def compile_together(variants: Iterable[Variant], device: torch.device, threads: int) -> None:
    """Those that are in Warp's cache are only loaded."""
    target = wp.device_from_torch(device)
    wp.synchronize_device(target)  # Warp makes a device's context and stream on first use, which threads would race to.
    with ThreadPoolExecutor(min(threads, _MAX_THREADS), "compiling") as pool:
        list(pool.map(lambda variant: wp.force_load(target, [variant[0]], variant[1]), dict.fromkeys(variants)))


def own_variants() -> list[Variant]:
    """Of all that has been imported of this package."""
    imported = [module for name, module in sys.modules.copy().items() if name.startswith("protomotions_eval.")]
    return [(it.module, BLOCK_DIM) for module in imported for it in vars(module).values() if isinstance(it, wp.Kernel)]


def variants_of(work: Callable[[], None], device: torch.device) -> list[Variant]:
    """What `work` would launch. MuJoCo Warp makes its kernels as it goes, so only a rehearsal can tell.

    No kernel runs, since Warp skips a launch whose module does not load. The capture holds back copies and loops.
    """
    variants: list[Variant] = []
    caller = threading.get_ident()

    def note(module: wp.Module, device: wp.Device, block_dim: int | None = None, *rest: Any, **named: Any) -> Any:
        # Without a block size it is no launch, but a question about the compiled kernel.
        if block_dim is None or threading.get_ident() != caller:
            return load(module, device, block_dim, *rest, **named)
        variants.append((module, block_dim))
        return None

    with _one_rehearsal, garbage_collection_paused():
        load = wp.Module.load
        with mock.patch.object(wp.Module, "load", note), wp.ScopedCapture(str(device), force_module_load=False):
            work()
    return variants
