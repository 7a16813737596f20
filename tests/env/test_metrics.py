"""Streamed metrics against whole-trajectory formulas in float64, on MuJoCo's kinematics."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.spatial.transform import Rotation

import protomotions_eval as pe
from protomotions_eval.env.metrics import METRICS
from protomotions_eval.evaluator.config import RULES
from tests.support.helpers import array, make_evaluator, mlp_policy, posed, swaying
from tests.support.metric_formulas import ROBOT, TORSO, TRACKED, aligned_errors, bodies, from_anchor

ENDS = ROBOT.body_indices(ROBOT.description.feet + ROBOT.description.hands)
OPT_IN = [name for name, metric in METRICS.items() if not metric.default]


def recorded(clip, policy=None, **settings):
    """One episode's result and its states, one per scored step."""
    evaluator = make_evaluator("mujoco", [clip], 1, policy, extra_metrics=OPT_IN, repeats=1, **settings)
    states, step = [], evaluator.env.step

    def step_and_record(action):
        step(action)
        states.append([array(tensor[0]) for tensor in evaluator.env.state])

    evaluator.env.step = step_and_record
    return evaluator.evaluate(), pe.TrackingState(*map(np.array, zip(*states, strict=True)))


def procrustes(pos, ref):
    pos, ref = pos - pos.mean(0), ref - ref.mean(0)
    turned = Rotation.align_vectors(ref, pos)[0].apply(pos)
    return np.linalg.norm(turned * (turned * ref).sum() / (pos**2).sum() - ref, axis=1).mean()


def foot_slip(qpos, qvel):
    data, model, total = posed(qpos, qvel), ROBOT.model, 0
    for foot in (model.body(name).id for name in ROBOT.description.feet):
        speeds = []
        for geom in np.flatnonzero(model.geom_bodyid == foot):
            for end in (-1, 1):
                radius, half_length, _ = model.geom_size[geom]
                point = data.geom_xpos[geom] + end * half_length * data.geom_xmat[geom][2::3] - [0, 0, radius]
                velocity = data.cvel[foot, 3:] + np.cross(data.cvel[foot, :3], point - data.subtree_com[1])
                speeds += [np.linalg.norm(velocity[:2])] if point[2] < 0.005 else []
        total += min(speeds, default=0)
    return total


def oracle(state, dt=0.02, window=20):
    """Each metric's series. One that needs a past is that much shorter."""
    (pos, rot), (ref_pos, ref_rot) = bodies(state.qpos), bodies(state.ref_qpos)
    error = pos - ref_pos
    distance, local = np.linalg.norm(error, axis=2), np.linalg.norm(error - error[:, :1], axis=2)
    angle = Rotation.from_matrix((rot.swapaxes(2, 3) @ ref_rot).reshape(-1, 3, 3)).magnitude().reshape(distance.shape)
    windows = sliding_window_view(pos, window, axis=0)
    path = np.linalg.norm(np.diff(windows), axis=2).sum(-1).clip(min=0.1)
    jerk = ((window - 1) * dt) ** 5 * ((np.diff(windows, 3) / dt**3) ** 2).sum((2, 3)) * dt / (path**2 + 0.1)
    delta = np.abs(np.diff(state.action, axis=0))
    model = ROBOT.model
    demand = (
        model.actuator_gainprm[:, 0] * (state.target - state.joint_pos) + model.actuator_biasprm[:, 2] * state.joint_vel
    )
    torque = demand.clip(*model.actuator_forcerange.T)
    return {
        "global_pos_error": distance[:, TRACKED].mean(1),
        "local_pos_error": local[:, TRACKED].mean(1),
        "joint_error": np.abs(state.joint_pos - state.ref_joint_pos).mean(1),
        "joint_vel_error": np.sqrt(((state.joint_vel - state.ref_joint_vel) ** 2).mean(1)),
        "gt_error": distance.mean(1),
        "gr_error": angle.mean(1),
        "max_joint_error": distance.max(1),
        "anchor_pos_error": distance[:, TORSO],
        "anchor_height_error": np.abs(error[:, TORSO, 2]),
        "anchor_ori": np.abs(rot - ref_rot)[:, TORSO, 2, 2],
        "relative_body_pos": np.linalg.norm(from_anchor(pos, rot) - from_anchor(ref_pos, ref_rot), axis=2).max(1),
        "aligned_body_pos": np.linalg.norm(aligned_errors(pos, rot, ref_pos, ref_rot), axis=2).max(1),
        "root_height_error": np.abs(error[:, 0, 2]),
        "root_rot_error": angle[:, 0],
        "end_effector_height_error": np.abs(error[:, ENDS, 2]).max(1),
        "mpjpe_g": 1000 * distance[:, :30].mean(1),
        "mpjpe_l": 1000 * local[:, :30].mean(1),
        "vel_dist": 1000 * np.linalg.norm(np.diff(error[:, :30], axis=0), axis=2).mean(1),
        "accel_dist": 1000 * np.linalg.norm(np.diff(error[:, :30], 2, axis=0), axis=2).mean(1),
        "normalized_jerk": jerk.mean(1),
        "high_jerk_frame_percentage": 100.0 * (jerk > 6500).any(1),
        "action_delta_mean": delta.mean(1),
        "action_delta_max": delta.max(1),
        "mpjpe_pa": 1000 * np.array([procrustes(*pair) for pair in zip(pos[:, :30], ref_pos[:, :30], strict=True)]),
        "torque_saturation": (torque != demand).mean(1),
        "power": np.abs(torque * state.joint_vel).sum(1),
        "foot_slip": np.array([foot_slip(*pair) for pair in zip(state.qpos, state.qvel, strict=True)]),
    }


