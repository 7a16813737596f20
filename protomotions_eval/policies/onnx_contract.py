"""The contract in the metadata of an export of mjlab, BeyondMimic or holosoma."""

import json
from typing import Any

import numpy as np

from motion_lib.errors import InputError
from protomotions_eval.policies.contract import Contract
from protomotions_eval.policies.foreign_yaml import known_layout

_REQUIRED = ("joint_names", "observation_names", "default_joint_pos", "action_scale")
_PER_JOINT = {
    "default_joint_pos": "default_joint_pos",
    "action_scale": "action_scale",
    "stiffness": "joint_stiffness",
    "damping": "joint_damping",
}
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def holosoma_settings(metadata: dict[str, str]) -> dict[str, Any]:
    """What its JSON metadata adds to the built-in contract."""
    fields = {"dof_names": "joint_names", "kp": "stiffness", "kd": "damping", "action_scale": "action_scale"}
    with known_layout("holosoma's metadata"):
        settings = {field: json.loads(metadata[key]) for key, field in fields.items() if key in metadata}
        if "experiment_config" in metadata:
            robot = json.loads(metadata["experiment_config"])["robot"]
            settings["default_joint_pos"] = robot["init_state"]["default_joint_angles"]
            scale = robot["control"]["action_scale"]
            if robot["control"].get("action_scales_by_effort_limit_over_p_gain") and "action_scale" not in settings:
                scale = (scale * np.divide(robot["dof_effort_limit_list"], settings["stiffness"])).tolist()
            settings.setdefault("action_scale", scale)
    return settings


def contract_from_metadata(metadata: dict[str, str]) -> Contract:
    """Lists are separated by commas, and lists inside lists by semicolons."""
    if missing := [key for key in _REQUIRED if key not in metadata]:
        raise InputError(f"its metadata lacks {', '.join(missing)}; pass --contract")
    joint_names = metadata["joint_names"].split(",")
    settings: dict[str, Any] = {
        "joint_names": joint_names,
        "observations": _terms(metadata),
        "anchor": metadata.get("anchor_body_name"),
        "action_mode": metadata.get("action_mode", "default_offset"),
    }
    for field, key in _PER_JOINT.items():
        if key in metadata:
            settings[field] = _per_joint(_numbers(metadata[key], ",", key), len(joint_names))
    return Contract.load(overrides=settings)


def _terms(metadata: dict[str, str]) -> list[dict[str, Any]]:
    names = metadata["observation_names"].split(",")

    def column(key: str, default: str) -> list[list[float]]:
        entries = metadata[key].split(",") if key in metadata else [default] * len(names)
        if len(entries) != len(names):
            raise InputError(f"its {key} has {len(entries)} entries for {len(names)} terms; export it again")
        return [_numbers(entry, ";", key) for entry in entries]

    scales = column("observation_terms_scale", "1")
    bounds = np.clip(column("observation_terms_clip", "-inf;inf"), -_FLOAT32_MAX, _FLOAT32_MAX)
    # BeyondMimic and mjlab name the history differently, and write 0 for none.
    history_key = next((key for key in metadata if key.startswith("observation_") and "history_length" in key), "")
    return [
        {
            "name": name,
            "scale": scale[0] if len(scale) == 1 else scale,
            "clip": None if np.abs(clip).min() == _FLOAT32_MAX else clip.tolist(),
            "history": max(history[0], 1),
        }
        for name, scale, clip, history in zip(names, scales, bounds, column(history_key, "1"), strict=True)
    ]


def _numbers(text: str, separator: str, key: str) -> list[float]:
    try:
        return [float(entry) for entry in text.split(separator)]
    except ValueError:
        raise InputError(f"its {key} is not a list of numbers; export it again") from None


def _per_joint(values: list[float], joints: int) -> float | list[float]:
    """Some exporters write one value for all joints, and wbc-mjlab's writes the whole list several times over."""
    if len(values) == 1:
        return values[0]
    return values[:joints] if values == values[:joints] * (len(values) // joints) else values
