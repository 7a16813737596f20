"""Opens the inputs of a run, whether they are files, objects or the URLs of served policies."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from motion_lib.errors import InputError, error_context
from motion_lib.library import MotionLib
from motion_lib.paths import user_path
from protomotions_eval.env.robot_env import check_contract
from protomotions_eval.model.contract import Contract
from protomotions_eval.model.motions import as_library, is_in_memory, load_motions
from protomotions_eval.policies.contract_files import SourcedContract, choose_contract
from protomotions_eval.policies.loading import load_policy_file
from protomotions_eval.policies.policy import Policy
from protomotions_eval.tasks.config import TrackingConfig
from protomotions_eval.tasks.policy import ChunkPolicy
from protomotions_eval.tasks.task import Task
from protomotions_eval.utils.files import is_url

_SOURCES = "a LeRobot checkpoint's folder, an http:// URL, or `expert`"

PolicySource = str | Path | Sequence[str]


def load_policy(path: str | Path, contract: Contract | str | Path | None = None) -> Policy:
    """Opens a checkpoint of ours or of rsl_rl, an ONNX export, TorchScript, or the URL of a served tracker.

    Args:
        contract: A `Contract`, or what `load_contract` opens. None: what the file or its run's folder says.
    """
    if not is_url(path):
        return load_policy_file(path, contract)
    from protomotions_eval.integrations.remote.client import RemoteTracker

    served = RemoteTracker(str(path))
    own = partial(SourcedContract, served.contract, "the server")
    served.contract, served.contract_source, _ = choose_contract(contract, own)
    return served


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
        from protomotions_eval.integrations.remote.client import connect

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
    from protomotions_eval.integrations.lerobot.policy import load_lerobot

    return load_lerobot(folder, device)


def open_inputs(
    schema: type[TrackingConfig],
    policy: str | Path | Policy,
    motions: Any,
    config: str | Path | None,
    settings: dict[str, Any],
) -> tuple[Policy, MotionLib, Any]:
    """Returns the policy, the library and the validated settings, given the arguments of `score`."""
    in_memory = is_in_memory(motions)
    options = schema.load(config, settings if in_memory or motions is None else settings | {"motions": motions})
    if not isinstance(policy, Policy):
        policy = load_policy(policy, options.contract)
    elif options.contract is not None:
        raise InputError("a Policy has its contract already; pass the contract to load_policy instead")
    robot = options.load_robot()
    with error_context(policy.source or "the policy"):
        check_contract(policy.contract, robot)
    control_fps = policy.contract.control_fps
    if in_memory:
        options = options.model_copy(update={"motions": None})
        return policy, as_library(motions, control_fps, robot), options
    paths = options.motions
    if paths is None and policy.source is not None and policy.source.suffix.lower() == ".onnx":
        paths = (policy.source,)
    if paths is None:
        raise InputError("there are no clips to score; pass motions (--motions)")
    motion_lib = load_motions(paths, control_fps=control_fps, robot=robot, **options.clip_settings())
    return policy, motion_lib, options.model_copy(update={"motions": paths})
