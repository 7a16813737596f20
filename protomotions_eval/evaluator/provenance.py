"""Collects all that is needed to reproduce a score."""

import copy
import hashlib
import json
import platform
import subprocess
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, cast

import torch

from motion_lib.library import ClipInfo
from protomotions_eval.env.protocol import EvalEnv
from protomotions_eval.evaluator.config import EvaluatorConfig
from protomotions_eval.policies.policy import Policy
from protomotions_eval.results.provenance import Provenance

_DISTRIBUTION = "protomotions-eval"
_DEPENDENCIES = ("mujoco", "mujoco-warp", "warp-lang", "torch", "numpy", "isaaclab", "newton")


def provenance(env: EvalEnv, policy: Policy, ranks: int) -> dict[str, Any]:
    """Returns the part of the provenance that all trials of an evaluation share."""
    return {
        "commit": _commit(),
        "checkpoint": policy.origin,
        "checkpoint_sha256": policy.digest(),
        "policy_noise": policy.noise_size > 0,
        "library_sha256": digest_of_clips(env.clips),
        **env.describe(),
        "device": device_name(env.device),
        "versions": _versions(),
        "num_envs": env.num_envs,
        "num_workers": ranks,
        "contract": policy.contract.model_dump(mode="json"),
        "contract_source": policy.contract_source,
    }


def of_trial(shared: dict[str, Any], config: EvaluatorConfig, repeatable: bool) -> Provenance:
    """Completes the provenance for one trial. `config` has its mode and seed, and the repeats that were played."""
    nudge = config.nudge_in(config.mode) if config.repeats != 1 else 0.0  # It is 0 unless some episode had one.
    settings = config.model_dump(mode="json") | {"start_nudge": nudge}
    own = {"rule": config.criteria[0].name, "seed": config.seed, "evaluator": settings, "repeatable": repeatable}
    return cast(Provenance, copy.deepcopy(shared) | own)


def digest_of_clips(clips: Iterable[ClipInfo]) -> str:
    """Returns the SHA-256 of a set of clips, whatever their names and order. It equals `MotionLib.digest`."""
    return hashlib.sha256("".join(sorted(clip.digest for clip in clips)).encode()).hexdigest()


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
    """Returns this package's commit: that of its checkout, marked if dirty, or the one that pip installed from."""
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
