"""The real Isaac Lab, in the scene that the simulator builds for itself."""

import json

import mujoco
import numpy as np
import pytest
import torch

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.sim.engines import make_simulator
from protomotions_eval.sim.simulator import DELAY, PHYSICS, Variability
from tests.support import training
from tests.support.helpers import CONTRACT, STANDING, array, mlp_policy, swaying
from tests.support.reference_rollouts import score_against
from tests.support.robots import G1_FILE, KEPT, small_spec, write_robot

CHANGES = {
    "friction": 0.05,
    "motor_strength": 0.6,
    "payload": 8.0,
    "com_x": 0.08,
    "com_y": -0.08,
    "com_z": 0.2,
    "mass": 1.3,
    "action_delay": 0.015,
}


def played(sim, model, qpos, physics=None, steps=10):
    """Returns the final poses of robots that start with a push and a spin, and whose targets oscillate."""
    physics = torch.tensor([list(PHYSICS.values())] if physics is None else physics)
    variability = Variability(model.body("torso_link").id, max_delay=physics[:, DELAY].max().item())
    simulator = make_simulator(model, 4, pe.SimConfig(sim=sim, num_envs=len(physics)), variability=variability)
    start = torch.tensor(qpos, dtype=torch.float32, device=simulator.device)
    qvel = torch.zeros_like(simulator.qvel)
    qvel[:, :6] = torch.tensor([0.4, -0.3, 0.0, 0.5, -0.4, 0.6])
    simulator.reset(torch.ones_like(simulator.faults, dtype=torch.bool), start[None], qvel)
    simulator.physics[:] = physics
    for step in range(steps):
        simulator.targets[:] = start[7:] + 0.1 * torch.sin(0.5 * step + torch.arange(model.nu, device=start.device))
        simulator.step()
    assert not simulator.faults.any()
    return array(simulator.qpos)


def turned(qpos):
    return np.r_[qpos[:3], np.cos(1), 0, 0, np.sin(1), qpos[7:]]


@pytest.mark.slow
def test_wbc_finishes_the_kimodo_clips_as_in_the_reference(isaaclab, data):
    result = score_against(
        data, "wbc", data / "wbc/policy.onnx", data / "protomotions/kimodo_csv", fps=30, sim=isaaclab
    )
    assert (result.num_evaluated, result.success_rate) == (5, 1)
    assert (
        result.effort.simulated_steps == 5 * result.episodes.columns()["steps"].max()
    )  # The batch does not shrink for the last jobs.


@pytest.mark.slow
def test_each_column_of_physics_acts_as_in_mujoco_warp(isaaclab):
    physics = [list((PHYSICS | change).values()) for change in [{}, *({name: CHANGES[name]} for name in PHYSICS)]]
    found, expected = (played(sim, pe.g1().model, turned(STANDING), physics) for sim in (isaaclab, "warp"))
    errors, effects = np.abs(found - expected).max(axis=1), np.abs(expected - expected[0]).max(axis=1)
    # Newton works out contact softness again for new masses. Our other simulators keep the nominal model's.
    inertial = np.array([name.startswith(("mass", "payload", "com_")) for name in ("nominal", *PHYSICS)])
    assert (errors < np.where(inertial, 0.2 * effects, 1e-3)).all(), errors
    assert (effects[1:] > 0.02).all()


@pytest.mark.slow
def test_limbs_collide_as_in_mujoco_unless_masks_keep_them_apart(isaaclab):
    crossed = STANDING.copy()
    crossed[[2, 8, 14]] = 2.0, -0.15, 0.15
    ghostly = pe.g1().with_gains(None, None)
    ghostly.geom_contype[1:] = ghostly.body_contype[1:] = 0
    solid_end, ghostly_end = (played("mujoco", model, crossed) for model in (pe.g1().model, ghostly))
    assert np.abs(solid_end - ghostly_end).max() > 1e-2
    np.testing.assert_allclose(played(isaaclab, pe.g1().model, crossed), solid_end, atol=1e-3)
    np.testing.assert_allclose(played(isaaclab, ghostly, crossed), ghostly_end, atol=1e-3)


@pytest.mark.slow
def test_another_robot_moves_as_in_mujoco_warp(isaaclab, tmp_path):
    """The robot has welded links, a name that USD forbids, damped joints, a mesh, and soles with no priority."""
    spec = small_spec()
    spec.body("left_hip_yaw_link").name = "left/hip yaw"
    for joint in spec.joints[1:]:
        joint.damping[0], joint.frictionloss = 0.3, 0.1
    for geom in spec.geoms:
        geom.priority = 0
    corners = [[x, y, z] for x in (0.1, 0.25) for y in (-0.03, 0.03) for z in (-0.036, 0.0)]
    spec.add_mesh(name="toe", uservert=np.ravel(corners))
    spec.body("left_ankle_roll_link").add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname="toe")
    model = pe.Robot(write_robot(tmp_path, spec)).model
    physics = [list(PHYSICS.values()), list((PHYSICS | {"friction": 0.05}).values())]
    qpos = turned(np.r_[STANDING[:7], STANDING[7:][KEPT]])
    found, expected = (played(sim, model, qpos, physics) for sim in (isaaclab, "warp"))
    assert np.abs(found - expected).max() < 1e-3 < 3e-2 < np.abs(expected[0] - expected[1]).max()


def add_prop(spec):
    spec.worldbody.add_body(mocap=True).add_geom(size=[0.1, 0, 0])


