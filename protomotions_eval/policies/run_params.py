"""Reads contracts from the `env.yaml` and `agent.yaml` of mjlab and Isaac Lab, and from Unitree's `deploy.yaml`."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from motion_lib.errors import InputError, error_context
from protomotions_eval.model.contract import Contract, Term
from protomotions_eval.model.robot import g1
from protomotions_eval.policies import foreign_yaml
from protomotions_eval.policies.foreign_yaml import Settings, has_key, known_layout, refuse_if, refuse_others

_ENV_LAYOUT = "the env.yaml of mjlab or Isaac Lab"

# Maps the trainers' observation functions and mjlab's sensors to our terms.
_TERMS = {
    "generated_commands": "command",
    "motion_command": "command",
    "motion_anchor_pos_b": "motion_anchor_pos_b",
    "motion_anchor_ori_b": "motion_anchor_ori_b",
    "base_lin_vel": "base_lin_vel",
    "base_ang_vel": "base_ang_vel",
    "robot/imu_lin_vel": "base_lin_vel",
    "robot/imu_ang_vel": "base_ang_vel",
    "projected_gravity": "projected_gravity",
    "joint_pos_rel": "joint_pos",
    "joint_vel_rel": "joint_vel",
    "last_action": "actions",
}
_MJLAB_TERMS = _TERMS | {"base_lin_vel": "root_lin_vel"}
# wbc-mjlab's functions have the names of our terms. Its actions can be read only from an export's metadata.
_WBC_NAMES = "base_height", "base_lin_vel_b", "base_ang_vel_b", "gravity_b", "joint_pos", "joint_vel"
_WBC_TERMS = {f"ref_{name}": f"ref_{name}" for name in _WBC_NAMES}
# Maps Isaac Lab's names for joint orders to ours. PhysX orders joints breadth first, and Newton depth first.
_JOINT_ORDERS = {"physx": "isaac", "mjwarp": "mujoco"}
# Noise and a delay whose minimum is zero only randomise training, so they are allowed and ignored.
_DELAY_KEYS = {"delay_max_lag", "delay_per_env", "delay_hold_prob", "delay_update_period", "delay_per_env_phase"}
_TERM_KEYS = {"func", "params", "clip", "scale", "history_length", "flatten_history_dim", "noise", *_DELAY_KEYS}
# `offset` is ignored because, with `use_default_offset`, both trainers replace it by the default pose.
_ACTION_KEYS = {"class_type", "asset_name", "entity_name", "transmission_type", "debug_vis", "preserve_order"}
_ACTION_KEYS |= {"joint_names", "actuator_names", "scale", "offset", "use_default_offset"}
_ROUNDING = 0.005  # rad. A deploy.yaml holds two or three decimals.


def params_folder(run: Path) -> Path:
    """Returns the folder of a run's `env.yaml` and `agent.yaml`. Published runs often have them beside the policy."""
    return run if has_key(run / "env.yaml", "scene") else run / "params"


def contract_from_params(env_file: Path, params: Path) -> Contract:
    """Reads the contract from a run's `env.yaml` and from the `agent.yaml` in the folder `params`."""
    agent = _read_optional(params / "agent.yaml")
    with error_context(env_file), known_layout(_ENV_LAYOUT):
        groups = agent.get("obs_groups") or {}
        names = groups.get("student") or groups.get("actor") or groups.get("policy")
        env = foreign_yaml.read_settings(env_file)
        contract = _contract(env, names, _joint_order(env))
    return _with_runner_clip(contract, params)


def contract_from_live_env(env: Settings, groups: list[str], joints: list[str], clip_actions: float | None) -> Contract:
    """Reads the contract from a running env's settings. `groups` names the actor's observation groups."""
    with known_layout(_ENV_LAYOUT):
        return _with_action_clip(_contract(env, groups, joints), clip_actions)


def contract_from_deploy(deploy: Settings) -> Contract:
    """Reads a `deploy.yaml`. `joint_ids_map` maps policy joints to G1 motors; only the gains are in motor order."""
    with known_layout("Unitree's deploy.yaml"):
        motors, action = deploy["joint_ids_map"], deploy["actions"]["JointPositionAction"]
        refuse_if(len(deploy["actions"]) > 1, "a second action term")
        refuse_others(action, {"joint_names", "actuator_names", "scale", "offset", "clip"}, "the action")
        refuse_if(np.abs(action.get("clip") or np.inf).min() < foreign_yaml.UNBOUNDED, "clip of the action")
        offset = np.subtract(action["offset"], deploy["default_joint_pos"])
        refuse_if(np.abs(offset).max() > _ROUNDING, "an action offset other than default_joint_pos")
        settings = {
            "observations": [_observation_term(name, term) for name, term in deploy["observations"].items() if term],
            "joint_names": [g1().joint_names[motor] for motor in motors],
            "default_joint_pos": deploy["default_joint_pos"],
            "action_scale": action["scale"],
            "stiffness": [deploy["stiffness"][motor] for motor in motors],
            "damping": [deploy["damping"][motor] for motor in motors],
            "control_fps": round(1 / deploy["step_dt"], 6),
        }
    return Contract.load(overrides=settings)


