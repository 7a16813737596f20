"""Exports whose contract or clip could be misread: each is read as its files say, or is refused."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from scipy.spatial.transform import Rotation

import protomotions_eval as pe
from protomotions_eval.model.contract import JointMap
from protomotions_eval.workflows.sweep.target import contract_digest
from tests.support import clip_writers
from tests.support import policy_writers as writers
from tests.support.helpers import JOINTS, swaying
from tests.support.policy_writers import ISAAC, NAMES, WIDTH, edited, save_yaml

FENCE = "g1-moves/policy/B_Fence1.onnx"
XYZW = [1, 2, 3, 0]
G1 = JointMap(pe.load_contract("mjlab"), pe.g1())
# mjlab makes the G1's actuators motor by motor, in this order.
MOTORS = ("elbow shoulder wrist_roll", "hip_pitch hip_yaw waist_yaw", "hip_roll knee", "wrist_pitch wrist_yaw")
MOTORS += ("waist_pitch waist_roll", "ankle")
ACTUATOR_ORDER = [i for parts in MOTORS for i, name in enumerate(NAMES) if any(it in name for it in parts.split())]


def gains(stiffness, damping):
    lists = {"joint_stiffness": stiffness, "joint_damping": damping}
    return {key: ",".join(f"{it:.3f}" for it in np.broadcast_to(values, JOINTS)) for key, values in lists.items()}


WRONG_GAINS = {
    "motors-of-mjlab": (gains(1, -0.0), "placeholders"),
    "motors-of-isaac-lab": (gains(0, 0), "placeholders"),
    "motors-in-the-legs": (gains(np.where(np.arange(JOINTS) < 12, 1, 14.251), np.arange(JOINTS) >= 12), "placeholders"),
    "actuator-order": (gains(G1.robot_stiffness[ACTUATOR_ORDER], G1.robot_damping[ACTUATOR_ORDER]), "not in the order"),
    "isaac-order": (gains(G1.robot_stiffness[ISAAC], G1.robot_damping[ISAAC]), "not in the order"),
}


def rewritten(file, out, **changes):
    model = onnx.load(file)
    onnx.helper.set_model_props(model, {entry.key: entry.value for entry in model.metadata_props} | changes)
    onnx.save(model, out)
    return out


def assert_same_control(first, second, atol=1e-9):
    assert (first.observations, first.control_fps) == (second.observations, second.control_fps)
    for name, values in vars(JointMap(first, pe.g1())).items():
        np.testing.assert_allclose(getattr(JointMap(second, pe.g1()), name), values, atol=atol)


def linked(link, target):
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(target)
    return link


@pytest.mark.parametrize(
    ("file", "digest"),
    [
        ("g1-moves/policy/B_Fence1.onnx", "9a4017a5f0683463"),
        ("wbc/policy.onnx", "97284303a39dfe16"),
        ("unitree-rl-lab/gangnam_style/exported/policy.onnx", "85179b2b24720a9b"),
    ],
)
def test_real_trackers_keep_the_contracts_that_release_0_2_0_gave_them(data, file, digest):
    assert contract_digest(pe.load_policy(data / file).contract).startswith(digest)


@pytest.mark.parametrize("params", ["params", "."])
def test_a_real_run_confirms_its_exports_contract_and_mends_its_gains(data, tmp_path, params):
    shutil.copytree(data / "g1-moves-run", tmp_path / params, dirs_exist_ok=True)
    right = pe.load_policy(data / FENCE).contract
    policy = pe.load_policy(rewritten(data / FENCE, tmp_path / "policy.onnx"))
    assert contract_digest(policy.contract) == contract_digest(right)
    assert policy.contract_source == "the export's metadata, amended by " + f"{params}/env.yaml".removeprefix("./")
    for name in ("motors-of-mjlab", "actuator-order"):
        file = rewritten(data / FENCE, tmp_path / "policy.onnx", **WRONG_GAINS[name][0])
        assert_same_control(pe.load_policy(file).contract, right, atol=6e-4)


@pytest.mark.parametrize("fault", WRONG_GAINS)
def test_implausible_gains_are_refused_until_a_run_or_the_user_states_them(tmp_path, fault):
    listed, cause = WRONG_GAINS[fault]
    file, _ = writers.mjlab_export(tmp_path, **listed)
    for contract in (None, save_yaml(tmp_path / "rate.yaml", {"control_fps": 25})):
        with pytest.raises(pe.InputError, match=f"policy.onnx: .*{cause}.*env.yaml.*--contract"):
            pe.load_policy(file, contract)
    robots = save_yaml(tmp_path / "gains.yaml", {"stiffness": None, "damping": None})
    assert pe.load_policy(file, robots).contract.stiffness is None
    writers.rsl_rl_run(tmp_path)
    assert_same_control(pe.load_policy(file).contract, writers.CONTRACT)


def test_gains_that_are_only_unusual_are_kept(tmp_path):
    weak_knee = G1.robot_stiffness * np.where(NAMES == "left_knee_joint", 0.3, 1)
    randomised = G1.robot_stiffness * np.random.default_rng(0).uniform(0.5, 1.5, JOINTS)
    for stiffness in (G1.robot_stiffness, weak_knee, randomised, np.ones(JOINTS)):
        file, _ = writers.mjlab_export(tmp_path, **gains(stiffness, 0.1))
        np.testing.assert_allclose(pe.load_policy(file).contract.stiffness, stiffness, atol=6e-4)


def test_gains_out_of_order_are_refused_in_a_deploy_yaml_and_in_holosomas_metadata(tmp_path):
    shuffled = G1.robot_stiffness[ISAAC].tolist()
    with pytest.raises(pe.InputError, match=r"stiffness in the file deploy\.yaml is not in the order"):
        pe.load_contract(save_yaml(tmp_path / "deploy.yaml", writers.deploy_settings() | {"stiffness": shuffled}))
    with pytest.raises(pe.InputError, match="not in the order"):
        pe.load_policy(writers.holosoma_export(tmp_path, kp=shuffled)[0])


@pytest.mark.parametrize(
    ("version", "changes"),
    [
        (3, {"policy/joint_vel_rel/scale": 0.05, "policy/base_ang_vel/clip": (-0.5, 0.5)}),
        (3, {"policy/base_ang_vel/scale": (0.1, 0.2, 0.3), "policy/joint_pos_rel/clip": (-np.inf, 0.1)}),
        (3, {"policy/history_length": 3, "policy/history_order": "time"}),
        (5, {"actor/terms/joint_vel/scale": 0.0125, "actor/terms/actions/history_length": 2}),
    ],
)
def test_an_export_observes_what_the_checkpoint_of_its_run_does(tmp_path, version, changes):
    env = writers.mjlab_env() if version == 5 else writers.isaac_env()
    for key, value in changes.items():
        edited(env["observations"], key, value)
    export, _ = writers.mjlab_export(tmp_path, writers.MUJOCO if version == 5 else ISAAC)
    alone = pe.load_policy(export).contract
    checkpoint, _ = writers.rsl_rl_run(tmp_path, version, env, clip_actions=3.0)
    assert_same_control(pe.load_policy(export).contract, pe.load_policy(checkpoint).contract)
    assert pe.load_policy(export).contract.observations[:-1] != alone.observations[:-1]


def test_a_history_that_the_metadata_says_is_not_flattened_is_refused(tmp_path):
    unflattened = {"observation_terms_flatten_history_dim": ",".join(["0.000"] * 6)}
    assert pe.load_policy(writers.mjlab_export(tmp_path, **unflattened)[0]).contract.observations[0].history == 1
    file, _ = writers.mjlab_export(tmp_path, **unflattened, observation_terms_history_length=",".join(["3.000"] * 6))
    with pytest.raises(pe.InputError, match="history that is not flattened"):
        pe.load_policy(file)


def test_a_run_gives_the_digits_that_the_metadata_rounded_away(tmp_path):
    export, _ = writers.mjlab_export(tmp_path, observation_terms_scale="1.000,1.000,1.000,1.000,0.013,1.000")
    writers.rsl_rl_run(tmp_path, env=edited(writers.mjlab_env(), "observations/actor/terms/joint_vel/scale", 0.0125))
    assert pe.load_policy(export).contract.observations[4].scale == 0.0125


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("observations/actor/terms/joint_vel/scale", 0.05, "scale of joint_vel is not the one.*another run"),
        ("observations/actor/terms/joint_vel", None, "5 terms and the export has 6.*another run"),
        ("observations/actor/terms/joint_vel/func", "mdp:last_action", "actions where the export has joint_vel"),
        ("observations/actor/terms/joint_pos/func", "mdp:joint_pos", "observation joint_pos .known are"),
        ("observations/actor/terms/joint_pos/modifiers", [{"func": "mdp:bias"}], "modifiers of joint_pos_rel"),
        ("actions/joint_pos/use_default_offset", False, "use_default_offset"),
        ("actions/joint_pos/scale", 0.9, "action_scale for left_hip_pitch_joint is 0.9.*another run"),
        ("scene/entities/robot/init_state/joint_pos", {".*knee.*": 0.3}, "default_joint_pos for left_knee"),
        ("commands/motion/anchor_body_name", "pelvis", "anchor is pelvis"),
    ],
)
def test_a_run_that_contradicts_its_export_or_cannot_be_reproduced_is_refused(tmp_path, key, value, message):
    stated = {"observation_terms_scale": ",".join(["1.000"] * 6), "anchor_body_name": "torso_link"}
    export, _ = writers.mjlab_export(tmp_path, **stated)
    save_yaml(tmp_path / "params/env.yaml", edited(writers.mjlab_env(), key, value))
    with pytest.raises(pe.InputError, match=f"env.yaml: .*{message}.*--contract"):
        pe.load_policy(export)


def test_an_export_without_gains_or_an_anchor_takes_its_runs(data, tmp_path):
    """The export is from wbc-mjlab, which has its own observation functions and action term."""
    right = pe.load_policy(data / "wbc/policy.onnx").contract
    env = writers.mjlab_env()
    terms = env["observations"]["actor"]["terms"]
    terms = {term.name: terms.get(term.name, {"func": f"wbc.mdp:{term.name}"}) for term in right.observations}
    edited(env, "observations/actor/terms", terms)["actions"] = {"joint_pos": {"command_name": "motion"}}
    edited(env, "scene/entities/robot/init_state/joint_pos", writers.by_name(np.array(right.default_joint_pos)))
    save_yaml(tmp_path / "params/env.yaml", edited(env, "commands/motion/anchor_body_name", "pelvis"))
    model = onnx.load(data / "wbc/policy.onnx")
    onnx.helper.set_model_props(model, {it.key: it.value for it in model.metadata_props if "anchor" not in it.key})
    onnx.save(model, tmp_path / "policy.onnx")
    trained = right.with_changes(stiffness=tuple(writers.STIFFNESS), damping=tuple(writers.DAMPING), anchor="pelvis")
    assert pe.load_policy(tmp_path / "policy.onnx").contract == trained


def test_a_deploy_yaml_gives_an_export_its_rate_and_scales_and_other_tools_files_give_nothing(tmp_path):
    export, _ = writers.mjlab_export(tmp_path, ISAAC)
    alone = pe.load_policy(export).contract
    save_yaml(tmp_path / "env.yaml", {"name": "conda", "dependencies": ["numpy"]})
    (tmp_path / "deploy.yaml").write_text("kind: Service\n---\nkind: Deployment\n")
    assert pe.load_policy(export).contract == alone
    save_yaml(tmp_path / "deploy.yaml", writers.deploy_settings())
    assert pe.load_policy(export).contract == alone
    deploy = edited(writers.deploy_settings(), "observations/base_ang_vel/scale", [0.2] * 3)
    save_yaml(tmp_path / "deploy.yaml", deploy | {"step_dt": 0.04})
    contract = pe.load_policy(export).contract
    assert (contract.control_fps, contract.observations[2].scale) == (25, (0.2,) * 3)


def test_holosomas_default_experiment_is_the_built_in_contract(tmp_path):
    plain = pe.load_policy(writers.holosoma_export(tmp_path)[0]).contract
    file, _ = writers.holosoma_export(tmp_path, experiment_config=writers.holosoma_experiment())
    assert pe.load_policy(file).contract == plain.with_changes(default_joint_pos=writers.by_name(writers.BENT))


def test_holosomas_experiment_gives_the_terms_the_rate_and_the_reference_body(tmp_path):
    experiment = edited(writers.holosoma_experiment("pelvis"), "simulator/config/sim/control_decimation", 8)
    edited(experiment, "robot/control/action_clip_value", 5)
    group = experiment["observation"]["groups"]["actor_obs"]
    group["terms"]["base_ang_vel"]["scale"] = 0.25
    group["terms"]["dof_vel"] |= {"scale": 0.05, "clip": [-1, 2]}
    group["terms"]["a_first"] = group["terms"].pop("motion_command")
    group["history_length"] = 2
    contract = pe.load_policy(writers.holosoma_export(tmp_path, experiment_config=experiment)[0]).contract
    assert (contract.control_fps, contract.anchor, contract.action_clip) == (25, "pelvis", 5)
    assert [(term.name, term.scale, term.clip) for term in contract.observations] == [
        ("command", 1, None),
        ("actions", 1, None),
        ("base_ang_vel", 0.25, None),
        ("joint_pos", 1, None),
        ("joint_vel", 0.05, (-20, 40)),
        ("motion_anchor_ori_b", 1, None),
    ]
    assert {(term.history, term.history_start) for term in contract.observations} == {(2, "zeros")}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("observation/groups/actor_obs/terms/dof_pos/func", "wbt:obj_pos_b", "observation obj_pos_b"),
        ("observation/groups/actor_obs/terms/dof_pos/params", {"legs": True}, "params of dof_pos"),
        ("robot/control/control_type", "T", "control_type T"),
        ("action/terms/joint_control/func", "terms:FixedJointPositionActionTerm", "action FixedJoint"),
        ("randomization/setup_terms/setup_action_delay_buffers/params/ctrl_delay_step_range", [1, 2], "least delay"),
        ("command/setup_terms", {}, "no body_name_ref"),
    ],
)
def test_an_experiment_of_holosoma_that_cannot_be_reproduced_is_refused(tmp_path, key, value, message):
    file, _ = writers.holosoma_export(tmp_path, experiment_config=edited(writers.holosoma_experiment(), key, value))
    with pytest.raises(pe.InputError, match=f"policy.onnx: .*{message}"):
        pe.load_policy(file)


def turning_clip():
    """Makes a clip whose root rolls, pitches and turns, so that misreading its quaternions changes it."""
    qpos = swaying(0, 40).qpos.astype(np.float64)
    qpos[:, :2] -= qpos[0, :2]  # A library stores clips with this offset removed.
    angles = np.linspace([0.1, -0.2, 0.5], [-0.1, 0.2, 1.5], len(qpos))
    qpos[:, 3:7] = Rotation.from_euler("xyz", angles).as_quat(scalar_first=True)
    return qpos


def embedded(file):
    return pe.load_motions(file).clip(0)


@pytest.mark.parametrize("body", ["pelvis", "torso_link", "left_knee_link"])
def test_holosomas_embedded_clip_follows_the_experiments_reference_body(tmp_path, body):
    qpos = turning_clip()
    pos, quat = (array[:, pe.g1().link_names.index(body)] for array in clip_writers.bodies(qpos))
    tables = {
        "joint_pos": qpos[:, 7:],
        "joint_vel": qpos[:, 7:] + 9,
        "ref_pos_xyz": pos,
        "ref_quat_xyzw": quat[:, XYZW],
    }
    described = {"dof_names": NAMES.tolist(), "experiment_config": writers.holosoma_experiment(body)}
    clip_writers.write_onnx(tmp_path / "a.onnx", tables, {key: json.dumps(it) for key, it in described.items()})
    np.testing.assert_allclose(embedded(tmp_path / "a.onnx").qpos, qpos, atol=1e-5)


def write_tables(file, quat_columns, links=slice(None), joints=slice(None)):
    qpos = turning_clip()
    pos, quat = clip_writers.bodies(qpos)
    root = Rotation.from_quat(qpos[:, 3:7], scalar_first=True)
    spin = 50 * (root[1:] * root[:-1].inv()).as_rotvec()
    ang_vel = np.broadcast_to(np.vstack([spin, spin[-1]])[:, None], pos.shape)
    bodies = {"pos": pos, "quat": quat[..., quat_columns], "lin_vel": 50 * np.gradient(pos, axis=0), "ang_vel": ang_vel}
    tables = {f"body_{name}_w": table[:, links] for name, table in bodies.items()}
    tables |= {"joint_pos": qpos[:, 7:][:, joints], "joint_vel": qpos[:, 7:] + 9}
    names = {"joint_names": ",".join(NAMES), "body_names": ",".join(pe.g1().link_names[links])}
    clip_writers.write_onnx(file, tables, names)
    return file


@pytest.mark.parametrize("links", [slice(None), slice(1)], ids=["all-bodies", "root-only"])
def test_an_embedded_clip_is_the_same_with_xyzw_quaternions(tmp_path, links):
    wxyz, xyzw = (embedded(write_tables(tmp_path / "a.onnx", order, links)) for order in (slice(None), XYZW))
    np.testing.assert_allclose(xyzw.qpos, turning_clip(), atol=1e-6)
    np.testing.assert_array_equal(xyzw.qvel, wxyz.qvel)


def test_an_embedded_clip_whose_bodies_contradict_its_joint_names_is_refused(tmp_path):
    with pytest.raises(pe.InputError, match="show the angles to be in Isaac's"):
        embedded(write_tables(tmp_path / "a.onnx", slice(None), joints=ISAAC))


def test_a_real_export_rewritten_with_xyzw_quaternions_has_the_same_clip(data, tmp_path):
    model = onnx.load(data / FENCE)
    name = next(node.input[0] for node in model.graph.node if node.output[0] == "body_quat_w")
    table = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    table.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(table)[..., XYZW], name))
    onnx.save(model, tmp_path / "B_Fence1.onnx")
    assert pe.load_motions(tmp_path / "B_Fence1.onnx").digest == pe.load_motions(data / FENCE).digest


def slow_run(folder):
    """Writes a 25 Hz run, and returns its checkpoint and its export."""
    folder.mkdir(parents=True)
    checkpoint, _ = writers.rsl_rl_run(folder, env=writers.mjlab_env() | {"decimation": 8}, clip_actions=3.0)
    return checkpoint, writers.mjlab_export(folder / "exported")[0]


def test_a_link_gets_the_contract_of_its_target(tmp_path):
    for target in slow_run(tmp_path / "run"):
        right = pe.load_policy(target)
        assert right.contract.control_fps == 25
        link = linked(tmp_path / "links" / target.name, ".." / target.relative_to(tmp_path))
        through_folder = linked(tmp_path / "folders" / target.stem, target.parent) / target.name
        for file in (link, linked(tmp_path / "more" / target.name, link), through_folder):
            assert pe.load_policy(file).contract == right.contract
        assert pe.load_policy(link).contract_source == f"{right.contract_source} beside the link's target"
    assert pe.load_contract(linked(tmp_path / "mine.yaml", tmp_path / "run/params/env.yaml")).action_clip == 3


def test_links_to_nameless_blobs_find_the_files_beside_the_links(tmp_path):
    """Hugging Face's cache is laid out like this."""
    _, export = slow_run(tmp_path / "snapshot")
    right = pe.load_policy(export).contract
    (tmp_path / "blobs").mkdir()
    for index, file in enumerate([it for it in (tmp_path / "snapshot").rglob("*") if it.is_file()]):
        linked(file, file.rename(tmp_path / "blobs" / str(index)))
    assert pe.load_policy(export).contract == right
    assert pe.load_policy(linked(tmp_path / "links/best.onnx", export)).contract == right


