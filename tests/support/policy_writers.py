"""One small tracker, saved as each trainer would save it."""

import json
import warnings

import numpy as np
import onnx
import torch
import yaml
from torch import nn

import protomotions_eval as pe
from protomotions_eval.policies.checkpoint import Checkpoint, Header, NetworkConfig, make_tracker
from tests.support.helpers import JOINTS, seeded

NAMES = np.array(pe.g1().joint_names)
MUJOCO = np.arange(JOINTS)
ISAAC = np.array(
    [0, 6, 12, 1, 7, 13, 2, 8, 14, 3, 9, 15, 22, 4, 10, 16, 23, 5, 11, 17, 24, 18, 25, 19, 26, 20, 27, 21, 28]
)
BENT = np.zeros(JOINTS)
BENT[[0, 3, 4, 6, 9, 10]] = [-0.312, 0.669, -0.363] * 2
BENT[[15, 16, 18, 22, 23, 25]] = 0.2, 0.2, 0.6, 0.2, -0.2, 0.6
STIFFNESS, DAMPING, SCALE = np.linspace(30, 86, JOINTS), np.linspace(1, 3.8, JOINTS), np.linspace(0.2, 0.48, JOINTS)
WIDTHS = {"command": 58, "motion_anchor_ori_b": 6, "base_ang_vel": 3, "joint_pos": 29, "joint_vel": 29, "actions": 29}
WIDTH = sum(WIDTHS.values())
CONTRACT = pe.Contract(
    observations=list(WIDTHS),
    default_joint_pos=tuple(BENT),
    action_scale=tuple(SCALE),
    stiffness=tuple(STIFFNESS),
    damping=tuple(DAMPING),
)


def network(order=MUJOCO, terms=tuple(WIDTHS), gain=1.0):
    """Builds the same function of the robot's state, whatever the order of its joints and terms."""
    layers = seeded(lambda: nn.Sequential(nn.Linear(WIDTH, 32), nn.ELU(), nn.Linear(32, JOINTS))).requires_grad_(False)
    columns = dict(zip(WIDTHS, np.split(np.arange(WIDTH), np.cumsum(list(WIDTHS.values()))[:-1]), strict=True))
    layers[0].weight[:, columns["actions"]] /= torch.tensor(gain)
    kept = np.concatenate(
        [columns[name].reshape(-1, JOINTS)[:, order].ravel() if WIDTHS[name] > 6 else columns[name] for name in terms]
    )
    layers[0].weight.copy_(layers[0].weight[:, kept])
    layers[2].weight.copy_((layers[2].weight.T * torch.tensor(gain)).T[order])
    layers[2].bias.copy_((layers[2].bias * torch.tensor(gain))[order])
    return layers


def save_onnx(path, module, metadata=None, inputs=None, outputs=("actions",), opset=17, any_batch=False, **saving):
    inputs = inputs or {"obs": torch.zeros(1, WIDTH)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(inputs), "output_names": list(outputs)}
        names["dynamic_axes"] = {name: {0: "batch"} for name in inputs if any_batch}
        torch.onnx.export(module, tuple(inputs.values()), path, **names, opset_version=opset, dynamo=False)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path, **saving)
    return path


def save_script(path, module, example=None):
    with warnings.catch_warnings(action="ignore"):
        (torch.jit.script(module) if example is None else torch.jit.trace(module, example)).save(path)
    return path


def save_yaml(path, settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.dump(settings, sort_keys=False))
    return path


def contract_file(folder, **changes):
    return save_yaml(folder / "contract.yaml", CONTRACT.model_dump(mode="json", exclude_defaults=True) | changes)


def mjlab_export(folder, order=MUJOCO, **changes):
    lists = {"joint_names": NAMES, "default_joint_pos": BENT, "action_scale": SCALE}
    lists |= {"joint_stiffness": STIFFNESS, "joint_damping": DAMPING}
    metadata = {key: ",".join(map(str, values[order])) for key, values in lists.items()}
    metadata |= {"observation_names": ",".join(WIDTHS)} | changes
    return save_onnx(folder / "policy.onnx", network(order), metadata), None


