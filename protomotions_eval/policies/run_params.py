"""The contract in the `params/env.yaml` and `params/agent.yaml` that mjlab and Isaac Lab write for a run."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from motion_lib.errors import InputError, error_context
from protomotions_eval.model.contract import Contract, Term
from protomotions_eval.model.robot import g1
from protomotions_eval.policies.foreign_yaml import (
    OUT_OF_REACH,
    Settings,
    finite_clip,
    has_key,
    known_layout,
    read_settings,
    refuse_if,
    refuse_others,
)

_ENV_LAYOUT = "the env.yaml of mjlab or Isaac Lab"

# Their observation functions and mjlab's sensors, as our terms.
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
# The functions of wbc-mjlab have the names of our terms. Its actions can be read only from an export's metadata.
_WBC_TERMS = {
    name: name
    for name in (
        *("ref_base_height", "ref_base_lin_vel_b", "ref_base_ang_vel_b", "ref_gravity_b"),
        *("ref_joint_pos", "ref_joint_vel"),
    )
}
# Isaac Lab's names for an order of joints. PhysX goes breadth first and Newton depth first.
_JOINT_ORDERS = {"physx": "isaac", "mjwarp": "mujoco"}
# Noise, and a delay whose least value is zero, only randomise training.
_RANDOMISATION = {
    "noise",
    "delay_max_lag",
    "delay_per_env",
    "delay_hold_prob",
    "delay_update_period",
    "delay_per_env_phase",
}
_TERM_KEYS = {"func", "params", "clip", "scale", "history_length", "flatten_history_dim", *_RANDOMISATION}
# With `use_default_offset`, both trainers replace `offset` by the default pose.
_ACTION_KEYS = {"class_type", "asset_name", "entity_name", "transmission_type", "debug_vis", "preserve_order"}

_ROUNDING = 0.005  # rad. The files hold two or three digits.
_ACTION_KEYS |= {"joint_names", "actuator_names", "scale", "offset", "use_default_offset"}


def params_folder(run: Path) -> Path:
    """Where a run's `env.yaml` and `agent.yaml` are. Published runs often have them beside the policy."""
    return run if has_key(run / "env.yaml", "scene") else run / "params"


def contract_from_params(env_file: Path, params: Path) -> Contract:
    """`params` is the folder of the run's `agent.yaml`."""
    agent = _agent(params)
    with error_context(env_file), known_layout(_ENV_LAYOUT):
        groups = agent.get("obs_groups") or {}
        names = groups.get("student") or groups.get("actor") or groups.get("policy")
        env = read_settings(env_file)
        contract = _with_rate(_contract(env, names, _joint_order(env)), env)
    return _with_runners_clip(contract, params)


def contract_from_live_env(env: Settings, groups: list[str], joints: list[str], clip_actions: float | None) -> Contract:
    """`env` is what the trainer would write to `env.yaml`, and `groups` are those that the actor observes."""
    with known_layout(_ENV_LAYOUT):
        return _with_action_clip(_with_rate(_contract(env, groups, joints), env), clip_actions)


def with_run_settings(contract: Contract, params: Path) -> Contract:
    """Adds what metadata or a `deploy.yaml` may lack: the rate, the anchor and the runner's clipping of actions."""
    if has_key(env_file := params / "env.yaml", "scene"):
        with error_context(env_file), known_layout(_ENV_LAYOUT):
            contract = _with_rate(contract, env := read_settings(env_file))
            anchor = _motion_command(env).get("anchor_body_name")
            if contract.anchor is None and anchor != g1().description.anchor:
                contract = contract.with_changes(anchor=anchor)
    return _with_runners_clip(contract, params)


def export_settings(env: Settings, exported: Contract) -> Settings:
    """The keys of a contract that an `env.yaml` states, for comparison with those of the run's export.

    Unlike a checkpoint, an export does not depend on the file for its joints, pose and gains. Those that the file
    leaves to the robot's model are left out.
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
    """Empty if the run has no `env.yaml`."""
    return _read_if_there(params / "env.yaml")


def trained_clip(env: Settings) -> Path | None:
    """The one file that mjlab's and BeyondMimic's tracking tasks train on, if it is still there."""
    with known_layout(_ENV_LAYOUT):
        file = Path(_motion_command(env).get("motion_file") or "")
    return file if file.is_file() else None


def activation_of_run(params: Path) -> str | None:
    agent = _agent(params)
    with error_context(params / "agent.yaml"), known_layout("rsl_rl's settings"):
        network = agent.get("student") or agent.get("actor") or agent.get("policy") or {}
        if network.get("network_cfg"):
            raise InputError("the actor has a network_cfg of its own; export it to ONNX")
        return network.get("activation")


def observation_term(function: str, settings: Settings, terms: dict[str, str] = _TERMS) -> Settings:
    """Our term for one of theirs."""
    refuse_if(function not in terms, f"the observation {function} (known are {', '.join(terms)})")
    refuse_others(settings, _TERM_KEYS, function)
    params = settings.get("params") or {}
    refuse_others(params, {"command_name", "sensor_name", "action_name", "biased", "asset_cfg"}, function)
    refuse_if(params.get("command_name", "motion") != "motion", f"the command {params.get('command_name')}")
    refuse_if(not _is_all((params.get("asset_cfg") or {}).get("joint_names")), f"a choice of joints for {function}")
    return {
        "name": terms[function],
        "scale": 1 if settings.get("scale") is None else settings["scale"],
        "clip": finite_clip(settings.get("clip")),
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
    return Contract.load(overrides=settings)


def _observations(env: Settings, groups: list[str] | None, more_terms: dict[str, str]) -> list[Settings]:
    is_mjlab = "entities" in env["scene"]
    groups = groups or ["actor" if "actor" in env["observations"] else "policy"]
    known = (_MJLAB_TERMS if is_mjlab else _TERMS) | more_terms
    return [term for name in groups for term in _group(env["observations"][name], is_mjlab, known)]


def _motion_command(env: Settings) -> Settings:
    return (env.get("commands") or {}).get("motion") or {}


def _joint_order(env: Settings) -> str | list[str]:
    """From release 3.0 on, Isaac Lab's is that of its back end, unless the robot states one."""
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