def test_files_beside_a_link_and_beside_its_target_must_agree(tmp_path):
    _, export = slow_run(tmp_path / "run")
    link = linked(tmp_path / "other/policy.onnx", export)
    shutil.copytree(tmp_path / "run/params", tmp_path / "other/params")
    assert pe.load_policy(link).contract.control_fps == 25
    save_yaml(tmp_path / "other/params/env.yaml", writers.mjlab_env())
    with pytest.raises(pe.InputError, match=r"run and those in .*other give it different control_fps.*--contract"):
        pe.load_policy(link)
    assert pe.load_policy(link, tmp_path / "run").contract.control_fps == 25


def test_a_link_takes_its_targets_external_weights_and_pipeline_yaml(tmp_path):
    export, _ = writers.unitree_export(tmp_path / "run")
    link, weights = linked(tmp_path / "links/best.onnx", export), export.with_suffix(".onnx.data")
    (link.parent / weights.name).write_bytes(bytes(weights.stat().st_size))
    found, right = pe.load_policy(link), pe.load_policy(export)
    assert (found.contract, found.digest()) == (right.contract, right.digest())
    assert torch.equal(found.module(torch.ones(1, WIDTH)), right.module(torch.ones(1, WIDTH)))

    pipeline, _ = writers.pipeline_export(tmp_path / "pipeline")
    link = linked(tmp_path / "links/pipeline.onnx", pipeline)
    assert pe.load_policy(link).contract == pe.load_policy(pipeline).contract
    save_yaml(link.with_suffix(".yaml"), {"timing": {"control_dt": 0.04}})
    with pytest.raises(pe.InputError, match="both describe it"):
        pe.load_policy(link)


