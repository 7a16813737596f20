"""Starts Kit, Isaac Sim's runtime, which PhysX needs and Newton does not."""

import atexit
import signal
import sys
from contextlib import ExitStack, suppress

import torch
from isaaclab.app import launch_simulation
from isaaclab.utils.version import has_kit
from isaaclab_physx.physics import PhysxCfg

from motion_lib.errors import InputError
from protomotions_eval.utils.exits import exit_status

_RUNNING = ExitStack()  # It stays open until exit, because Kit starts only once in a process.


def start_kit(device: torch.device) -> None:
    """Starts Kit on `device`. By default, Isaac Lab would put PhysX and torch on GPU 0 on every rank."""
    if has_kit():
        return
    if "pxr" in sys.modules:
        raise InputError("Isaac Sim must start before anything imports USD; run isaac_physics=physx in a new process")
    on_ctrl_c = signal.getsignal(signal.SIGINT)
    _RUNNING.enter_context(launch_simulation(PhysxCfg(), {"device": str(device)}))
    signal.signal(signal.SIGINT, on_ctrl_c)  # Isaac Lab has replaced it with Python's default.
    atexit.register(_close_with_error_status)


def _close_with_error_status() -> None:
    """Exits with the command's status, before Isaac Lab's own exit handler would end the process with 0."""
    if status := exit_status.get():
        sys.stdout.flush()  # Kit ends the process without Python's own shutdown.
        with suppress(SystemExit), _RUNNING:
            raise SystemExit(status)  # `launch_simulation` closes Kit with the status of this exception.