def _with_runners_clip(contract: Contract, params: Path) -> Contract:
    bound = _agent(params).get("clip_actions")
    with error_context(params / "agent.yaml"):
        return _with_action_clip(contract, bound)


def _with_action_clip(contract: Contract, bound: float | None) -> Contract:
    if not bound:
        return contract
    contract = contract.with_changes(action_clip=bound)
    return contract.with_changes(observations=[_clipping_actions(term, bound) for term in contract.observations])


def _clipping_actions(term: Term, bound: float) -> Term:
    """The runner clips before the env sees the action, so the observed action is clipped too."""
    if term.terms:
        return term.model_copy(update={"terms": tuple(_clipping_actions(member, bound) for member in term.terms)})
    clip = tuple(min(max(end, -bound), bound) for end in term.clip or (-bound, bound))
    return term.model_copy(update={"clip": clip}) if term.name == "actions" else term


def _agent(params: Path) -> Settings:
    return _read_if_there(params / "agent.yaml")


def _read_if_there(file: Path) -> Settings:
    with error_context(file):
        return read_settings(file) if file.is_file() else {}


def _robot(env: Settings) -> tuple[Settings, list[Settings]]:
    """The robot's settings and its actuators'."""
    if "entities" in env["scene"]:
        robot = env["scene"]["entities"]["robot"]
        return robot, robot["articulation"]["actuators"]
    return env["scene"]["robot"], list(env["scene"]["robot"]["actuators"].values())


def _refuse_unexported(env: Settings) -> None:
    """Settings that change what a policy sees or does, and that an export's metadata would hide."""
    observed = (env["observations"].get("actor") or {}).get("terms") or {}
    for part in filter(None, [*_robot(env)[1], *observed.values()]):
        refuse_if(part.get("delay_min_lag") or part.get("min_delay"), "a least delay above zero")
    for action in filter(None, env["actions"].values()):
        refuse_if(action.get("clip"), "clip of the action")


def _group(group: Settings, is_mjlab: bool, known: dict[str, str]) -> list[Settings]:
    """Isaac Lab lists the terms among the group's own settings."""
    terms = group["terms"] if is_mjlab else {name: term for name, term in group.items() if isinstance(term, dict)}
    history = {} if group.get("history_length") is None else {"history_length": group["history_length"]}
    found = []
    for term in filter(None, terms.values()):
        function = re.split("[.:]", term["func"])[-1]
        function = term["params"]["sensor_name"] if function == "builtin_sensor" else function
        found.append(observation_term(function, term | history, known))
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
    """Some releases of mjlab add a delay by wrapping an actuator's settings in others."""
    return actuator.get("base_cfg") or actuator


def _is_all(joint_patterns: Any) -> bool:
    return joint_patterns in (None, ".*", [".*"])


def contract_from_deploy(deploy: dict[str, Any]) -> Contract:
    """`joint_ids_map` gives each of the policy's joints its G1 motor. The gains alone are in the motors' order."""
    with known_layout("Unitree's deploy.yaml"):
        motors, action = deploy["joint_ids_map"], deploy["actions"]["JointPositionAction"]
        refuse_if(len(deploy["actions"]) > 1, "a second action term")
        refuse_others(action, {"joint_names", "actuator_names", "scale", "offset", "clip"}, "the action")
        refuse_if(np.abs(action.get("clip") or np.inf).min() < OUT_OF_REACH, "clip of the action")
        offset = np.subtract(action["offset"], deploy["default_joint_pos"])
        refuse_if(np.abs(offset).max() > _ROUNDING, "an action offset other than default_joint_pos")
        terms = {name: term for name, term in deploy["observations"].items() if term}
        settings = {
            "observations": [observation_term(name, term) for name, term in terms.items()],
            "joint_names": [g1().joint_names[motor] for motor in motors],
            "default_joint_pos": deploy["default_joint_pos"],
            "action_scale": action["scale"],
            "stiffness": [deploy["stiffness"][motor] for motor in motors],
            "damping": [deploy["damping"][motor] for motor in motors],
            "control_fps": round(1 / deploy["step_dt"], 6),
        }
    return Contract.load(overrides=settings)
