"""Isaac Sim's runtime, which PhysX needs and Newton does not."""

import sys
from contextlib import ExitStack

from isaaclab.app import launch_simulation
from isaaclab.utils.version import has_kit
from isaaclab_physx.physics import PhysxCfg

from motion_lib.errors import InputError

_RUNNING = ExitStack()  # Left open: Kit starts only once in a process.


def start_kit() -> None:
    if has_kit():
        return
    if "pxr" in sys.modules:
        raise InputError("Isaac Sim must start before anything imports USD; run isaac_physics=physx in a new process")
    _RUNNING.enter_context(launch_simulation(PhysxCfg()))
