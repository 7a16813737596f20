"""All that is needed to reproduce a score."""

import json
import platform
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.config import EvaluatorConfig
from protomotions_eval.policies.policy import Policy

_DISTRIBUTION = "protomotions-eval"
_DEPENDENCIES = ("mujoco", "mujoco-warp", "warp-lang", "torch", "numpy", "isaaclab", "newton")


def provenance(env: TrackingEnv, policy: Policy, ranks: int) -> dict[str, Any]:
    return {
        "commit": _commit(),
        "checkpoint": policy.origin,
        "checkpoint_sha256": policy.digest(),
        "policy_noise": policy.noise_size > 0,
        "library_sha256": env.motion_lib.digest,
        "skipped_files": list(env.motion_lib.skipped),
        "engine": env.sim.name,
        "device": device_name(env.device),
        "versions": _versions(),
        "num_envs": env.num_envs,
        "num_workers": ranks,
        "cpu_threads": env.sim.threads,
        "robot": env.robot.identity,
        "room": env.sim.room.model_dump(),
        "physics_timestep": env.sim.model.opt.timestep,
        "contract": policy.contract.model_dump(mode="json"),
        "contract_source": policy.contract_source,
    }


def settings(config: EvaluatorConfig) -> dict[str, Any]:
    """The part that differs between the trials of one evaluation."""
    nudge = config.nudge_in(config.mode) if config.repeats != 1 else 0.0  # Zero unless some episode had one.
    return {
        "rule": config.criteria[0].name,
        "seed": config.seed,
        "evaluator": config.model_dump(mode="json", include=set(EvaluatorConfig.model_fields)) | {"start_nudge": nudge},
    }


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"


@cache
def _versions() -> dict[str, str | None]:
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in (_DISTRIBUTION, *_DEPENDENCIES)}
    return {"python": platform.python_version()} | {name: it.version if it else None for name, it in installed.items()}


@cache
def _commit() -> str | None:
    """This package's commit: its checkout's, marked if it has changes, or the one that pip installed from."""
    checkout = Path(__file__).parents[2]
    if (checkout / ".git").exists():
        describe = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        try:
            return subprocess.run(describe, capture_output=True, text=True, check=False).stdout.strip() or None
        except FileNotFoundError:
            return None
    for installed in metadata.distributions(name=_DISTRIBUTION):
        return json.loads(installed.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    return None
