"""The contract in the JSON metadata of an export of holosoma."""

import json
from typing import Any

import numpy as np

from motion_lib.formats.onnx import HOLOSOMA_BODY, holosoma_body
from protomotions_eval.policies.contract_files import SourcedContract, load_contract
from protomotions_eval.policies.foreign_yaml import OUT_OF_REACH, Settings, known_layout, refuse_if, refuse_others

# The functions in holosoma.managers.observation.terms.wbt, as our terms.
_TERMS = {
    "actions": "actions",
    "base_ang_vel": "base_ang_vel",
    "base_lin_vel": "root_lin_vel",
    "dof_pos": "joint_pos",
    "dof_vel": "joint_vel",
    "motion_command": "command",
    "motion_ref_ori_b": "motion_anchor_ori_b",
    "motion_ref_pos_b": "motion_anchor_pos_b",
    "projected_gravity": "projected_gravity",
}
_FIELDS = {"dof_names": "joint_names", "kp": "stiffness", "kd": "damping", "action_scale": "action_scale"}


def contract_from_holosoma(metadata: dict[str, str]) -> SourcedContract:
    """The built-in contract, which is holosoma's default experiment, with all that the metadata says."""
    source = "the export's metadata, over the built-in contract holosoma"
    with known_layout("holosoma's metadata"):
        settings = {field: json.loads(metadata[key]) for key, field in _FIELDS.items() if key in metadata}
        if "experiment_config" in metadata:
            source = "the export's experiment_config"
            settings = _experiment(json.loads(metadata["experiment_config"]), settings["stiffness"]) | settings
    if (body := holosoma_body(metadata)) != HOLOSOMA_BODY:
        settings["anchor"] = body
    return SourcedContract(load_contract("holosoma").with_changes(**settings), source, has_exported_gains=True)


def _experiment(experiment: Settings, stiffness: list[float]) -> Settings:
    _refuse_other_control(experiment)
    robot, control = experiment["robot"], experiment["robot"]["control"]
    scale = control["action_scale"]
    if control.get("action_scales_by_effort_limit_over_p_gain"):
        efforts = robot["dof_effort_limit_list"]
        scale = [scale * (effort / gain) if gain else 0 for effort, gain in zip(efforts, stiffness, strict=True)]
    settings = {"default_joint_pos": robot["init_state"]["default_joint_angles"], "action_scale": scale}
    if control.get("clip_actions") and control["action_clip_value"] < OUT_OF_REACH:
        settings["action_clip"] = control["action_clip_value"]  # The policy observes its action unclipped.
    if "simulator" in experiment:
        sim = experiment["simulator"]["config"]["sim"]
        settings["control_fps"] = round(sim["fps"] / sim["control_decimation"], 6)
    if "observation" in experiment:
        settings["observations"] = _observations(experiment)
    return settings


def _refuse_other_control(experiment: Settings) -> None:
    kind = experiment["robot"]["control"].get("control_type", "P")
    refuse_if(kind != "P", f"the control_type {kind}")
    for action in (experiment.get("action") or {}).get("terms", {}).values():
        kind = action["func"].rpartition(":")[2]
        refuse_if(kind != "JointPositionActionTerm", f"the action {kind}")
    for term in (experiment.get("randomization") or {}).get("setup_terms", {}).values():
        params = term.get("params") or {}
        least_delay = min(params.get("ctrl_delay_step_range") or [0])
        refuse_if(least_delay and params.get("enabled", True), "a least delay above zero")


def _observations(experiment: Settings) -> list[Settings]:
    """The actor's groups side by side. Within a group, holosoma sorts the terms by their names."""
    algorithm = (experiment.get("algo") or {}).get("config") or {}
    ppo_actor = (algorithm.get("module_dict") or {}).get("actor") or {}
    bound = experiment["observation"].get("clip_observations", OUT_OF_REACH)
    terms = []
    for name in algorithm.get("actor_obs_keys") or ppo_actor.get("input_dim") or ["actor_obs"]:
        group = experiment["observation"]["groups"][name]
        steps = group.get("history_length", 1)
        history = {"history": steps, "history_start": "zeros"} if steps > 1 else {}
        terms += [_term(term, bound) | history for _, term in sorted(group["terms"].items())]
    return terms


def _term(term: Settings, bound: float) -> dict[str, Any]:
    """holosoma scales a value and then clips it, to the term's `clip` and to `bound`. Our `clip` comes first."""
    function, scale = term["func"].rpartition(":")[2], term.get("scale", 1)
    refuse_if(function not in _TERMS, f"the observation {function} (known are {', '.join(_TERMS)})")
    refuse_others(term, {"func", "scale", "noise", "clip"}, function)
    clip = np.clip(term.get("clip") or [-bound, bound], -bound, bound)
    if np.abs(clip).min() >= OUT_OF_REACH:
        return {"name": _TERMS[function], "scale": scale}
    factors = np.unique(scale)
    refuse_if(len(factors) > 1 or not factors[0], f"a clip of {function} after a scale that is zero or uneven")
    return {"name": _TERMS[function], "scale": scale, "clip": sorted((clip / factors[0]).tolist())}
