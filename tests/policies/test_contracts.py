"""Where a contract comes from, and the policy files that must be refused."""

import json
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.model.contract import JointMap
from tests.support import policy_writers as writers
from tests.support.helpers import JOINTS, swaying
from tests.support.policy_writers import (
    CONTRACT,
    ISAAC,
    NAMES,
    WIDTH,
    edited,
    network,
    save_onnx,
    save_script,
    save_yaml,
)


def test_the_built_in_mjlab_contract_is_that_of_a_real_export(data):
    own, built_in = pe.load_policy(data / "g1-moves/policy/B_Fence1.onnx").contract, pe.load_contract("mjlab")
    assert own.observations == built_in.observations
    for name, values in vars(JointMap(own, pe.g1())).items():
        np.testing.assert_allclose(getattr(JointMap(built_in, pe.g1()), name), values, atol=6e-4)


@pytest.mark.parametrize("name", ["beyondmimic", "beyondmimic-no-state-estimation"])
def test_beyondmimics_contracts_are_in_isaac_order(name):
    joints = JointMap(pe.load_contract(name), pe.g1())
    assert joints.robot_joints.tolist() == ISAAC.tolist()
    assert joints.default_pos.tolist() == writers.BENT[ISAAC].tolist()


@pytest.mark.slow
def test_a_real_tracker_rewritten_in_isaac_order_scores_as_before(data, tmp_path):
    model = onnx.load(data / "wbc/policy.onnx")
    back = np.argsort(ISAAC)
    columns = np.r_[0:10, 10 + back, 39:45, 45 + back, 74 + back, 103 + back]
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(it, name) for name, it in {"in": columns, "out": ISAAC}.items()
    )
    model.graph.node.insert(0, onnx.helper.make_node("Gather", ["isaac_obs", "in"], ["obs"], axis=1))
    model.graph.node.append(onnx.helper.make_node("Gather", ["actions", "out"], ["isaac_actions"], axis=1))
    model.graph.input[0].name, model.graph.output[0].name = "isaac_obs", "isaac_actions"
    for entry in model.metadata_props:
        if entry.key in ("joint_names", "default_joint_pos", "action_scale"):
            entry.value = ",".join(np.array(entry.value.split(","))[ISAAC])
    onnx.save(model, tmp_path / "isaac.onnx")

    def errors(file, **settings):
        clip = data / "protomotions/kimodo_csv/output_walk.csv"
        result = pe.score(file, clip, fps=30, sim="mujoco", repeats=1, **settings)
        return result.episodes.columns()["joint_error"]

    assert errors(tmp_path / "isaac.onnx") == errors(data / "wbc/policy.onnx")
    wrong = save_yaml(tmp_path / "wrong.yaml", {"joint_names": "mujoco"})
    assert errors(tmp_path / "isaac.onnx", contract=wrong) > 2 * errors(data / "wbc/policy.onnx")


def test_the_command_takes_a_contract_that_extends_a_built_in_one(tmp_path):
    file = save_onnx(tmp_path / "policy.onnx", network())
    contract = save_yaml(tmp_path / "mine.yaml", {"extends": "mjlab-no-state-estimation", "action_clip": 3})
    np.savetxt(tmp_path / "clip.csv", swaying(0, 9).qpos, delimiter=",")
    clips = ["--motions", tmp_path / "clip.csv", "--fps", 50, "--quat-order", "wxyz", "--sim", "mujoco"]
    assert main(list(map(str, ["score", file, "--contract", contract, *clips, "--out", tmp_path]))) == 0
    recorded = json.loads((tmp_path / "summary.json").read_text())["provenance"]["contract"]
    assert pe.Contract(**recorded) == pe.load_contract("mjlab-no-state-estimation").with_changes(action_clip=3)


@pytest.mark.parametrize(
    ("contract", "message"),
    [
        (None, "pass --contract with a YAML file or one of .*twist2"),
        ("twist", "no such contract.*twist2"),
        ("mjlab", r"160 numbers.*command 58.*the graph takes 154"),
        ({"extends": "nothing"}, "mine.yaml: it extends 'nothing'"),
        ({"observations": ["actions"], "action_scales": 1}, "mine.yaml: .*did you mean 'action_scale'"),
    ],
)
def test_a_missing_or_wrong_contract_is_named(tmp_path, contract, message):
    file = save_onnx(tmp_path / "policy.onnx", network())
    contract = save_yaml(tmp_path / "mine.yaml", contract) if isinstance(contract, dict) else contract
    with pytest.raises(pe.InputError, match=message):
        pe.score(file, [swaying(0, 3)], contract=contract, sim="mujoco")