def mask_one_sole(spec):
    geom = spec.body("left_ankle_roll_link").geoms[0]
    geom.contype = geom.conaffinity = 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (add_prop, "with props"),
        (lambda spec: spec.add_pair(geomname1="floor", geomname2="pelvis"), "with contact pairs"),
        (mask_one_sole, "world and left_ankle_roll_link apart"),
    ],
)
@pytest.mark.slow
def test_what_usd_would_lose_is_refused_by_name(isaaclab, change, message):
    spec = mujoco.MjSpec.from_file(str(G1_FILE))
    change(spec)
    with pytest.raises(pe.InputError, match=message):
        make_simulator(spec.compile(), 4, pe.SimConfig(sim=isaaclab, num_envs=1))


@pytest.mark.slow
def test_simulators_share_the_one_simulation(isaaclab):
    """Smaller simulators and those with other gains share a scene, and larger ones replace it."""

    def env_of(num_envs, contract=CONTRACT):
        library, config = pe.MotionLib([swaying(0, 40)], 50.0), pe.SimConfig(sim=isaaclab, num_envs=num_envs)
        return pe.TrackingEnv(library, contract, config, variations=pe.Variations(mass=(0.8, 1.2), friction=(0.5, 1)))

    def stepped(env):
        for _ in range(2):
            env.step(torch.ones_like(env.state.action))
        return env.sim.qpos.clone()

    env = env_of(6)
    start = env.save_state()
    expected = stepped(env)
    for num_envs in (2, 7):
        env.restore_state(start)
        stepped(env_of(num_envs, CONTRACT.with_changes(stiffness=20.0)))
        assert torch.equal(stepped(env), expected)


@pytest.mark.slow
def test_training_with_evaluation_equals_training_without(isaaclab, tmp_path):
    def evaluate_forgetfully(trainer):
        env, restore = trainer.agent.env, trainer.agent.env.restore_state
        env.restore_state = lambda saved: restore(saved | {"sim.warmstart": torch.zeros_like(env.sim.warmstart)})
        training.evaluate_and_raise(trainer)

    def trained(*between):
        return training.trained(tmp_path, config, *between, epochs=1)

    config = training.small(isaaclab, "recurrent", device="cpu", **{"evaluator.reweighting": None})
    assert config.variations.changes_model
    unbroken = trained()
    assert trained(training.evaluate) == unbroken
    assert trained(training.evaluate_and_raise) == unbroken
    assert trained(evaluate_forgetfully) != unbroken


@pytest.mark.slow
def test_the_commands_train_with_validation_and_score(isaaclab, tmp_path, capfd):
    for name, clip in {"seen": swaying(0, 8), "unseen": swaying(1, 6)}.items():
        np.savetxt(tmp_path / f"{name}.csv", clip.qpos[:, [0, 1, 2, 4, 5, 6, 3, *range(7, 36)]], delimiter=",")
    settings = training.SMALL | {"epochs": 2, "eval_every": 1, "validation_motions": [str(tmp_path / "unseen.csv")]}
    (tmp_path / "train.yaml").write_text(json.dumps(settings))
    shared = ["--sim", isaaclab, "--motions", str(tmp_path / "seen.csv"), "--fps", "50", "--quat-order", "xyzw"]
    assert not main(["train", str(tmp_path / "train.yaml"), "--out", str(tmp_path / "run"), *shared])
    assert capfd.readouterr().out.count("success 100.0%, validation 100.0%") == 3

    policy = str(tmp_path / "run/last.safetensors")
    assert not main(["score", policy, "--mode", "execution", "--out", str(tmp_path / "result"), *shared])
    assert json.loads((tmp_path / "result/summary.json").read_text())["provenance"]["engine"] == "isaaclab"


@pytest.mark.slow
def test_sim2sim_plays_the_same_episodes_there(isaaclab, tmp_path):
    clips = [swaying(0, 5), swaying(1, 15, rise=3.5)]
    comparison = pe.sim_to_sim(mlp_policy(), clips, sims=["mujoco", isaaclab], repeats=1, out=tmp_path)
    assert json.loads((tmp_path / "isaaclab/summary.json").read_text())["provenance"]["engine"] == "isaaclab"
    expected, found = (result.episodes.columns() for result in comparison.results.values())
    assert (found["success"].tolist(), comparison.differing_clips) == ([True, False], [])
    np.testing.assert_allclose(found["joint_error"], expected["joint_error"], rtol=1e-3)


@pytest.mark.slow
def test_an_overflow_is_an_error_and_not_a_score(isaaclab):
    with pytest.raises(pe.InputError, match=r"room\.constraints=32"):
        pe.score(mlp_policy(), [swaying(0, 5)], sim=isaaclab, room=pe.Room(constraints=16))


def test_a_missing_package_names_its_extra(monkeypatch):
    for missing, physics in {"isaaclab": "newton", "isaacsim": "physx"}.items():
        monkeypatch.setattr("protomotions_eval.sim.isaaclab.find_spec", lambda name, it=missing: name != it or None)
        with pytest.raises(pe.InputError, match=rf"pip install -e '\.\[{missing}\]'"):
            make_simulator(pe.g1().model, 4, pe.SimConfig(sim="isaaclab", isaac_physics=physics))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"isaac_scene": "scene.usd"}, "must be an InteractiveScene"),
        ({"isaac_physics": "physx"}, "set sim to isaaclab"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(settings, message):
    with pytest.raises(pe.InputError, match=message):
        pe.ScoreConfig.load(overrides=settings)