@pytest.fixture(scope="module")
def fall():
    """A robot that topples and is played on, with every rule judged. Its wrists saturate."""
    contract = mlp_policy().contract.with_changes(
        action_scale=[5.0 if "wrist" in it else 0.1 for it in ROBOT.joint_names]
    )
    result, states = recorded(swaying(1, 110), mlp_policy(contract), stop_at_failure=False, criteria=list(RULES))
    return result, oracle(states)


@pytest.mark.parametrize("name", METRICS)
def test_each_metric_matches_its_formula(fall, name):
    result, series = fall
    found, expected = result.summary()["metrics"][name], series[name]
    assert expected.max() > expected.min()
    assert result.episodes.metrics[name].counts[0] == len(expected)
    for statistic in ("mean", "max", "min"):
        assert found[statistic] == pytest.approx(getattr(expected, statistic)(), rel=2e-3, abs=1e-5)


def test_each_rule_fails_on_the_first_step_past_its_published_limits(fall):
    result, series = fall
    height, ends = series["anchor_height_error"] > 0.25, series["end_effector_height_error"] > 0.25
    fell = height | (series["anchor_ori"] > 0.8)
    failing = {
        "tracking": height | (series["aligned_body_pos"] > 0.5),
        "protomotions-g1": height | (series["relative_body_pos"] > 0.5),
        "protomotions": series["gt_error"] > 0.5,
        "phc": series["mpjpe_g"] / 1000 > 0.5,
        "sonic": (series["root_height_error"] > 0.25) | ends | (series["root_rot_error"] > 1),
        "beyondmimic": fell | ends,
        "fall": fell,
    }
    steps = {rule: verdicts.steps[0] for rule, verdicts in result.episodes.verdicts.items()}
    assert steps == {rule: np.flatnonzero(failed)[0] for rule, failed in failing.items()}
    assert len(set(steps.values())) > 2


def test_errors_stop_at_the_primary_failure_and_the_episode_at_the_last():
    early = {"name": "early", "limits": {"age": 24.5}}
    late = {"name": "late", "limits": {"age": 30.5}}
    result, states = recorded(swaying(1, 60), criteria=[early, late], custom_metrics={"age": lambda state: state.age})
    columns = result.episodes.columns()
    assert (columns["steps"], columns["steps/late"], columns["failure"], len(states.age)) == (24, 30, "age", 31)
    assert (columns["age"], columns["progress"]) == (12.5, 0.4)
    assert columns["gt_error"] == pytest.approx(oracle(states)["gt_error"][:24].mean(), rel=1e-4)


def test_the_action_average_is_seeded_with_the_first_action():
    class Ramp(torch.nn.Module):
        def forward(self, observation):
            return (observation / 10).expand(-1, 29)

    age = pe.Term(name="age", function=lambda state: state.age[:, None] + 1.0)
    _, states = recorded(swaying(0, 3), pe.Policy(Ramp(), pe.Contract(observations=[age])), action_ema=0.25)
    assert states.action[:, 0] == pytest.approx([0.1, 0.125, 0.16875])


def replayed(sim, transform=lambda qpos: qpos):
    """Scores a robot that is put on the reference's next frame, or on a transform of it, instead of being simulated."""
    evaluator = make_evaluator(sim, [swaying(i, 30 - i) for i in range(3)], 2, extra_metrics="mpjpe_pa", shrink=False)
    env, library = evaluator.env, evaluator.motion_lib
    frames = torch.tensor(transform(library.qpos.copy()), device=env.device)
    starts = torch.tensor(library.starts, device=env.device)
    manager = env.motion_manager
    env.sim.advance = lambda: env.sim.qpos.copy_(frames[starts[manager.motion_ids] + manager.frames + 1])
    summary = evaluator.evaluate().summary()
    return summary["success_rate"], {name: metric["max"] for name, metric in summary["metrics"].items()}


def test_kinematic_replay_scores_zero_error(sim):
    success, worst = replayed(sim)
    assert success == 1
    for name in METRICS.keys() & worst.keys() - {"joint_vel_error"}:
        if "jerk" not in name and "action" not in name:
            assert worst[name] < (0.05 if name == "mpjpe_pa" else 1e-6), name


def test_a_shift_is_a_global_error_and_no_local_one(sim):
    _, worst = replayed(sim, lambda qpos: qpos + np.eye(36, dtype=np.float32)[0])
    assert worst["global_pos_error"] == pytest.approx(1)
    assert max(worst["local_pos_error"], worst["relative_body_pos"], worst["gr_error"]) < 1e-5


def test_a_turn_is_a_local_error_and_no_relative_one(sim):
    def turn(qpos):
        turned = Rotation.from_rotvec([0, 0, 1]) * Rotation.from_quat(qpos[:, 3:7], scalar_first=True)
        qpos[:, 3:7] = -turned.as_quat(scalar_first=True)
        return qpos

    _, worst = replayed(sim, turn)
    assert worst["gr_error"] == pytest.approx(1, rel=1e-5)
    assert worst["local_pos_error"] > 0.1
    assert max(worst["relative_body_pos"], worst["anchor_ori"]) < 1e-5


def test_a_users_metric_that_is_not_finite_is_an_error_not_a_verdict():
    with pytest.raises(pe.InputError, match="'root' is not finite on clip sway00"):
        recorded(swaying(0, 9), custom_metrics={"root": lambda state: (5.0 - state.age).sqrt()})