def test_a_policy_says_where_its_contract_came_from(tmp_path):
    export, _ = writers.mjlab_export(tmp_path / "alone")
    checkpoint, _ = slow_run(tmp_path / "run")
    rate = save_yaml(tmp_path / "rate.yaml", {"control_fps": 25})
    ours = writers.our_checkpoint(tmp_path, "mlp")
    for file, contract, source in [
        (export, None, "the export's metadata (which states no rate)"),
        (export, "twist2", "the built-in contract twist2"),
        (export, writers.contract_file(tmp_path), "the file contract.yaml"),
        (export, tmp_path / "run", "the run's params/env.yaml in run"),
        (export, writers.CONTRACT, "Python code"),
        (checkpoint, None, "the run's params/env.yaml"),
        (ours, None, "the checkpoint"),
        (ours, rate, "the checkpoint, amended by the file rate.yaml"),
    ]:
        assert pe.load_policy(file, contract).contract_source == source
    assert pe.Policy(writers.network(), writers.CONTRACT).contract_source == "Python code"


def test_metadata_that_is_not_text_is_skipped_or_refused_by_name(tmp_path):
    file, _ = writers.mjlab_export(tmp_path, KEY0="a", run_path="PATH", observation_terms_scale="1,1,1,1,0.05,1")
    right, content = pe.load_policy(file).contract, file.read_bytes()
    file.write_bytes(content.replace(b"KEY0", b"\xff\xfe\xfd\xfc").replace(b"PATH", b"\xff\xfe\xfd\xfc"))
    assert pe.load_policy(file).contract == right
    file.write_bytes(content.replace(b"1,0.05,1", b"1,0.\xff5,1"))
    with pytest.raises(pe.InputError, match="observation_terms_scale is not a list of numbers"):
        pe.load_policy(file)


@pytest.mark.parametrize("name", ["env.yaml", "agent.yaml"])
def test_odd_yaml_in_a_runs_files_is_read_or_refused_by_name(tmp_path, name):
    checkpoint, _ = writers.rsl_rl_run(tmp_path)
    file, right = tmp_path / "params" / name, pe.load_policy(checkpoint).contract
    settings = file.read_text()
    file.write_text(f"{settings}started: 2024-13-01\nrun: 0x_\n")
    assert pe.load_policy(checkpoint).contract == right
    for line, message in [("deep: " + "[" * 5000 + "]" * 5000, "nest"), ("a: 1\na: 2", "repeats the key")]:
        file.write_text(f"{settings}{line}\n")
        with pytest.raises(pe.InputError, match=f"{name}: .*{message}"):
            pe.load_policy(checkpoint)
