"""Observations and kinematics against MuJoCo's own, in float64."""

import mujoco
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import protomotions_eval as pe
from protomotions_eval.env.terms import TERMS
from tests.support.helpers import CONTRACT, JOINTS, array, posed, swaying
from tests.support.metric_formulas import TRACKED, aligned_errors, bodies, from_anchor


def make_env(sim, contract=CONTRACT, clips=None, num_envs=2):
    library = pe.MotionLib(clips or [swaying(0, 60), swaying(1, 60)], 50.0)
    env = pe.TrackingEnv(library, contract, pe.SimConfig(sim=sim, num_envs=num_envs))
    env.motion_manager.frames.fill_(0)
    env.reset(torch.ones_like(env.done))
    return env


def wiggle(env, step):
    env.step(torch.sin(torch.arange(JOINTS) + step).expand(env.num_envs, -1))


def local_velocity(data, kind, name):
    velocity, model = np.empty(6), pe.g1().model
    mujoco.mj_objectVelocity(model, data, kind, mujoco.mj_name2id(model, kind, name), velocity, 1)
    return velocity[3:], velocity[:3]


def test_every_term_matches_mujoco_in_the_policys_joint_order(sim):
    order = np.random.default_rng(0).permutation(JOINTS)
    default = np.linspace(-0.2, 0.2, JOINTS)
    names = [pe.g1().joint_names[i] for i in order]
    env = make_env(sim, pe.Contract(observations=list(TERMS), joint_names=names, default_joint_pos=tuple(default)))
    for step in range(5):
        wiggle(env, step)
    state = pe.TrackingState(*(array(tensor[1]) for tensor in env.state))
    robot, ref = posed(state.qpos, state.qvel), posed(state.ref_qpos, state.ref_qvel)
    torso, ref_torso = (data.body("torso_link").xmat.reshape(3, 3) for data in (robot, ref))
    ref_linear, ref_angular = local_velocity(ref, mujoco.mjtObj.mjOBJ_XBODY, "torso_link")
    linear, angular = local_velocity(robot, mujoco.mjtObj.mjOBJ_SITE, "imu_in_pelvis")
    aligned = aligned_errors(*bodies([robot.qpos]), *bodies([ref.qpos]))[0, TRACKED]
    expected = {
        "aligned_body_pos_error_b": (aligned @ torso).ravel(),
        "actions": np.sin(np.arange(JOINTS) + 4),
        "anchor_quat": np.roll(robot.body("torso_link").xquat, -1),
        "ref_anchor_quat": np.roll(ref.body("torso_link").xquat, -1),
        "base_roll_pitch": Rotation.from_quat(robot.qpos[3:7], scalar_first=True).as_euler("xyz")[:2],
        "ref_base_roll_pitch": Rotation.from_matrix(ref_torso).as_euler("xyz")[:2],
        "ref_joint_vel": ref.qvel[6:][order],
        "root_lin_vel": local_velocity(robot, mujoco.mjtObj.mjOBJ_XBODY, "pelvis")[0],
        "base_ang_vel": angular,
        "base_lin_vel": linear,
        "body_pos_error_b": (from_anchor(*bodies([ref.qpos])) - from_anchor(*bodies([robot.qpos])))[0, TRACKED].ravel(),
        "ref_foot_height": [ref.body(name).xpos[2] for name in pe.g1().description.feet],
        "command": np.r_[ref.qpos[7:][order], ref.qvel[6:][order]],
        "joint_pos": robot.qpos[7:][order] - default,
        "joint_vel": robot.qvel[6:][order],
        "motion_anchor_ori_b": (torso.T @ ref_torso)[:, :2].ravel(),
        "motion_anchor_pos_b": torso.T @ (ref.body("torso_link").xpos - robot.body("torso_link").xpos),
        "projected_gravity": -robot.body("pelvis").xmat[6:],
        "ref_base_ang_vel_b": ref_angular,
        "ref_base_height": ref.body("torso_link").xpos[2:],
        "ref_base_lin_vel_b": ref_linear,
        "ref_gravity_b": -ref_torso[2],
        "ref_joint_pos": ref.qpos[7:][order],
    }
    np.testing.assert_allclose(array(env.observation[1]), np.concatenate([expected[name] for name in TERMS]), atol=1e-5)
    np.testing.assert_allclose(state.target[order], default + expected["actions"], atol=1e-6)
    extras = [robot.site(name).xpos for name in pe.g1().description.extra_bodies]
    np.testing.assert_allclose(state.body_pos, np.vstack([robot.xpos[1:], extras]), atol=1e-6)


def test_reference_velocities_are_central_differences(sim):
    clip = swaying(3, 4)
    env = make_env(sim, clips=[clip], num_envs=5)
    env.motion_manager.frames.copy_(torch.arange(5))
    env.reset(torch.ones_like(env.done))
    turn = Rotation.from_quat(clip.qpos[:, 3:7], scalar_first=True)
    before, after = np.array([0, 0, 1, 2, 3]), np.array([1, 2, 3, 4, 4])
    spin = turn.inv().apply((turn[after] * turn[before].inv()).as_rotvec()) * 50 / (after - before)[:, None]
    slope = np.gradient(clip.qpos, 1 / 50, axis=0)
    np.testing.assert_allclose(array(env.state.qvel), np.hstack([slope[:, :3], spin, slope[:, 7:]]), atol=1e-4)
    assert torch.equal(env.state.body_pose, env.state.ref_body_pose)


