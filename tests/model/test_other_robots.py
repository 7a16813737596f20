"""A G1 with 23 joints, written as robot makers write MJCF: torque motors in their own order, and no floor."""

import csv
import json
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
import yaml
from torch import nn

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.sim.warp import repeats_on_a_gpu
from tests.support.helpers import mlp_policy, swaying
from tests.support.policy_writers import save_onnx, save_yaml
from tests.support.robots import DESCRIPTION, G1_FILE, KEPT, small_spec, write_robot


def joint_error_in_plain_mujoco(qpos):
    """Returns the joint error of a robot whose servos hold the reference's angles."""
    spec = small_spec()
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
    for motor in spec.actuators:
        motor.set_to_position(kp=150 if "hip" in motor.target or "knee" in motor.target else 40, kv=2)
        motor.ctrllimited, motor.forcerange = False, [-30, 30]
    model = spec.compile()
    data, errors = mujoco.MjData(model), []
    data.qpos[:] = qpos[0]
    mujoco.mj_differentiatePos(model, data.qvel, 0.02, qpos[0], qpos[1])
    for frame in range(len(qpos) - 1):
        data.ctrl[:] = qpos[frame, 7:][::-1]
        mujoco.mj_step(model, data, 4)
        errors.append(np.abs(data.qpos - qpos[frame + 1])[7:].mean())
    return np.mean(errors)


@pytest.mark.slow
def test_a_g1_with_fewer_joints_scores_a_g1_clip_as_plain_mujoco_does(sim, tmp_path):
    idle = nn.Linear(23, 23)
    nn.init.zeros_(idle.weight), nn.init.zeros_(idle.bias)
    policy = save_onnx(tmp_path / "policy.onnx", idle, inputs={"obs": torch.zeros(1, 23)})
    contract = save_yaml(tmp_path / "c.yaml", {"observations": ["joint_pos"], "action_mode": "reference_residual"})
    qpos = swaying(0, 15).qpos
    np.savetxt(tmp_path / "clip.csv", qpos, delimiter=",")
    reading = ["--robot", write_robot(tmp_path), "--fps", 50, "--quat-order", "wxyz"]
    packing = ["pack", tmp_path / "clip.csv", *reading, "--out", tmp_path / "small.motionlib"]
    scoring = ["score", policy, "--contract", contract, "--motions", packing[-1], *reading[:2], "--sim", sim]
    for command in (packing, [*scoring, "--repeats", 1, "--out", tmp_path]):
        assert main(list(map(str, command))) == 0
    (row,) = csv.DictReader((tmp_path / "episodes.csv").read_text().splitlines())
    expected = joint_error_in_plain_mujoco(qpos[:, np.r_[:7, 7 + np.array(KEPT)]])
    assert float(row["joint_error"]) == pytest.approx(expected, rel=2e-3)
    assert json.loads((tmp_path / "summary.json").read_text())["provenance"]["robot"]["damping"] == 2


def test_a_policy_for_all_29_joints_does_not_fit_it(tmp_path):
    policy = pe.Policy(nn.Identity(), pe.Contract(observations=["actions"], joint_names=pe.g1().joint_names))
    with pytest.raises(pe.InputError, match="drives 29 joints and the robot has 23"):
        pe.score(policy, [swaying(0, 3)], robot=write_robot(tmp_path))


def test_the_models_own_servos_are_kept():
    plain, ours = mujoco.MjModel.from_xml_path(str(G1_FILE)), pe.g1().model
    for name in ("trnid", "gainprm", "biasprm", "forcerange", "ctrllimited"):
        assert np.array_equal(getattr(ours, f"actuator_{name}"), getattr(plain, f"actuator_{name}"))


def test_a_model_without_settings_gets_a_stable_integrator_and_the_descriptions_limits(tmp_path):
    spec = small_spec()
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_EULER
    spec.joint("left_knee_joint").actfrcrange = [-5, 5]
    assert pe.Robot(write_robot(tmp_path, spec)).model.actuator_forcerange[2:4, 1].tolist() == [30, 5]
    model = pe.Robot(write_robot(tmp_path, spec, effort_limit=70, timestep=0.002)).model
    assert (model.opt.integrator, model.opt.timestep) == (int(mujoco.mjtIntegrator.mjINT_IMPLICITFAST), 0.002)
    assert set(model.actuator_forcerange[:, 1]) == {70} and not model.jnt_actfrclimited.any()


