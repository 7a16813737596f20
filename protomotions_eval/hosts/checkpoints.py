"""The checkpoints in a run's folder: which files they are, and the iteration of each."""

import re
from contextlib import suppress
from pathlib import Path

from motion_lib.errors import InputError
from motion_lib.formats.torch_file import load_torch
from protomotions_eval.policies.checkpoint import SUFFIX, Checkpoint
from protomotions_eval.policies.policy import Policy
from protomotions_eval.policies.rsl_rl import RslActor

# Only the first that matches counts: beside each model_N.pt, mjlab exports the same policy to ONNX.
PATTERNS = ("model_*.pt", f"*{SUFFIX}", "*.onnx", "*.pt")
# As in model_500, policy-500 and iter500; not as in policy_g1 or 2026-01-31_10-00-00.
_NUMBERED = re.compile(r"(?:^|_|[a-z][-=]|iter|step|epoch)(\d{1,18})$", re.IGNORECASE)


def find_checkpoints(run: Path, pattern: str | None, avoid: Path) -> dict[Path, str]:
    """Each file with its stamp, in the order of their iterations, or else of their writing."""
    for candidate in PATTERNS if pattern is None else [pattern]:
        found = []
        for path in run.glob(candidate):
            hidden = any(part.startswith(".") for part in path.relative_to(run).parts)
            with suppress(FileNotFoundError):  # A trainer may delete its older checkpoints at any time.
                if path.is_file() and not hidden and not path.resolve().is_relative_to(avoid):
                    found.append((_number_in_name(path) or 0, path.stat().st_mtime_ns, path))
        if found:
            return {path: stamp_of(path) for *_, path in sorted(found)}
    return {}


def stamp_of(path: Path) -> str:
    """Changes whenever the file does, or the weights that torch's ONNX exporter puts beside it."""
    parts = []
    for file in (path, path.with_name(f"{path.name}.data")):
        with suppress(FileNotFoundError):
            status = file.stat()
            parts.append(f"{status.st_size}:{status.st_mtime_ns}")
    return " ".join(parts)


def iteration_of(path: Path, policy: Policy) -> int | None:
    """The one that the file stores, or else the number that its name ends in."""
    stored = None
    if path.suffix.lower() == SUFFIX:
        counters = Checkpoint.read(path).header.trainer.get("counters")
        stored = counters.get("epoch") if isinstance(counters, dict) else None
    elif isinstance(policy.module, RslActor):
        stored = load_torch(path).get("iter")
    return stored if isinstance(stored, int) and 0 <= stored < 10**18 else _number_in_name(path)


def check_pattern(pattern: str) -> None:
    parts = Path(pattern).parts
    if not parts or Path(pattern).is_absolute() or ".." in parts:
        raise InputError(f"the pattern {pattern!r} must lie inside the run's folder, like 'exported/*.onnx'")
    if any("**" in part and part != "**" for part in parts):
        raise InputError(f"in the pattern {pattern!r}, ** must stand for whole folders, like '**/*.pt'")


def _number_in_name(path: Path) -> int | None:
    # mjlab names its export after the run, whose name may end in a number such as a seed.
    match = None if path.stem == path.parent.name else _NUMBERED.search(path.stem)
    return None if match is None else int(match[1])
