"""Reads the contract from the metadata of an ONNX export of mjlab, BeyondMimic or holosoma."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from motion_lib.errors import InputError, error_context
from motion_lib.formats.onnx import HOLOSOMA_BODY, holosoma_body
from protomotions_eval.model.contract import Contract, JointMap, Term
from protomotions_eval.model.mjcf import per_joint
from protomotions_eval.model.robot import g1
from protomotions_eval.policies import foreign_yaml, run_params
from protomotions_eval.policies.contract_files import SourcedContract, load_contract
from protomotions_eval.policies.foreign_yaml import UNBOUNDED, Settings, has_key, known_layout, read_settings, refuse_if

_REQUIRED = ("joint_names", "observation_names", "default_joint_pos", "action_scale")
_PER_JOINT = {
    "default_joint_pos": "default_joint_pos",
    "action_scale": "action_scale",
    "stiffness": "joint_stiffness",
    "damping": "joint_damping",
}
_ROUNDING = 6e-4  # The metadata holds three decimals.
# The metadata may differ from its own run's settings by this much. Training can move the default pose by 0.01 rad.
_TOLERANCES = {"default_joint_pos": 0.02, "action_scale": _ROUNDING}
_OTHER_RUN = "if it belongs to another run, move the export away from it; otherwise pass --contract"

# Maps the functions in holosoma.managers.observation.terms.wbt to our terms.
_HOLOSOMA_TERMS = {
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
_HOLOSOMA_FIELDS = {"dof_names": "joint_names", "kp": "stiffness", "kd": "damping", "action_scale": "action_scale"}


def contract_from_metadata(metadata: dict[str, str]) -> SourcedContract:
    """Parses the metadata of mjlab and BeyondMimic, where commas separate lists and semicolons nested lists."""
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
    source = "the export's metadata (which states no rate)"
    return SourcedContract(Contract.load(overrides=settings), source, has_exported_gains=True)


def completed_by_run(exported: Contract, run: Path) -> SourcedContract | None:
    """Completes an export's contract from the run's files. Returns None if the folder has none of them.

    No metadata has the control rate or the runner's action clipping. The metadata of BeyondMimic and of older mjlab
    releases also lacks the observations' scales and clips.
    """
    params = run_params.params_folder(run)
    deploy_files = (run / "deploy.yaml", run / "params/deploy.yaml")
    if (file := params / "env.yaml").is_file():
        with error_context(file), known_layout("a run's env.yaml"):
            contract = _with_env(exported, run_params.export_settings(read_settings(file), exported))
    elif deploy_file := next((it for it in deploy_files if has_key(it, "joint_ids_map")), None):
        with error_context(file := deploy_file), known_layout("Unitree's deploy.yaml"):
            deployed = run_params.contract_from_deploy(read_settings(file))
            terms = _agreed_terms(exported, deployed.observations)
            contract = exported.with_changes(observations=terms, control_fps=deployed.control_fps)
    elif (file := params / "agent.yaml").is_file():
        contract = exported
    else:
        return None
    source = f"the export's metadata, amended by {file.relative_to(run).as_posix()}"
    return SourcedContract(run_params.with_run_settings(contract, params), source, has_exported_gains=True)


def _with_env(exported: Contract, trained: Settings) -> Contract:
    """Merges the settings of a run's `env.yaml` into its export's contract. Where they agree, the export's stay."""
    changes: Settings = {"observations": _agreed_terms(exported, Contract.load(overrides=trained).observations)}
    if exported.anchor and trained.get("anchor", exported.anchor) != exported.anchor:
        raise InputError(f"its anchor is {trained['anchor']} and the export's is {exported.anchor}; {_OTHER_RUN}")
    names = exported.joint_names
    assert isinstance(names, tuple)
    for setting in filter(trained.get, _PER_JOINT):
        if getattr(exported, setting) is None and names != g1().joint_names:
            changes[setting] = _matching(trained[setting], names)
            continue
        stated = _stated(exported, setting, names)
        values = per_joint(setting, _matching(trained[setting], names), names, stated)
        joint = np.abs(values - stated).argmax()
        if abs(values[joint] - stated[joint]) <= _TOLERANCES.get(setting, _ROUNDING):
            continue
        if setting in _TOLERANCES:
            raise InputError(
                f"its {setting} for {names[joint]} is {values[joint]:g} and the export's is {stated[joint]:g}; "
                + _OTHER_RUN
            )
        # Exporters have listed gains out of order, as placeholders, and as one env's random draw.
        changes[setting] = values.tolist()
    return exported.with_changes(**changes)


