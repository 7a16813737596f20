"""Warp kernels over torch tensors."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import warp as wp

from motion_lib.errors import InputError

BLOCK_DIM = 64
"""The number of threads in a block, for every kernel of this package."""


def open_device(name: str | None) -> torch.device:
    """Starts Warp on the named device. None: the current GPU if there is one, else the CPU."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise InputError(f"device {name}: PyTorch finds no such GPU; use --device cpu or a CUDA build of PyTorch")
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    # By default Warp prints a banner and a line for each of some sixty modules.
    if wp.config.log_level == wp.LOG_INFO:
        wp.config.log_level = wp.LOG_WARNING
    if device.type == "cuda":
        wp.init()
    else:
        _start_warp_quietly()
    return device


@cache
def _start_warp_quietly() -> None:
    """Starts Warp with stderr muted. Without a GPU driver, its native library warns there whatever the settings."""
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            wp.init()
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def bind(kernel: Any, dim: int | Sequence[int], device: torch.device, *arguments: Any) -> Callable[[], None]:
    """Returns a launch that is cheap to repeat. It holds the tensors' addresses, so change them only in place."""
    views = [_view(value, parameter.type) for value, parameter in zip(arguments, kernel.adj.args, strict=True)]
    launch = wp.launch(kernel, dim, views, device=wp.device_from_torch(device), record_cmd=True, block_dim=BLOCK_DIM)
    launch.keep_alive = views
    return launch.launch


def pack(struct: Any, **fields: Any) -> Any:
    """Returns an instance of a Warp struct whose arrays are views of the given tensors."""
    instance = struct()
    for name, variable in struct.vars.items():
        setattr(instance, name, _view(fields[name], variable.type))
    return instance


def floats(values: Any, device: torch.device) -> torch.Tensor:
    return torch.as_tensor(np.asarray(values, dtype=np.float32), device=device)


def ints(values: Any, device: torch.device) -> torch.Tensor:
    return torch.as_tensor(np.asarray(values, dtype=np.int32), device=device)


def _view(value: Any, declared: Any) -> Any:
    return wp.from_torch(value, dtype=declared.dtype, requires_grad=False) if isinstance(value, torch.Tensor) else value