def holosoma_export(folder, **extra):
    terms = ("actions", "base_ang_vel", "joint_pos", "joint_vel", "command", "motion_anchor_ori_b")
    metadata = {"dof_names": NAMES.tolist(), "kp": STIFFNESS.tolist(), "kd": DAMPING.tolist(), **extra}
    metadata = {key: json.dumps(value) for key, value in metadata.items()}
    return save_onnx(folder / "policy.onnx", network(terms=terms, gain=SCALE), metadata, opset=13), None


def holosoma_experiment(body="torso_link"):
    """The parts of holosoma's default `experiment_config` that concern the policy, with its terms in its own order."""
    names = ("motion_command", "motion_ref_ori_b", "base_ang_vel", "dof_pos", "dof_vel", "actions")
    term = {"params": {}, "scale": 1.0, "noise": 0.05, "clip": None}
    terms = {name: term | {"func": f"holosoma.managers.observation.terms.wbt:{name}"} for name in names}
    control = {"control_type": "P", "action_scale": 1.0, "clip_actions": True, "action_clip_value": 100.0}
    action = {"func": "holosoma.managers.action.terms.joint_control:JointPositionActionTerm"}
    delay = {"params": {"ctrl_delay_step_range": [0, 1], "enabled": True}}
    return {
        "algo": {"config": {"module_dict": {"actor": {"input_dim": ["actor_obs"]}}}},
        "robot": {"init_state": {"default_joint_angles": by_name(BENT)}, "control": control},
        "simulator": {"config": {"sim": {"fps": 200, "control_decimation": 4}}},
        "observation": {"groups": {"actor_obs": {"terms": terms, "history_length": 1}}, "clip_observations": 100.0},
        "action": {"terms": {"joint_control": action}},
        "randomization": {"setup_terms": {"setup_action_delay_buffers": delay}},
        "command": {"setup_terms": {"motion_command": {"params": {"motion_config": {"body_name_ref": [body]}}}}},
    }


def edited(settings, key, value):
    """Sets the value at a path such as `sim/mujoco/timestep`."""
    *sections, last = key.split("/")
    section = settings
    for name in sections:
        section = section[int(name) if name.isdigit() else name]
    section[last] = value
    return settings


def deploy_settings():
    functions = (
        "motion_command",
        "motion_anchor_ori_b",
        "base_ang_vel",
        "joint_pos_rel",
        "joint_vel_rel",
        "last_action",
    )
    action = {"clip": None, "joint_names": [".*"], "scale": SCALE[ISAAC].tolist(), "offset": BENT[ISAAC].tolist()}
    return {
        "joint_ids_map": ISAAC.tolist(),
        "step_dt": 0.02,
        "stiffness": STIFFNESS.tolist(),
        "damping": DAMPING.tolist(),
        "default_joint_pos": BENT[ISAAC].tolist(),
        "actions": {"JointPositionAction": action | {"joint_ids": None}},
        "observations": {
            name: {"params": {}, "clip": None, "scale": [1.0] * width, "history_length": 1}
            for name, width in zip(functions, WIDTHS.values(), strict=True)
        },
    }


def unitree_export(folder):
    save_yaml(folder / "params/deploy.yaml", deploy_settings())
    external = {"save_as_external_data": True, "location": "policy.onnx.data"}
    return save_onnx(folder / "exported/policy.onnx", network(ISAAC), **external), None


def by_name(values):
    return dict(zip(NAMES.tolist(), values.tolist(), strict=True))


# mjlab's YAML names each function with a Python tag.
def generated_commands(): ...
def motion_anchor_ori_b(): ...
def builtin_sensor(): ...
def joint_pos_rel(): ...
def joint_vel_rel(): ...
def last_action(): ...


