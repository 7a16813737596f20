"""The processes of a run: how they are started, which of them holds the folder, and which reports an error."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from lightning.fabric import Fabric
from lightning.fabric.loggers import Logger
from lightning.fabric.plugins import environments
from lightning.fabric.utilities import rank_zero_only
from torch import cuda

from agents.config import TrainConfig
from motion_lib.errors import InputError, counted
from protomotions_eval.sim.engines import choose_device
from protomotions_eval.utils.files import exclusive

ErrorReporter = Callable[[], AbstractContextManager[None]]
"""Makes a context that reports any error raised inside it, for example to a webhook."""

# In Fabric's order of priority, since torchrun may run inside a SLURM job. The variable counts a node's processes.
_LAUNCHERS = (
    ("torchrun", environments.TorchElasticEnvironment, "LOCAL_WORLD_SIZE"),
    ("SLURM", environments.SLURMEnvironment, "SLURM_NTASKS_PER_NODE"),
    ("jsrun", environments.LSFEnvironment, ""),
    ("MPI", environments.MPIEnvironment, ""),
)
_UNREPORTED, _REPORTING_LOCK = ".no-error-reported", ".reporting.lock"


class Layout(NamedTuple):
    nodes: int
    ranks_per_node: int
    launcher: str | None
    """The launcher that started the processes. None: rank 0 starts the others."""


def find_layout(ranks: int | None) -> Layout:
    """Returns the layout of the processes that a launcher has started or, without one, `ranks` on this machine."""
    for name, kind, per_node_variable in _LAUNCHERS:
        if not kind.detect():
            continue
        try:
            launcher = kind()
            total = launcher.world_size()
            per_node = int(os.environ.get(per_node_variable, min(ranks or total, total)))
            if ranks not in (None, per_node):
                raise InputError(
                    f"ranks is {ranks}, but {name} has started {counted(per_node, 'task')} on this node; remove ranks, "
                    f"or start {ranks} with srun --ntasks-per-node={ranks} or torchrun --nproc-per-node={ranks}"
                )
            if total % per_node:
                raise InputError(f"{name}'s {total} tasks are not {per_node} on every node; start as many on each")
            if total > 1:
                launcher.validate_settings(per_node, total // per_node)
        except InputError:
            raise
        except (RuntimeError, ValueError) as error:
            raise InputError(f"{name}'s tasks cannot be followed: {error}") from None
        return Layout(total // per_node, per_node, name)
    return Layout(1, ranks or 1, None)


def launch(config: TrainConfig, layout: Layout, logger: Logger) -> Fabric:
    """Starts Fabric, and returns once all ranks have connected."""
    device, ranks = choose_device(config), layout.ranks_per_node
    devices: int | list[int] = ranks
    if device.type == "cuda" and ranks == 1:
        devices = [device.index]
    elif device.type == "cuda" and (device.index or ranks > cuda.device_count()):
        raise InputError(
            f"{ranks} ranks on a node use its GPUs 0 to {ranks - 1}, but the device is {device} and this process sees "
            f"{counted(cuda.device_count(), 'GPU')}; let every task see all of them, and remove --device"
        )
    strategy = "ddp" if layout.nodes * ranks > 1 else "auto"
    fabric = Fabric(accelerator=device.type, devices=devices, num_nodes=layout.nodes, strategy=strategy, loggers=logger)
    fabric.launch()
    return fabric


def reported_by_rank_zero(reporter: ErrorReporter) -> AbstractContextManager[None]:
    """Reports errors on rank 0 only. Use it before the ranks have connected, when all of them get the same errors."""
    return reporter() if rank_zero_only.rank == 0 else nullcontext()  # type: ignore[attr-defined]


@contextmanager
def holding_folder(fabric: Fabric, out: Path, reporter: ErrorReporter) -> Iterator[None]:
    """Keeps other runs out of the folder, and has the first rank that fails inside the block report its error.

    A rank that fails cannot tell the others, which may be waiting for it in a collective. So the right to report is a
    file, which rank 0 makes and only one rank can remove.
    """
    with ExitStack() as held:
        with reported_by_rank_zero(reporter):
            refusal = None
            if fabric.is_global_zero:
                try:
                    held.enter_context(exclusive(out, "another run is training here; stop it, or choose another --out"))
                    (out / _UNREPORTED).touch()
                    held.callback((out / _UNREPORTED).unlink, missing_ok=True)
                except InputError as error:
                    refusal = str(error)
            if refusal := fabric.broadcast(refusal):
                raise InputError(refusal)
        try:
            yield
        except Exception:
            with ExitStack() as reporting:
                # The lock makes the other ranks wait. A launcher kills every rank as soon as one has exited.
                with suppress(OSError):
                    if fabric.world_size > 1:
                        reporting.enter_context(FileLock(out / _REPORTING_LOCK))
                with suppress(OSError):
                    (out / _UNREPORTED).unlink()
                    reporting.enter_context(reporter())
                raise