def with_run_settings(contract: Contract, params: Path) -> Contract:
    """Adds what metadata or a `deploy.yaml` may lack: the rate, the anchor and the runner's clipping of actions."""
    if has_key(env_file := params / "env.yaml", "scene"):
        with error_context(env_file), known_layout(_ENV_LAYOUT):
            contract = _with_rate(contract, env := foreign_yaml.read_settings(env_file))
            anchor = _motion_command(env).get("anchor_body_name")
            if contract.anchor is None and anchor != g1().description.anchor:
                contract = contract.with_changes(anchor=anchor)
    return _with_runner_clip(contract, params)


def export_settings(env: Settings, exported: Contract) -> Settings:
    """Returns the contract keys that an `env.yaml` states, for comparison with the run's export.

    Unlike a checkpoint, an export has its own joints, pose and gains, so the file need not state them. Keys that the
    file leaves to the robot's model are omitted.
    """
    with known_layout(_ENV_LAYOUT):
        robot, actuators = _robot(env)
        actuators = [it for it in map(_undelayed, actuators) if None not in (it.get("stiffness"), it.get("damping"))]
        settings = {
            "observations": _observations(env, None, _WBC_TERMS),
            "default_joint_pos": robot["init_state"].get("joint_pos"),
            "anchor": _motion_command(env).get("anchor_body_name"),
            **_gains(actuators),
        }
        if exported.action_mode == "default_offset":
            settings["action_scale"] = _action_scale(env)
    return {key: value for key, value in settings.items() if value}


def env_of_run(params: Path) -> Settings:
    """Returns the settings in a run's `env.yaml`, which are empty if it has none."""
    return _read_optional(params / "env.yaml")


def trained_clip(env: Settings) -> Path | None:
    """Returns the one clip that a tracking task of mjlab or BeyondMimic trains on, if its file still exists."""
    with known_layout(_ENV_LAYOUT):
        file = Path(_motion_command(env).get("motion_file") or "")
    return file if file.is_file() else None


def activation_of_run(params: Path) -> str | None:
    agent = _read_optional(params / "agent.yaml")
    with error_context(params / "agent.yaml"), known_layout("rsl_rl's settings"):
        network = agent.get("student") or agent.get("actor") or agent.get("policy") or {}
        if network.get("network_cfg"):
            raise InputError("the actor has a network_cfg of its own; export it to ONNX")
        return network.get("activation")


def _observation_term(function: str, settings: Settings, terms: dict[str, str] = _TERMS) -> Settings:
    """Converts a trainer's observation term to one of a contract."""
    refuse_if(function not in terms, f"the observation {function} (known are {', '.join(terms)})")
    refuse_others(settings, _TERM_KEYS, function)
    params = settings.get("params") or {}
    refuse_others(params, {"command_name", "sensor_name", "action_name", "biased", "asset_cfg"}, function)
    refuse_if(params.get("command_name", "motion") != "motion", f"the command {params.get('command_name')}")
    refuse_if(not _is_all((params.get("asset_cfg") or {}).get("joint_names")), f"a choice of joints for {function}")
    return {
        "name": terms[function],
        "scale": 1 if settings.get("scale") is None else settings["scale"],
        "clip": foreign_yaml.finite_clip(settings.get("clip")),
        "history": settings.get("history_length") or 1,
    }


def _contract(env: Settings, groups: list[str] | None, joints: str | list[str]) -> Contract:
    robot, actuators = _robot(env)
    settings = {
        "observations": _observations(env, groups, {}),
        "joint_names": joints,
        "default_joint_pos": robot["init_state"]["joint_pos"],
        "action_scale": _action_scale(env),
        "anchor": env["commands"]["motion"]["anchor_body_name"],
        **_gains(actuators),
    }
    return _with_rate(Contract.load(overrides=settings), env)


def _observations(env: Settings, groups: list[str] | None, more_terms: dict[str, str]) -> list[Settings]:
    is_mjlab = "entities" in env["scene"]
    groups = groups or ["actor" if "actor" in env["observations"] else "policy"]
    known = (_MJLAB_TERMS if is_mjlab else _TERMS) | more_terms
    return [term for name in groups for term in _group(env["observations"][name], is_mjlab, known)]


def _motion_command(env: Settings) -> Settings:
    return (env.get("commands") or {}).get("motion") or {}


def _joint_order(env: Settings) -> str | list[str]:
    """Returns the joint order. From Isaac Lab 3.0 on, it is the back end's unless the robot states one."""
    if "entities" in env["scene"]:
        return "mujoco"
    on_newton = "isaaclab_newton" in ((env["sim"].get("physics") or {}).get("class_type") or "")
    order = env["scene"]["robot"].get("joint_ordering") or ("mjwarp" if on_newton else "physx")
    if isinstance(order, list):
        return order
    refuse_if(str(order) not in _JOINT_ORDERS, f"the joint_ordering {order!s:.40}")
    return _JOINT_ORDERS[order]