FUNCTIONS = (generated_commands, motion_anchor_ori_b, builtin_sensor, joint_pos_rel, joint_vel_rel, last_action)


def mjlab_env():
    term = {
        "params": {},
        "noise": {"n_min": -0.1},
        "clip": None,
        "scale": None,
        "delay_min_lag": 0,
        "history_length": 0,
    }
    terms = {name: term | {"func": function} for name, function in zip(WIDTHS, FUNCTIONS, strict=True)}
    terms["base_ang_vel"]["params"] = {"sensor_name": "robot/imu_ang_vel"}
    actuators = tuple(
        {"target_names_expr": (name,), "stiffness": stiffness, "damping": by_name(DAMPING)[name]}
        for name, stiffness in by_name(STIFFNESS).items()
    )
    robot = {"init_state": {"joint_pos": by_name(BENT)}, "articulation": {"actuators": actuators}}
    action = {"actuator_names": (".*",), "scale": by_name(SCALE), "offset": 0.0, "use_default_offset": True}
    return {
        "decimation": 4,
        "scene": {"entities": {"robot": robot}},
        "observations": {"actor": {"terms": terms, "history_length": None}},
        "actions": {"joint_pos": action},
        "sim": {"mujoco": {"timestep": 0.005}},
        "commands": {"motion": {"anchor_body_name": "torso_link"}},
    }


def isaac_env():
    names = [function.__name__.replace("builtin_sensor", "base_ang_vel") for function in FUNCTIONS]
    terms = {
        name: {"func": f"isaaclab.envs.mdp.observations:{name}", "params": {}, "modifiers": None} for name in names
    }
    actuators = {
        side: {"joint_names_expr": [f"{side}.*"]}
        | {
            gain: {name.replace(side, ".*"): value for name, value in by_name(values).items() if name.startswith(side)}
            for gain, values in (("stiffness", STIFFNESS), ("damping", DAMPING))
        }
        for side in ("left", "right", "waist")
    }
    action = {"class_type": "isaaclab.envs.mdp.actions.joint_actions:JointPositionAction", "joint_names": [".*"]}
    return mjlab_env() | {
        "scene": {"robot": {"init_state": {"joint_pos": by_name(BENT)}, "actuators": actuators}},
        "observations": {"policy": {"concatenate_terms": True, "history_length": None, "base_lin_vel": None, **terms}},
        "actions": {"joint_pos": action | {"scale": by_name(SCALE), "use_default_offset": True}},
        "sim": {"dt": 0.005, "joint_ids": slice(None)},
    }


def normalised(order):
    """A normaliser's tensors, and those of a network that undoes it."""
    mean, std = torch.linspace(-0.3, 0.3, WIDTH)[None], torch.linspace(0.2, 2, WIDTH)[None]
    layers = network(order)
    layers[0].bias += layers[0].weight @ mean[0]
    layers[0].weight *= std + 0.01
    return {"_mean": mean, "_std": std, "_var": std**2, "count": torch.tensor(9)}, layers.state_dict()


def under(prefix, tensors):
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def runner_settings(actor=(), group="actor", hidden=(16,), **changes):
    """Returns the settings of a real rsl_rl runner that trains briefly."""
    mlp = {"class_name": "MLPModel", "hidden_dims": list(hidden), "activation": "elu", "obs_normalization": True}
    return {
        "num_steps_per_env": 4,
        "save_interval": 2,
        "obs_groups": {"actor": [group], "critic": [group]},
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 1, "num_mini_batches": 1},
        "actor": mlp | {"distribution_cfg": {"class_name": "GaussianDistribution"}} | dict(actor),
        "critic": mlp,
    } | changes