def test_a_runs_params_give_history_scales_clips_and_rate(tmp_path):
    env = edited(writers.mjlab_env(), "observations/actor/history_length", 3) | {"decimation": 8}
    env["observations"]["actor"]["terms"]["joint_vel"] |= {"scale": 0.05, "clip": (-9, 9)}
    file, _ = writers.rsl_rl_run(tmp_path, env=env, clip_actions=2.0)
    contract = pe.load_policy(file).contract
    assert contract.observations[-2:] == (
        pe.Term(name="joint_vel", scale=0.05, clip=(-9, 9), history=3),
        pe.Term(name="actions", clip=(-2, 2), history=3),
    )
    assert (contract.control_fps, contract.action_clip) == (25, 2)
    export = pe.load_policy(writers.mjlab_export(tmp_path)[0]).contract
    assert (export.control_fps, export.action_clip, export.observations[-1].clip) == (25, 2, (-2, 2))


def test_isaac_labs_order_of_joints_is_its_back_ends_unless_the_robot_states_one(tmp_path):
    def order(physics, stated=None):
        env = edited(writers.isaac_env(), "sim/physics", physics and {"class_type": f"isaaclab_{physics}.physics:M"})
        save_yaml(tmp_path / "env.yaml", edited(env, "scene/robot/joint_ordering", stated))
        return pe.load_contract(tmp_path).joint_names

    assert [order(None), order("physx"), order("newton", "physx")] == ["isaac"] * 3
    assert [order("newton"), order("physx", "mjwarp")] == ["mujoco"] * 2
    assert order("newton", backwards := tuple(NAMES[::-1].tolist())) == backwards
    with pytest.raises(pe.InputError, match="joint_ordering robot_schema"):
        order("newton", "robot_schema")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("observations/actor/terms/joint_pos/delay_min_lag", 1, "delay_min_lag"),
        ("observations/actor/terms/joint_pos/func", "mdp:height_scan", "height_scan .known are"),
        ("observations/actor/terms/joint_pos/params", {"asset_cfg": {"joint_names": ["left.*"]}}, "choice of joints"),
        ("actions/joint_pos/smoothing", 0.1, "smoothing of the action"),
        ("actions/joint_pos/clip", {".*": (-1, 1)}, "clip of the action"),
        ("actions/joint_pos/use_default_offset", False, "use_default_offset"),
        ("scene/entities/robot/articulation/actuators/0/delay_min_lag", 2, "least delay"),
        ("commands", {}, "lacks 'motion'"),
    ],
)
def test_params_that_would_be_ignored_are_refused_unless_a_contract_is_given(tmp_path, key, value, message):
    file, _ = writers.rsl_rl_run(tmp_path, env=edited(writers.mjlab_env(), key, value))
    with pytest.raises(pe.InputError, match=f"env.yaml: .*{message}.*--contract"):
        pe.load_policy(file)
    assert pe.load_policy(file, CONTRACT).contract.activation == "elu"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("actions/JointPositionAction/offset", [0.0] * JOINTS, "offset other than"),
        ("actions/JointPositionAction/clip", [[-1, 1]] * JOINTS, "clip of the action"),
        ("observations/gait_phase", {"params": {}}, "gait_phase"),
    ],
)
def test_a_deploy_yaml_that_would_be_ignored_is_refused(tmp_path, key, value, message):
    with pytest.raises(pe.InputError, match=f"deploy.yaml: .*{message}"):
        pe.load_contract(save_yaml(tmp_path / "deploy.yaml", edited(writers.deploy_settings(), key, value)))


def test_python_tags_in_params_run_nothing(tmp_path):
    file, _ = writers.rsl_rl_run(tmp_path)
    with (tmp_path / "params/env.yaml").open("a") as params:
        params.write(f"extra: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']\n")
    pe.load_policy(file)
    assert not (tmp_path / "ran").exists()


def test_holosomas_own_pose_and_scale_replace_the_built_in_ones(tmp_path):
    robot = {
        "init_state": {"default_joint_angles": dict.fromkeys(NAMES.tolist(), 0.1)},
        "control": {"action_scale": 0.3},
    }
    joints = JointMap(
        pe.load_policy(writers.holosoma_export(tmp_path, experiment_config={"robot": robot})[0]).contract, pe.g1()
    )
    assert (set(joints.default_pos), set(joints.action_scale)) == ({0.1}, {0.3})