def _stated(exported: Contract, setting: str, names: tuple[str, ...]) -> np.ndarray:
    """Returns the export's values [joints]. A G1 export without gains, such as wbc-mjlab's, gets the robot's."""
    if (value := getattr(exported, setting)) is None:
        return getattr(JointMap(exported, g1()), f"robot_{setting}")
    return per_joint(setting, value, names, 0)


def _matching(value: Any, names: tuple[str, ...]) -> Any:
    """Drops the patterns of a per-joint setting that match no joint. mjlab allows such patterns."""
    if not isinstance(value, dict):
        return value
    return {pattern: it for pattern, it in value.items() if any(re.fullmatch(pattern, name) for name in names)}


def _agreed_terms(exported: Contract, trained: tuple[Term, ...]) -> tuple[Term, ...]:
    """Checks the run's terms against the export's. Returns the export's if they are equal, or else the run's."""
    members = [(member, block.history) for block in trained for member in block.members]
    if len(members) != len(exported.observations):
        raise InputError(f"it has {len(members)} terms and the export has {len(exported.observations)}; {_OTHER_RUN}")
    is_same = not any(block.terms for block in trained)
    for stated, (term, history) in zip(exported.observations, members, strict=True):
        # mjlab's term base_lin_vel is a sensor at the IMU or a function of the root, and only the run says which.
        if stated.name != term.name and (stated.name, term.name) != ("base_lin_vel", "root_lin_vel"):
            raise InputError(f"it has the term {term.name} where the export has {stated.name}; {_OTHER_RUN}")
        is_same &= stated.name == term.name
        for setting, value in (("scale", term.scale), ("clip", term.clip), ("history", history)):
            difference = _difference(getattr(stated, setting), value)
            if difference > _ROUNDING and setting in stated.model_fields_set:
                raise InputError(f"its {setting} of {term.name} is not the one in the export's metadata; {_OTHER_RUN}")
            is_same &= difference == 0
    return exported.observations if is_same else trained


def _difference(first: Any, second: Any) -> float:
    """Returns the largest difference between two settings, each of which is None, a number or a tuple."""
    if first is None or second is None or len({np.size(first), np.size(second)} - {1}) > 1:
        return 0 if first == second else np.inf
    return float(np.abs(np.subtract(first, second)).max())


def _terms(metadata: dict[str, str]) -> list[dict[str, Any]]:
    """Parses the terms. Each gets only the settings that the metadata states, so that a run's files can add others."""
    names = metadata["observation_names"].split(",")
    terms: list[dict[str, Any]] = [{"name": name} for name in names]
    # BeyondMimic and mjlab name the history differently, and write 0 for none.
    history_key = next((key for key in metadata if key.startswith("observation_") and "history_length" in key), None)
    for setting, key, value_of in (
        ("scale", "observation_terms_scale", lambda scale: scale[0] if len(scale) == 1 else scale),
        ("clip", "observation_terms_clip", foreign_yaml.finite_clip),
        ("history", history_key, lambda history: max(history[0], 1)),
        ("is_flat", "observation_terms_flatten_history_dim", all),
    ):
        if key is None or key not in metadata:
            continue
        if len(entries := metadata[key].split(",")) != len(names):
            raise InputError(f"its {key} has {len(entries)} entries for {len(names)} terms; export it again")
        for term, entry in zip(terms, entries, strict=True):
            term[setting] = value_of(_numbers(entry, ";", key))
    for term in terms:
        refuse_if(not term.pop("is_flat", True) and term.get("history", 1) > 1, "a history that is not flattened")
    return terms