def rsl_rl_run(folder, version=5, env=None, **agent):
    """Saves a run: version 5 as mjlab does, and the older versions as Isaac Lab does."""
    normaliser, layers = normalised(MUJOCO if version == 5 else ISAAC)
    old = {"std": torch.ones(JOINTS)} | under("actor", layers) | under("critic", layers)
    new = {"distribution.std_param": torch.ones(JOINTS)} | under("mlp", layers) | under("obs_normalizer", normaliser)
    saved = {
        5: {"actor_state_dict": new},
        3: {"model_state_dict": old | under("actor_obs_normalizer", normaliser)},
        2: {"model_state_dict": old, "obs_norm_state_dict": normaliser},
    }
    torch.save(saved[version] | {"iter": 1, "infos": None}, folder / "model_1.pt")
    save_yaml(folder / "params/env.yaml", env or (mjlab_env() if version == 5 else isaac_env()))
    save_yaml(folder / "params/agent.yaml", {"actor" if version == 5 else "policy": {"activation": "elu"}} | agent)
    return folder / "model_1.pt", None


class FixedBatch(nn.Module):
    """A module whose export has a batch size of one written into the graph."""

    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, observation):
        return self.layers(observation.reshape(2, -1).tanh().reshape(1, -1) * 0 + observation)


class Pipeline(nn.Module):
    """A module shaped like ProtoMotions' export. Every element of every input affects the targets."""

    def __init__(self):
        super().__init__()
        self.head = seeded(lambda: nn.Linear(4 + 3 * JOINTS + 3 + 4 * (4 + 2 * JOINTS), JOINTS))

    def forward(self, rot, pos, vel, spin, last, future_rot, future_pos, future_vel):
        relative = torch.roll(future_rot, 1, -1) * rot.unsqueeze(1).expand_as(future_rot)
        parts = [rot, pos, 0.1 * vel, spin, last, relative, future_pos, future_vel]
        action = self.head(torch.cat([part.reshape(part.shape[0], -1) for part in parts], dim=-1))
        return action, future_pos[:, 0] + 0.2 * action


PIPELINE_INPUTS = {
    "current.anchor_rot": [4],
    "current.dof_pos": [JOINTS],
    "current.dof_vel": [JOINTS],
    "current.root_local_ang_vel": [3],
    "historical.processed_actions": [1, JOINTS],
    "mimic.future_anchor_rot": [4, 4],
    "mimic.future_dof_pos": [4, JOINTS],
    "mimic.future_dof_vel": [4, JOINTS],
}


def pipeline_export(folder, **control):
    listed = [{"name": key.replace(".", "_"), "key": key, "shape": [1, *it]} for key, it in PIPELINE_INPUTS.items()]
    sidecar = {
        "joint_names": NAMES.tolist(),
        "policy_inputs": listed,
        "robot": {"anchor_body_name": "torso_link"},
        "control": {"stiffness": STIFFNESS.tolist(), "damping": DAMPING.tolist(), "action_ema_alpha": 1.0} | control,
        "timing": {"control_dt": 0.02},
        "motion": {"future_step_indices": [1, 2, 4, 8]},
    }
    save_yaml(folder / "unified_pipeline.yaml", sidecar)
    inputs = {entry["name"]: torch.zeros(entry["shape"]) for entry in listed}
    return save_onnx(
        folder / "unified_pipeline.onnx", Pipeline(), None, inputs, ("actions", "joint_pos_targets"), any_batch=True
    ), None


def our_checkpoint(folder, kind):
    config = NetworkConfig(kind=kind, hidden=(32,), memory_size=8, latent_size=4)
    tracker = seeded(lambda: make_tracker(config, WIDTH, JOINTS))
    tracker.normalizer.update(torch.linspace(-1, 1, WIDTH), torch.linspace(0.5, 4, WIDTH), 10)
    header = Header(contract=CONTRACT, network=config, observation_size=WIDTH, joints=JOINTS, trainer={})
    file = folder / "last.safetensors"
    file.write_bytes(Checkpoint(header, under("model.policy.module", tracker.state_dict())).to_bytes())
    return file
