"""The default verdict: a rule that holds at any tilt, enough episodes, and intervals that use them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.transform import Rotation

import protomotions_eval as pe
from agents.config import RewardWeights, TrainConfig
from agents.rewards import bind_reward
from protomotions_eval.cli import main
from protomotions_eval.env.kinematics import pose_reference_and_robot
from protomotions_eval.reporting.terminal import print_result
from protomotions_eval.results.result import is_exact
from protomotions_eval.runtime.kernels import bind
from tests.support.helpers import STANDING, make_evaluator, mlp_policy, rows, swaying
from tests.support.result_writers import made_up, saved

NUDGED = {"start_nudge": 1e-4}
ANGLES = st.floats(-np.pi, np.pi)


@pytest.fixture(scope="module")
def measure():
    """The metrics, the reward and the aligned term, for given rotations of the robot and its reference."""
    contract = pe.Contract(observations=["aligned_body_pos_error_b"])
    env = pe.TrackingEnv(pe.MotionLib([swaying(0, 3)], 50.0), contract, pe.SimConfig(sim="mujoco", num_envs=1))
    names, reward = list(env.metrics), torch.zeros(1)
    measures = env.make_measures(names, {}, ())
    compute_reward = bind_reward(env, RewardWeights(), reward)

    def measured(rotation, ref_rotation):
        state = env.state
        for qpos, turn in ((state.qpos, rotation), (state.ref_qpos, ref_rotation)):
            qpos[0] = torch.tensor([*STANDING[:3], *turn.as_quat(scalar_first=True), *STANDING[7:]])
        bind(pose_reference_and_robot, (2, 1), env.device, env.layout.tree, torch.ones(1, dtype=bool), env.arrays)()
        env.observer.update()
        measures.update()
        compute_reward()
        metrics = dict(zip(names, measures.values[0].tolist(), strict=True))
        return metrics | {"reward": reward.item()}, env.observation.abs().max()

    return measured


@pytest.mark.parametrize("side", [1, -1], ids=["face-down", "on-its-back"])
def test_a_robot_that_lies_as_its_reference_does_is_not_a_metre_off(measure, side):
    metrics, term = measure(*(Rotation.from_euler("y", side * pitch, degrees=True) for pitch in (88, 92)))
    assert metrics["max_joint_error"] < 0.07
    assert metrics["aligned_body_pos"] < 0.07 and term < 0.07
    assert metrics["relative_body_pos"] > 1
    upright = measure(*(Rotation.from_euler("y", side * pitch, degrees=True) for pitch in (-2, 2)))[0]
    assert metrics["reward"] == pytest.approx(upright["reward"], rel=0.01)


def test_training_observes_no_heading():
    assert "body_pos_error_b" not in {term.name for term in TrainConfig().contract.terms}


@given(ANGLES, ANGLES, ANGLES, ANGLES, ANGLES)
def test_yaw_is_forgiven_and_tilt_is_not_at_any_orientation(measure, roll, pitch, heading, yaw, lean_direction):
    reference, turn = Rotation.from_euler("xyz", [roll, pitch, heading]), Rotation.from_euler("z", yaw)
    assert measure(turn * reference, reference)[0]["aligned_body_pos"] < 1e-5
    leaning = Rotation.from_rotvec(np.array([np.cos(lean_direction), np.sin(lean_direction), 0])) * reference
    error = measure(leaning, reference)[0]["aligned_body_pos"]
    assert error > 0.1
    assert measure(turn * leaning, reference)[0]["aligned_body_pos"] == pytest.approx(error, abs=1e-4)


def test_by_default_a_robot_that_lies_still_passes_and_the_second_rule_shows_the_old_verdict():
    """The reference rocks through the horizontal by a few degrees."""
    qpos = np.tile(STANDING, (16, 1))
    qpos[:, 2] = 0.13
    qpos[:, 3:7] = Rotation.from_euler("y", np.linspace(-80, -100, 16)[:, None], degrees=True).as_quat(
        scalar_first=True
    )
    summary = pe.score(mlp_policy(), [pe.Clip("lying", qpos, 50.0)], sim="mujoco").summary()
    assert summary["metrics"]["max_joint_error"]["max"] < 0.4
    rates = [(name, rule["success_rate"]) for name, rule in summary["rules"].items()]
    assert rates == [("tracking", 1), ("protomotions-g1", 0)]


@pytest.mark.parametrize(("clips", "episodes"), [(1, 32), (3, 33), (31, 62), (32, 32), (40, 40)])
def test_by_default_there_are_at_least_32_episodes(clips, episodes):
    result = pe.score(mlp_policy(), [swaying(i, 2) for i in range(clips)], sim="mujoco")
    assert result.num_evaluated == episodes
    assert result.provenance["evaluator"]["repeats"] == episodes // clips


@pytest.mark.parametrize("mode", ["nominal", {"name": "laden", "payload": 2}], ids=["nominal", "fixed-payload"])
def test_repeat_0_is_exact_and_the_others_are_nudged_whatever_the_batch(sim, mode):
    def play(num_envs, **settings):
        evaluator = make_evaluator(sim, [swaying(0, 6), swaying(1, 4)], num_envs, mlp_policy(), mode=mode, **settings)
        return evaluator.evaluate()

    nudged = play(8, repeats=4)
    errors = nudged.episodes.metrics["joint_error"].means.reshape(2, 4)
    assert len(np.unique(errors)) == 8 and np.ptp(errors, axis=1).max() < 1e-4
    assert rows(play(2, repeats=1)).items() <= rows(nudged).items()
    assert rows(play(3, repeats=4)) == rows(nudged)
    copies = play(8, repeats=4, start_nudge=0)
    assert len(np.unique(copies.episodes.metrics["joint_error"].means)) == 2
    assert nudged.summary()["episodes_differ"] and not copies.summary()["episodes_differ"]


def test_a_verdict_that_a_nudge_flips_is_shown_as_a_rate(capsys):
    clips = [swaying(0, 10), swaying(1, 20, rise=3.5)]
    exact = pe.score(mlp_policy(), clips[:1], sim="mujoco", repeats=1).summary()["metrics"]["joint_error"]["max"]
    edge = {"name": "edge", "limits": {"joint_error": exact - 1e-7, "anchor_height_error": 0.25}}
    result = pe.score(mlp_policy(), clips, sim="mujoco", criteria=[edge])
    success = result.episodes.primary.success.reshape(2, 16)
    assert not success[0, 0] and 0 < success[0].mean() < 1 and not success[1].any()
    assert result.summary()["fragile"] == {"sway00": success[0].mean()}
    print_result(result)
    printed = capsys.readouterr().out
    assert f"1 (sway00 {success[0].mean():.0%})" in printed and "The contract is from Python code, at 50 Hz." in printed


@pytest.mark.parametrize(
    ("ranges", "is_random"),
    [
        ({}, False),
        ({"payload": 2, "friction": 0.5, "action_delay": 0.01, "noise_scale": (0, 2), "push_interval": 1}, False),
        ({"sensor_noise": {"joint_pos": 0.1}, "noise_scale": 0}, False),
        *(({key: 0.01}, True) for key in ("start_joint_pos", "start_velocity", "push_velocity", "com_shift")),
        ({"friction": (0.5, 1)}, True),
        ({"sensor_noise": {"joint_pos": 0.1}}, True),
    ],
)
def test_only_episodes_that_draw_something_count_as_new_evidence(ranges, is_random):
    evaluator = {"mode": pe.Mode(name="own", **ranges).model_dump(mode="json")}
    assert is_exact({"evaluator": evaluator}, np.arange(2)).tolist() == [not is_random] * 2
    assert is_exact({"evaluator": evaluator | NUDGED}, np.arange(2)).tolist() == [not is_random, False]
    assert not is_exact({"evaluator": evaluator, "policy_noise": True}, np.arange(2)).any()


@pytest.mark.parametrize("successes", [0, 1, 120, 200])
def test_one_clips_interval_is_clopper_pearsons(successes):
    summary = made_up([np.arange(200) < successes], evaluator=NUDGED).summary()
    assert summary["success_interval_95"] == pytest.approx(list(stats.binomtest(successes, 200).proportion_ci()))
    assert summary["other_clips_interval_95"] is None


def test_200_of_200_against_0_of_200_fails_the_gate_unless_they_are_copies(tmp_path, capsys):
    def gate(name, evaluator):
        folders = [saved(tmp_path / name / str(ok), np.full((1, 200), ok), evaluator=evaluator) for ok in (True, False)]
        return main(["compare", *map(str, folders), "--gate", "--out", str(tmp_path / name / "out")])

    with pytest.raises(SystemExit, match="3"):
        gate("nudged", NUDGED)
    assert "False is 96.3 to 100.0 points below True" in capsys.readouterr().out
    assert gate("copies", {}) == 0


def test_a_loss_that_is_clear_on_these_clips_can_be_unclear_on_others(tmp_path):
    folders = [saved(tmp_path / str(n), (np.arange(12) < n)[:, None].repeat(10, 1), evaluator=NUDGED) for n in (9, 7)]
    (pair,) = pe.compare(folders).summary["modes"]["nominal"]["pairs"]
    assert (pair["verdict"], pair["other_clips_verdict"]) == ("worse", "unclear")


def test_episodes_are_paired_by_content_and_repeat_whatever_the_clips_are_called(tmp_path):
    success = np.random.default_rng(0).random((3, 40)) < 0.5
    worse = success & (np.arange(40) > 7)
    first = saved(tmp_path / "first", success, names=["a", "b", "c"], evaluator=NUDGED)
    second = saved(tmp_path / "second", worse, names=["z", "y", "x"], evaluator=NUDGED)
    (pair,) = pe.compare([first, second]).summary["modes"]["nominal"]["pairs"]
    assert pair["verdict"] == "worse"
    assert stats.fisher_exact([[it.sum(), (~it).sum()] for it in (success, worse)]).pvalue > 0.05  # Unpaired.


def test_the_cap_counts_only_episodes_that_reached_it():
    clips = [swaying(0, 30), swaying(1, 30, rise=3.5), swaying(2, 5)]
    result = pe.score(mlp_policy(), clips, sim="mujoco", repeats=1, max_steps=20)
    assert result.episodes.primary.success.tolist() == [True, False, True]
    assert result.summary()["num_capped"] == 1