def test_terms_are_clipped_then_scaled_and_kept_oldest_first(sim):
    height = pe.Term(name="height", function=lambda state: state.qpos[:, 2:3], history=2)
    action = pe.Term(name="actions", clip=(-0.5, 0.5), scale=2.0, history=3)
    env = make_env(sim, pe.Contract(observations=[action, height], action_clip=0.25))
    heights = [env.state.qpos[0, 2].item()]
    assert env.observation[0].tolist() == [0] * 3 * JOINTS + heights * 2
    for value in (0.125, 4.0):
        env.step(torch.full((2, JOINTS), value))
        heights.append(env.state.qpos[0, 2].item())
    assert env.observation[0].tolist() == [0] * JOINTS + [0.25] * JOINTS + [1] * JOINTS + heights[1:]
    assert env.state.target.unique().tolist() == [0.25]


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, [0, 0, 1, 2]), ({"history_order": "current_first", "history_start": "zeros"}, [2, None, 0, 1])],
)
def test_a_group_keeps_its_history_step_by_step(sim, settings, steps):
    clip = swaying(0, 3)
    ahead = pe.Term(name="ref_joint_pos", elements=[5, 1], scale=(1, 2), lookahead=2)
    age = pe.Term(name="age", function=lambda state: state.age[:, None] + 1.0)
    group = pe.Term(name="group", terms=[ahead, age], history=4, **settings)
    env = make_env(sim, pe.Contract(observations=[group]), [clip])
    for step in range(2):
        wiggle(env, step)
    expected = [[0, 0, 0] if t is None else [*clip.qpos[min(t + 2, 3), [12, 8]] * (1, 2), t + 1] for t in steps]
    np.testing.assert_allclose(array(env.observation[0]), np.ravel(expected), atol=1e-6)


def test_resetting_one_env_on_every_step_does_not_disturb_another(sim):
    disturbed, undisturbed = make_env(sim), make_env(sim)
    first = torch.tensor([True, False], device=disturbed.device)
    for step in range(6):
        wiggle(undisturbed, step)
        wiggle(disturbed, step)
        disturbed.motion_manager.sample(first)
        disturbed.reset(first)
    for name, tensor in disturbed.live_state().items():
        assert torch.equal(tensor[1], undisturbed.live_state()[name][1]), name
    assert disturbed.state.age.tolist() == [0, 6]


def test_clips_are_drawn_by_weight_and_never_at_weight_zero(sim):
    env = make_env(sim, clips=[swaying(i, 10) for i in range(4)], num_envs=50)
    manager, drawn, frames = env.motion_manager, [], set()
    manager.set_weights(np.array([0, 1, 3, 0.0]))
    for _ in range(100):
        manager.sample(torch.ones_like(env.done))
        drawn += manager.motion_ids.tolist()
        frames.update(manager.frames.tolist())
    assert set(drawn) == {1, 2}
    assert drawn.count(2) / len(drawn) == pytest.approx(0.75, abs=0.02)
    assert frames == set(range(10))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"joint_names": pe.g1().joint_names[:23]}, "does not fit the robot.*23 joints.*right_elbow_joint"),
        ({"observations": ["joint_torque"]}, "'joint_torque', which is unknown.*joint_vel"),
        ({"action_scale": [1.0, 2.0]}, "action_scale has 2 entries"),
        ({"stiffness": {".*_toe_joint": 1}}, "stiffness.*matches no joint"),
        ({"stiffness": {"*knee*": 1}}, "no regular expression"),
        ({"observations": [{"name": "base_ang_vel", "elements": [3]}]}, "choose from 0 to 2"),
        ({"observations": [{"name": "group", "terms": ["actions"], "scale": 2}]}, "only the history settings"),
        ({"anchor": "chest"}, "no body 'chest'"),
        ({"control_fps": 100}, "library is at 50 Hz"),
    ],
)
def test_a_contract_that_does_not_fit_is_refused(changes, message):
    with pytest.raises(pe.InputError, match=message):
        make_env("mujoco", CONTRACT.with_changes(**changes))


def test_the_robots_state_leaves_room_for_a_free_object(sim, monkeypatch):
    spec = pe.g1().spec()
    ball = spec.worldbody.add_body(pos=[5, 5, 1])
    ball.add_freejoint(), ball.add_geom(size=[0.1, 0, 0])
    alone = make_env(sim)
    monkeypatch.setattr(pe.g1(), "with_gains", lambda stiffness, damping: spec.compile())
    beside_ball = make_env(sim)
    for step in range(5):
        wiggle(alone, step), wiggle(beside_ball, step)
    assert (beside_ball.state.qpos.shape[1], beside_ball.sim.qpos.shape[1]) == (7 + JOINTS, 14 + JOINTS)
    np.testing.assert_allclose(array(beside_ball.observation), array(alone.observation), atol=1e-3)
    assert beside_ball.sim.qpos[0, -5].item() == pytest.approx(1 - 9.81 * 0.1**2 / 2, abs=0.005)
    beside_ball.reset(torch.ones_like(beside_ball.done))
    assert beside_ball.sim.qpos[0, -7:].tolist() == [5, 5, 1, 1, 0, 0, 0]