def test_a_box_is_a_sole_by_its_corners(tmp_path):
    spec = small_spec()
    foot = spec.body("left_ankle_roll_link")
    for geom in foot.geoms:
        geom.contype = geom.conaffinity = 0
    foot.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=[0.1, 0.03, 0.01], pos=[0.04, 0, -0.02])
    sole = pe.Robot(write_robot(tmp_path, spec)).soles[0]
    np.testing.assert_allclose([sole.min(0), sole.max(0)], [[-0.06, -0.03, -0.03, 0], [0.14, 0.03, -0.01, 0]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stiffness": None}, "small.xml: it gives left_hip_pitch_joint no stiffness"),
        ({"anchor": "chest"}, "small.yaml: the robot has no link 'chest'"),
        ({"tracked_bodies": ["nose"]}, "no body 'nose'"),
        ({"imu_site": "left_rubber_hand"}, "pelvis has no site"),
        ({"feet": ["left_ankle_pitch_link"]}, "no geom that collides"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(tmp_path, changes, message):
    with pytest.raises(pe.InputError, match=message):
        pe.Robot(write_robot(tmp_path, **changes))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('<freejoint name="root"/>', "", "freejoint"),
        ('name="left_knee_joint"', 'name="left_knee_joint" pos="0 0 0.1"', "'left_knee_joint' must be"),
        ('name="left_knee_joint"', 'name="left_knee_joint" type="slide"', "'left_knee_joint' must be"),
        ("</mujoco>", "", "MuJoCo cannot load it"),
    ],
)
def test_a_model_that_cannot_be_driven_is_refused(tmp_path, old, new, message):
    (tmp_path / "robot.xml").write_text(G1_FILE.read_text().replace(old, new))
    with pytest.raises(pe.InputError, match="has no description"):
        pe.Robot(tmp_path / "robot.xml")
    (tmp_path / "robot.yaml").write_text(yaml.dump(DESCRIPTION))
    with pytest.raises(pe.InputError, match=f"robot.xml: .*{message}"):
        pe.Robot(tmp_path / "robot.xml")


def test_results_of_two_models_with_one_description_are_not_compared(tmp_path):
    shipped = Path(pe.__file__).with_name("model")
    (tmp_path / "g1.yaml").write_bytes((shipped / "g1.yaml").read_bytes())
    for name, mass in (("same", "3.813"), ("heavier", "5")):
        (tmp_path / "g1.xml").write_text((shipped / "g1.xml").read_text().replace('mass="3.813"', f'mass="{mass}"'))
        pe.score(mlp_policy(), [swaying(0, 2)], robot=tmp_path / "g1.yaml", sim="mujoco", out=tmp_path / name)
    pe.score(mlp_policy(), [swaying(0, 2)], sim="mujoco", out=tmp_path / "shipped")
    pe.compare([tmp_path / "shipped", tmp_path / "same"])
    with pytest.raises(pe.InputError, match=r"robot\.model_sha256"):
        pe.compare([tmp_path / "shipped", tmp_path / "heavier"])


@pytest.mark.parametrize(
    "addition",
    [
        '<option gravity="0 0 -1.62"/>',
        '<option iterations="1"/>',
        '<option><flag contact="disable"/></option>',
        '<contact><exclude body1="pelvis" body2="left_knee_link"/></contact>',
        '<equality><joint joint1="waist_yaw_joint"/></equality>',
    ],
)
def test_a_robot_is_known_by_all_of_its_physics(tmp_path, addition):
    (tmp_path / "robot.yaml").write_text(yaml.dump(DESCRIPTION))
    hashes = []
    for text in ("", "<!-- a remark -->", addition):
        (tmp_path / "robot.xml").write_text(G1_FILE.read_text().replace("</mujoco>", f"{text}</mujoco>"))
        hashes.append(pe.Robot(tmp_path / "robot.xml").identity["model_sha256"])
    assert hashes[0] == hashes[1] != hashes[2]


def test_on_a_gpu_only_the_kinds_of_robot_that_were_measured_are_called_repeatable():
    def with_fingers(count):
        spec = mujoco.MjSpec.from_file(str(G1_FILE))
        for index in range(count):
            finger = spec.body("left_wrist_yaw_link").add_body()
            finger.add_joint(name=f"finger_{index}"), finger.add_geom(size=[0.01, 0, 0])
        return spec

    coupled, elliptic, lumpy, with_prop = with_fingers(2), with_fingers(0), with_fingers(0), with_fingers(0)
    lumpy.body("pelvis").add_geom(type=mujoco.mjtGeom.mjGEOM_ELLIPSOID, size=[0.1, 0.1, 0.2])
    with_prop.worldbody.add_body(mocap=True).add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=[0.1, 0.1, 0.2])
    coupled.add_equality(type=mujoco.mjtEq.mjEQ_JOINT, name1="finger_0", name2="finger_1")
    elliptic.option.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
    specs = [small_spec(), with_prop, with_fingers(13), with_fingers(14), coupled, elliptic, lumpy]
    assert [repeats_on_a_gpu(spec.compile()) for spec in specs] == [True, True, True, False, False, False, False]
