"""Finds again, from a result's provenance, the settings, robot, policy and clip that gave it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from motion_lib.errors import InputError, blamed_on
from motion_lib.library import MotionLib
from protomotions_eval.motions import Motions, MotionsConfig, as_library, is_in_memory, load_motions
from protomotions_eval.policies.contract import Contract
from protomotions_eval.policies.loading import is_url, load_policy
from protomotions_eval.policies.policy import Policy
from protomotions_eval.replays.rows import Row
from protomotions_eval.robot.robot import Robot
from protomotions_eval.scoring import ScoreConfig
from protomotions_eval.sim import SimConfig

Provenance = dict[str, Any]

_SELECTION = {"motions", "only", "exclude", "skip_bad"}
_OPEN_KEYS = [
    *SimConfig.model_fields,
    *sorted(MotionsConfig.model_fields.keys() - _SELECTION),
    "robot",
    "custom_metrics",
]


def checked(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings say where and how to run, and what a result cannot hold. They cannot ask for another episode."""
    if closed := [key for key in settings if key.partition(".")[0] not in _OPEN_KEYS]:
        raise InputError(f"a replay cannot set {closed[0]!r}; it takes only {', '.join(_OPEN_KEYS)}")
    return settings


def stored_config(origin: Provenance, settings: dict[str, Any]) -> ScoreConfig:
    evaluator, reading = origin["evaluator"], (origin.get("motions") or {}).get("settings", {})
    primary = evaluator["criteria"][0]
    needed = primary["limits"].keys() & evaluator.get("custom_metrics", {})
    if missing := sorted(needed - settings.get("custom_metrics", {}).keys()):
        raise InputError(f"the rule limits your own metric {missing[0]!r}; in Python, pass it in custom_metrics")
    sim, *remarks = origin["engine"].split("-")  # As in `isaaclab-physx-attached`.
    stored = {
        **evaluator,
        **{key: value for key, value in reading.items() if key not in _SELECTION},
        **{
            "criteria": [primary],
            "extra_metrics": (),
            "custom_metrics": {},
            "save_rollouts": None,
            "reweighting": None,
        },
        "robot": origin.get("robot_path"),
        "sim": sim,
        "isaac_physics": "physx" if "physx" in remarks and settings.get("sim", sim) == sim else "newton",
        "room": origin.get("room", {}),
        "device": "cpu" if origin["device"].startswith("CPU") else None,
    }
    if "robot" not in settings and stored["robot"] is not None:
        _check_is_there(stored["robot"], "--robot")
    return ScoreConfig.load(overrides=stored | checked(settings))


def stored_robot(origin: Provenance, config: ScoreConfig) -> Robot:
    robot = config.load_robot()
    found = robot.identity
    if other := [key for key, value in origin.get("robot", {}).items() if key != "model" and found.get(key) != value]:
        raise InputError(
            f"{config.robot or 'the G1'}: the scored robot has another {other[0]}; pass that one (--robot)"
        )
    return robot


def stored_policy(origin: Provenance, given: str | Path | Policy | None) -> Policy:
    if given is None:
        # Release 0.1.0 has only the path as it was typed.
        given = origin.get("checkpoint_path") or origin["checkpoint"]
        if given is None:
            raise InputError("the scored policy had no file; in Python, pass it as policy")
        if is_url(given):  # A result may be someone else's, so it does not choose whom we call.
            raise InputError(f"{given}: the scored policy was served; give its URL or its file with --policy")
        _check_is_there(given, "--policy")
    if isinstance(given, Policy):
        policy = given
        contract = policy.contract.model_dump(mode="json")
        if other := [key for key, value in origin["contract"].items() if contract.get(key) != value]:
            raise InputError(f"the scored policy's contract has other {other[0]}; pass the policy as it was scored")
    else:
        policy = load_policy(given, _stored_contract(origin["contract"]))
    if policy.digest() != origin.get("checkpoint_sha256"):
        raise InputError(
            f"{policy.source or 'the policy'}: it is not the policy that was scored, whose SHA-256 is "
            f"{origin.get('checkpoint_sha256')}; pass that one (--policy)"
        )
    return policy


def library_with(
    row: Row, origin: Provenance, given: Motions | None, policy: Policy, robot: Robot, config: ScoreConfig
) -> MotionLib:
    """A library that holds the row's clip. A clip is known by its content, whatever it is called now."""
    fps = policy.contract.control_fps
    if is_in_memory(given):
        library = as_library(given, fps)
    else:
        paths: Any = _stored_paths(origin, policy) if given is None else given
        reading: dict[str, Any] = config.clip_settings() | {"control_fps": fps, "robot": robot, "skip_bad": True}
        by_name: dict[str, Any] = reading | {"only": [row.clip]}  # This spares reading every other file.
        with suppress(InputError):
            if _holds(library := load_motions(paths, **by_name), row):
                return library
        try:
            library = load_motions(paths, **reading)
        except InputError as error:
            raise InputError(f"{error}\nTo say where {row.clip!r} is now, pass --motions.") from None
    if not _holds(library, row):
        raise InputError(
            f"none of the clips has the frames that were scored as {row.clip!r}; pass the clip as it was (--motions), "
            "with the --fps and other clip settings of that run"
        )
    return library


def _holds(library: MotionLib, row: Row) -> bool:
    return any(clip.digest == row.clip_sha256 for clip in library.clips)


def _stored_paths(origin: Provenance, policy: Policy) -> list[str | Path]:
    if origin.get("motions") is None:
        if "motions" not in origin and policy.source is not None and policy.source.suffix.lower() == ".onnx":
            return [policy.source]
        raise InputError("the result does not say where its clips are; pass them (--motions)")
    # An embedded clip moves with its policy.
    return [policy.source or it if it == origin.get("checkpoint_path") else it for it in origin["motions"]["paths"]]


def _stored_contract(stored: dict[str, Any]) -> Contract:
    for block in stored.get("observations", ()):
        if own := [term["name"] for term in (block, *block.get("terms", ())) if term.get("function")]:
            raise InputError(f"the policy observes your own term {own[0]!r}; in Python, pass the Policy itself")
    with blamed_on("the result's contract"):
        return Contract.load(overrides=stored)


def _check_is_there(path: str, flag: str) -> None:
    if not Path(path).exists():
        raise InputError(f"{path}: it is no longer there; say where it is now with {flag}")