def _with_rate(contract: Contract, env: Settings) -> Contract:
    _refuse_unexported(env)
    timestep = env["sim"]["mujoco"]["timestep"] if "mujoco" in env["sim"] else env["sim"]["dt"]
    return contract.with_changes(control_fps=round(1 / (timestep * env["decimation"]), 6))


def _with_runner_clip(contract: Contract, params: Path) -> Contract:
    bound = _read_optional(params / "agent.yaml").get("clip_actions")
    with error_context(params / "agent.yaml"):
        return _with_action_clip(contract, bound)


def _with_action_clip(contract: Contract, bound: float | None) -> Contract:
    if not bound:
        return contract
    contract = contract.with_changes(action_clip=bound)
    return contract.with_changes(observations=[_clipping_actions(term, bound) for term in contract.observations])


def _clipping_actions(term: Term, bound: float) -> Term:
    """Clips the `actions` term too, because the runner clips an action before the env observes it."""
    if term.terms:
        return term.model_copy(update={"terms": tuple(_clipping_actions(member, bound) for member in term.terms)})
    clip = tuple(min(max(end, -bound), bound) for end in term.clip or (-bound, bound))
    return term.model_copy(update={"clip": clip}) if term.name == "actions" else term


def _read_optional(file: Path) -> Settings:
    with error_context(file):
        return foreign_yaml.read_settings(file) if file.is_file() else {}


def _robot(env: Settings) -> tuple[Settings, list[Settings]]:
    """Returns the settings of the robot and of its actuators."""
    if "entities" in env["scene"]:
        robot = env["scene"]["entities"]["robot"]
        return robot, robot["articulation"]["actuators"]
    return env["scene"]["robot"], list(env["scene"]["robot"]["actuators"].values())


def _refuse_unexported(env: Settings) -> None:
    """Refuses settings that change what a policy observes or does but that an export's metadata omits."""
    observed = (env["observations"].get("actor") or {}).get("terms") or {}
    for part in filter(None, [*_robot(env)[1], *observed.values()]):
        refuse_if(part.get("delay_min_lag") or part.get("min_delay"), "a least delay above zero")
    for action in filter(None, env["actions"].values()):
        refuse_if(action.get("clip"), "clip of the action")


def _group(group: Settings, is_mjlab: bool, known: dict[str, str]) -> list[Settings]:
    """Converts a group's terms. mjlab lists them under `terms`, and Isaac Lab among the group's own settings."""
    terms = group["terms"] if is_mjlab else {name: term for name, term in group.items() if isinstance(term, dict)}
    history = {} if group.get("history_length") is None else {"history_length": group["history_length"]}
    found = []
    for term in filter(None, terms.values()):
        function = re.split("[.:]", term["func"])[-1]
        function = term["params"]["sensor_name"] if function == "builtin_sensor" else function
        found.append(_observation_term(function, term | history, known))
        flattened = (group if history else term).get("flatten_history_dim", True)
        refuse_if(found[-1]["history"] > 1 and not flattened, "a history that is not flattened")
    if group.get("history_order") == "time" and (steps := group.get("history_length")):
        return [{"name": "history", "history": steps, "terms": [term | {"history": 1} for term in found]}]
    return found


def _action_scale(env: Settings) -> Any:
    action, *others = filter(None, env["actions"].values())
    refuse_if(others, "a second action term")
    refuse_others(action, _ACTION_KEYS, "the action")
    kind = re.split("[.:]", action.get("class_type", "JointPositionAction"))[-1]
    refuse_if(kind != "JointPositionAction", f"the action {kind}")
    refuse_if(not action.get("use_default_offset"), "an action without use_default_offset")
    refuse_if(not _is_all(action.get("actuator_names") or action["joint_names"]), "a choice of joints for the action")
    return action["scale"]


def _gains(actuators: list[Settings]) -> Settings:
    gains: Settings = {"stiffness": {}, "damping": {}}
    for actuator in map(_undelayed, actuators):
        joints = "|".join(actuator.get("target_names_expr") or actuator["joint_names_expr"])
        for gain, patterns in gains.items():
            if isinstance(value := actuator[gain], dict):  # Its patterns choose among this actuator's joints.
                patterns |= {f"(?=(?:{joints})$)(?:{pattern})": number for pattern, number in value.items()}
            else:
                patterns[joints] = value
    return gains


def _undelayed(actuator: Settings) -> Settings:
    """Unwraps an actuator's settings. Some mjlab releases wrap them to add a delay."""
    return actuator.get("base_cfg") or actuator


def _is_all(joint_patterns: Any) -> bool:
    return joint_patterns in (None, ".*", [".*"])
