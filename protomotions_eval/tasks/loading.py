"""Tasks and camera policies by name."""

import pkgutil
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

import torch

from motion_lib.errors import InputError
from motion_lib.paths import user_path
from protomotions_eval.policies.chunks import ChunkPolicy
from protomotions_eval.policies.loading import is_url
from protomotions_eval.tasks.task import Task

ENTRY_POINTS = "protomotions_eval.tasks"
_BUILT_IN = {"touch": "protomotions_eval.tasks.touch:TOUCH", "navigate": "protomotions_eval.tasks.navigate:NAVIGATE"}
_SOURCES = "a LeRobot checkpoint's folder, an http:// URL, or `expert`"

PolicySource = str | Path | Sequence[str]


def load_task(name: str) -> Task:
    """One of ours, or one that an installed package lists under the entry point group `protomotions_eval.tasks`."""
    known = {point.name: point.value for point in metadata.entry_points(group=ENTRY_POINTS)} | _BUILT_IN
    if name not in known:
        raise InputError(f"unknown task {name!r}; choose from {', '.join(sorted(known))}")
    task = pkgutil.resolve_name(known[name])
    if not isinstance(task, Task):
        raise InputError(f"the entry point of task {name!r} must name a Task, and {known[name]} is none")
    return task


def load_chunk_policy(
    source: PolicySource,
    task: Task,
    device: torch.device,
    stateless: bool = False,
    image_size: tuple[int, int] | None = None,
) -> ChunkPolicy:
    """Opens `expert`, a LeRobot checkpoint's folder, or the URLs of servers that host one policy."""
    if not isinstance(source, str | Path | Sequence):
        raise InputError(f"a {type(source).__name__} is no camera policy; give an instance of ChunkPolicy, {_SOURCES}")
    sources = [str(name) for name in ([source] if isinstance(source, str | Path) else source)]
    if sources and all(map(is_url, sources)):
        from protomotions_eval.remote.client import connect

        return connect(sources, stateless=stateless, image_size=image_size)
    if len(sources) != 1:
        raise InputError("give one policy, or several URLs")
    if sources == ["expert"]:
        if task.expert is None:
            raise InputError(f"task {task.name} has no scripted expert; give a LeRobot checkpoint's folder or a URL")
        return task.expert(task)
    folder = user_path(sources[0])
    if folder.is_file():
        raise InputError(f"{folder}: it is a file; give {_SOURCES}, and a tracker as --tracker")
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder; give {_SOURCES}")
    from protomotions_eval.lerobot.policy import load_lerobot

    return load_lerobot(folder, device)
