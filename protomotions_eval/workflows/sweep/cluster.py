"""Workers as Ray actors. Clips go out and results come back through Ray."""

import logging
import math
import os
import pkgutil
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from motion_lib.errors import InputError
from protomotions_eval.reporting.webhook import URL_VARIABLE
from protomotions_eval.workflows.sweep.target import SweepTarget
from protomotions_eval.workflows.sweep.worker import Worker

try:
    import ray
    from ray import cloudpickle
except ImportError:
    raise InputError("--ray and --workers need Ray; run pip install -e '.[ray]' in the checkout") from None

_CONNECT_TIMEOUT = 10.0  # s


class Shares(NamedTuple):
    """The number of workers, and the CPUs and GPUs that each one reserves."""

    workers: int
    cpus: float
    gpus: float


class _Actor:
    """Takes requests as bytes, because Ray would deliver arrays read-only, which torch does not accept."""

    def __init__(self, target: SweepTarget, threads: int) -> None:
        target.config = target.config.model_copy(update={"threads": target.config.threads or threads})
        self._worker = Worker(target)

    def answer(self, request: bytes) -> Any:
        return self._worker.answer(*cloudpickle.loads(request))


class RayWorker:
    def __init__(self, target: SweepTarget, shares: Shares) -> None:
        actor = ray.remote(num_cpus=shares.cpus, num_gpus=shares.gpus)(_Actor)
        self._actor = actor.remote(target, math.ceil(shares.cpus))

    def ask(self, *request: Any) -> Future:
        return self._actor.answer.remote(cloudpickle.dumps(request)).future()

    def explain(self, error: BaseException) -> str:
        """Keeps the last line of Ray's long message, which holds the cause."""
        return f"{type(error).__name__}: {str(error).strip().splitlines()[-1]:.300}"

    def stop(self) -> None:
        ray.kill(self._actor)


@contextmanager
def ray_workers(target: SweepTarget) -> Iterator[tuple[Callable[[], RayWorker], int]]:
    """Yields a function that starts a worker, and the number of workers. A caller's own Ray connection stays open."""
    config = target.config
    if ":" in (config.device or ""):
        raise InputError(f"Ray hands out the GPUs, so {config.device} cannot be; use CUDA_VISIBLE_DEVICES to choose")
    with ExitStack() as stack:
        target.has_local_workers = not ray.is_initialized() and config.ray in (None, "local")
        if not ray.is_initialized():
            stack.enter_context(local_cluster() if target.has_local_workers else _connection(config.ray))
        machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        on_gpu = config.sim != "mujoco" and config.device != "cpu" and any(it.get("GPU") for it in machines)
        if config.device == "cuda" and not on_gpu:
            raise InputError("Ray has no GPU for this simulator; use --device cpu, or a cluster with GPUs")
        shares = divide_resources(machines, config.workers, on_gpu)
        yield partial(RayWorker, target, shares), shares.workers


def divide_resources(machines: Sequence[Mapping[str, float]], workers: int | None, on_gpu: bool) -> Shares:
    """Returns the largest equal shares with which all workers can start at once. A GPU worker gets at most one CPU."""
    usable = [it for it in machines if it.get("CPU") and (it.get("GPU") or not on_gpu)]
    if not usable:
        raise InputError("the Ray cluster has no machine with a CPU to run on; start its workers first")
    slots = [int(it["GPU"]) if on_gpu else 1 for it in usable]
    workers = workers or sum(slots)
    per_slot = math.ceil(workers / sum(slots))
    cpus = min(it["CPU"] / (count * per_slot) for it, count in zip(usable, slots, strict=True))
    return Shares(workers, _round_down(min(cpus, 1) if on_gpu else cpus), _round_down(1 / per_slot) if on_gpu else 0)


def _round_down(share: float) -> float:
    """Rounds to an amount that Ray accepts: a whole number or, below 1, a multiple of 0.0001."""
    return math.floor(share) or math.floor(share * 10_000) / 10_000


@contextmanager
def local_cluster() -> Iterator[None]:
    """Runs a cluster that listens only on loopback and contacts nothing outside. Ray has no option for either.

    Ray binds to every interface unless clusters are off, as they are on macOS and Windows. And even with the dashboard
    and usage reporting off, the dashboard's process starts and asks three clouds' metadata services where it is.
    """
    with ExitStack() as undo:
        undo.callback(os.environ.update, dict(os.environ))
        undo.callback(os.environ.clear)  # Callbacks run in reverse, so this comes before the update.
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        os.environ.pop(URL_VARIABLE, None)  # Ray's processes do not need the webhook's secret.
        for owner_name, name, replacement in (
            ("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", False),
            ("ray._private.node:Node", "start_api_server", lambda *arguments, **keywords: None),
        ):
            owner = pkgutil.resolve_name(owner_name)
            # If Ray has renamed the attribute, `getattr` raises, so Ray never starts without the replacement.
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        with _connection("local", include_dashboard=False):
            yield


@contextmanager
def _connection(address: str, **options: Any) -> Iterator[None]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.port is not None:  # Ray would try a mistyped address for many minutes.
            socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT).close()
        ray.init(address, logging_level=logging.ERROR, **options)
    except (OSError, ValueError) as error:
        raise InputError(f"--ray {address}: cannot connect ({error}); check the address with `ray status`") from None
    try:
        yield
    finally:
        ray.shutdown()