def test_a_pipeline_needs_its_yaml_and_no_bound_on_acceleration(tmp_path):
    file, _ = writers.pipeline_export(tmp_path, pd_target_max_accel=0.1)
    with pytest.raises(pe.InputError, match="pd_target_max_accel"):
        pe.load_policy(file)
    file.with_suffix(".yaml").unlink()
    with pytest.raises(pe.InputError, match=r"needs its unified_pipeline\.yaml"):
        pe.load_policy(file)


def test_external_weights_count_in_the_digest_and_must_be_whole(tmp_path):
    file, _ = writers.unitree_export(tmp_path)
    weights, before = file.with_suffix(".onnx.data"), pe.load_policy(file).digest()
    weights.write_bytes(bytes(4) + weights.read_bytes()[4:])
    assert pe.load_policy(file).digest() != before
    for damage in (lambda: weights.write_bytes(bytes(4)), weights.unlink):
        damage()
        with pytest.raises(pe.InputError, match=r"policy\.onnx: .*export it again"):
            pe.load_policy(file)


@pytest.mark.parametrize("kind", ["mlp", "recurrent"])
def test_onnxruntime_runs_our_export_on_any_batch(tmp_path, kind):
    checkpoint = writers.our_checkpoint(tmp_path, kind)
    pe.export_policy(checkpoint, tmp_path / "policy.onnx")
    policy, session = pe.load_policy(checkpoint), onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    inputs = {"obs": torch.randn(5, WIDTH), "context": torch.randn(5, policy.context_size)}
    found = session.run(None, {value.name: inputs[value.name].numpy() for value in session.get_inputs()})
    for ours, theirs in zip(policy(*inputs.values()), found, strict=False):
        np.testing.assert_allclose(ours.detach(), theirs, atol=1e-5)
    assert pe.load_policy(tmp_path / "policy.onnx").contract == CONTRACT


class Saving(nn.Module):
    def __init__(self, file):
        super().__init__()
        self.file = str(file)

    def forward(self, observation):
        torch.save(observation, self.file)
        return observation


class SavingWhenLoaded(Saving):
    @torch.jit.export
    def __getstate__(self):
        return self.file, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[str, bool]):
        self.file, self.training = state
        torch.save(torch.zeros(1), self.file)


@pytest.mark.parametrize(("module", "message"), [(Saving, "uses aten::save"), (SavingWhenLoaded, "would run code")])
def test_torchscript_that_does_more_than_arithmetic_is_refused_before_it_runs(tmp_path, module, message):
    file = save_script(tmp_path / "policy.pt", module(tmp_path / "ran"))
    (tmp_path / "ran").unlink(missing_ok=True)
    with pytest.raises(pe.InputError, match=f"policy.pt: .*{message}"):
        pe.load_policy(file, CONTRACT)
    assert not (tmp_path / "ran").exists()


def test_torchscript_with_a_call_in_a_default_argument_is_refused(tmp_path):
    file = save_script(tmp_path / "plain.pt", network())
    with zipfile.ZipFile(file) as plain, zipfile.ZipFile(tmp_path / "policy.pt", "w") as changed:
        for name in plain.namelist():
            changed.writestr(
                name, plain.read(name).replace(b"inplace: bool=False", b"inplace: bool=bool(torch.rand(1))")
            )
    with pytest.raises(pe.InputError, match="would run code"):
        pe.load_policy(tmp_path / "policy.pt", CONTRACT)


@pytest.mark.parametrize("name", ["policy.pt", "policy.onnx", "model_1.pt"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_policy_is_named(tmp_path, name, share):
    save_script(tmp_path / "policy.pt", network())
    writers.mjlab_export(tmp_path)
    writers.rsl_rl_run(tmp_path)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(pe.InputError, match=f"{name}: .*again"):
        pe.load_policy(tmp_path / name)


def test_holosomas_experiment_can_scale_actions_by_effort_over_stiffness(tmp_path):
    experiment = edited(writers.holosoma_experiment(), "robot/dof_effort_limit_list", (2 * writers.STIFFNESS).tolist())
    experiment["robot"]["control"] |= {"action_scale": 0.25, "action_scales_by_effort_limit_over_p_gain": True}
    file, _ = writers.holosoma_export(tmp_path, experiment_config=experiment)
    assert pe.load_policy(file).contract.action_scale == (0.5,) * JOINTS