def _numbers(text: str, separator: str, key: str) -> list[float]:
    try:
        return [float(entry) for entry in text.split(separator)]
    except ValueError:
        raise InputError(f"its {key} is not a list of numbers; export it again") from None


def _per_joint(values: list[float], joints: int) -> float | list[float]:
    """Accepts one value for all joints, or a list that is repeated several times, as wbc-mjlab's exporter writes."""
    if len(values) == 1:
        return values[0]
    return values[:joints] if values == values[:joints] * (len(values) // joints) else values


def contract_from_holosoma(metadata: dict[str, str]) -> SourcedContract:
    """Applies holosoma's metadata to the built-in contract of holosoma's default experiment."""
    source = "the export's metadata, over the built-in contract holosoma"
    with known_layout("holosoma's metadata"):
        settings = {field: json.loads(metadata[key]) for key, field in _HOLOSOMA_FIELDS.items() if key in metadata}
        if "experiment_config" in metadata:
            source = "the export's experiment_config"
            settings = _holosoma_settings(json.loads(metadata["experiment_config"]), settings["stiffness"]) | settings
    if (body := holosoma_body(metadata)) != HOLOSOMA_BODY:
        settings["anchor"] = body
    return SourcedContract(load_contract("holosoma").with_changes(**settings), source, has_exported_gains=True)


def _holosoma_settings(experiment: Settings, stiffness: list[float]) -> Settings:
    _refuse_other_control(experiment)
    robot, control = experiment["robot"], experiment["robot"]["control"]
    scale = control["action_scale"]
    if control.get("action_scales_by_effort_limit_over_p_gain"):
        efforts = robot["dof_effort_limit_list"]
        scale = [scale * (effort / gain) if gain else 0 for effort, gain in zip(efforts, stiffness, strict=True)]
    settings = {"default_joint_pos": robot["init_state"]["default_joint_angles"], "action_scale": scale}
    if control.get("clip_actions") and control["action_clip_value"] < UNBOUNDED:
        settings["action_clip"] = control["action_clip_value"]  # The policy observes its action unclipped.
    if "simulator" in experiment:
        sim = experiment["simulator"]["config"]["sim"]
        settings["control_fps"] = round(sim["fps"] / sim["control_decimation"], 6)
    if "observation" in experiment:
        settings["observations"] = _holosoma_observations(experiment)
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


def _holosoma_observations(experiment: Settings) -> list[Settings]:
    """Concatenates the terms of the actor's groups. Within a group, holosoma sorts the terms by name."""
    algorithm = (experiment.get("algo") or {}).get("config") or {}
    ppo_actor = (algorithm.get("module_dict") or {}).get("actor") or {}
    bound = experiment["observation"].get("clip_observations", UNBOUNDED)
    terms = []
    for name in algorithm.get("actor_obs_keys") or ppo_actor.get("input_dim") or ["actor_obs"]:
        group = experiment["observation"]["groups"][name]
        steps = group.get("history_length", 1)
        history = {"history": steps, "history_start": "zeros"} if steps > 1 else {}
        terms += [_holosoma_term(term, bound) | history for _, term in sorted(group["terms"].items())]
    return terms


def _holosoma_term(term: Settings, bound: float) -> dict[str, Any]:
    """Converts a term. holosoma scales and then clips to `clip` and `bound`, whereas a contract clips first."""
    function, scale = term["func"].rpartition(":")[2], term.get("scale", 1)
    refuse_if(function not in _HOLOSOMA_TERMS, f"the observation {function} (known are {', '.join(_HOLOSOMA_TERMS)})")
    foreign_yaml.refuse_others(term, {"func", "scale", "noise", "clip"}, function)
    clip = np.clip(term.get("clip") or [-bound, bound], -bound, bound)
    if np.abs(clip).min() >= UNBOUNDED:
        return {"name": _HOLOSOMA_TERMS[function], "scale": scale}
    factors = np.unique(scale)
    refuse_if(len(factors) > 1 or not factors[0], f"a clip of {function} after a scale that is zero or uneven")
    return {"name": _HOLOSOMA_TERMS[function], "scale": scale, "clip": sorted((clip / factors[0]).tolist())}
