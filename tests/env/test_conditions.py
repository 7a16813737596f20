"""The conditions of scored episodes."""

import mujoco
import numpy as np
import pytest
import torch

import protomotions_eval as pe
from agents.config import DEFAULT_VARIATIONS
from protomotions_eval.sim.engines import make_simulator
from protomotions_eval.sim.simulator import DELAY, PHYSICS, Variability
from tests.support.helpers import (
    CONTRACT,
    STANDING,
    array,
    make_evaluator,
    mixed_clips,
    mlp_policy,
    recurrent_policy,
    rows,
    swaying,
)

LIBRARY = pe.MotionLib(mixed_clips(4), 50.0)
EXECUTION = pe.Mode.model_validate("execution")


def test_conditions_belong_to_the_episode_and_not_to_the_batch_or_the_policy(sim):
    settings = {"sim": sim, "mode": "execution", "repeats": 2}
    whole = pe.score(mlp_policy(), LIBRARY, **settings)
    part = rows(pe.score(mlp_policy(), mixed_clips(2), num_envs=1, **settings))
    assert part == {key: row for key, row in rows(whole).items() if key in part}

    drawn = whole.episodes.conditions
    np.testing.assert_equal(pe.score(recurrent_policy(), LIBRARY, **settings).episodes.conditions, drawn)
    reseeded = pe.score(mlp_policy(), LIBRARY, seed=1, **settings).episodes.conditions
    assert not np.isin(reseeded["friction"], drawn["friction"]).any()
    assert len(set(drawn["friction"])) == whole.num_evaluated


def test_trials_that_share_a_batch_give_the_rows_that_each_gives_alone(sim):
    trials = [pe.Trial(mode=mode, seed=seed) for mode, seed in [("nominal", 0), ("execution", 0), ("base_test", 3)]]
    scorer = pe.Scorer(LIBRARY, pe.ScoreConfig(sim=sim, num_envs=5), trials)
    together = scorer.score_trials(mlp_policy(), trials)
    for trial, result in zip(trials, together, strict=True):
        assert rows(result) == rows(pe.score(mlp_policy(), LIBRARY, sim=sim, **dict(trial)))
        assert (result.summary()["mode"], result.provenance["seed"]) == (trial.mode.name, trial.seed)
    assert not np.array_equal(*(result.episodes.columns()["gt_error"] for result in together[:2]))


def test_a_scorer_keeps_its_simulator_until_the_contract_changes():
    scorer, softer = pe.Scorer(LIBRARY, pe.ScoreConfig(sim="mujoco")), CONTRACT.with_changes(stiffness=20)
    simulators = []
    for policy in (mlp_policy(), recurrent_policy(), mlp_policy(softer)):
        assert rows(scorer.score(policy)) == rows(pe.score(policy, LIBRARY, sim="mujoco"))
        simulators.append(scorer.evaluator(policy).env.sim)
    assert simulators[0] is simulators[1] is not simulators[2]


def test_the_row_holds_what_the_simulator_was_given(sim):
    evaluator, seen = make_evaluator(sim, [swaying(0, 20)], 3, mode="execution", repeats=3), []
    evaluator.on_progress = lambda now: seen.append(array(now.rollout.env.sim.physics))
    drawn = evaluator.evaluate().episodes.conditions
    np.testing.assert_array_equal(np.stack([drawn[factor] for factor in PHYSICS], axis=1), seen[0])


def test_draws_fill_their_ranges_evenly_and_independently():
    drawn = pe.score(mlp_policy(), [swaying(0, 1)], mode="execution", repeats=600, num_envs=32).episodes.conditions
    assert set(np.round(drawn.pop("action_delay") * 200, 4)) == {0, 1, 2, 3, 4}
    for factor, values in drawn.items():
        low, high = (-0.04, 0.04) if factor.startswith("com_") else getattr(EXECUTION, factor)
        assert np.abs(np.sort((values - low) / (high - low)) - np.linspace(0, 1, 600)).max() < 0.08, factor
    assert np.abs(np.corrcoef(list(drawn.values())) - np.eye(len(drawn))).max() < 0.16


def test_base_test_has_the_bounds_of_training_and_execution_holds_it():
    base = pe.Mode.model_validate("base_test")
    for name, bounds in base:
        if isinstance(bounds, tuple):
            assert bounds[1] == getattr(DEFAULT_VARIATIONS, name)[1]
            assert getattr(EXECUTION, name)[0] <= bounds[0] <= bounds[1] < getattr(EXECUTION, name)[1]


@pytest.mark.parametrize("delay", [0, 1, 4, 5, 9])
def test_a_delayed_world_moves_as_plain_mujoco_does_with_late_controls(sim, delay):
    model = pe.g1().with_gains(None, None)
    simulator = make_simulator(model, 4, pe.SimConfig(sim=sim, num_envs=1), variability=Variability(max_delay=0.045))
    start = torch.tensor(STANDING[None], dtype=torch.float32, device=simulator.device)
    simulator.reset(torch.ones_like(simulator.faults, dtype=torch.bool), start, torch.zeros_like(simulator.qvel))
    simulator.physics[:, DELAY] = delay * 0.005
    targets = STANDING[7:] + np.random.default_rng(0).uniform(-0.2, 0.2, (5, 29))
    for target in targets:
        simulator.targets[:] = torch.tensor(target)
        simulator.step()

    def gap_to_plain(late):
        data = mujoco.MjData(model)
        data.qpos[:] = STANDING
        for data.ctrl[:] in [*[STANDING[7:]] * late, *targets.repeat(4, axis=0)][:20]:
            mujoco.mj_step(model, data)
        return np.abs(data.qpos - array(simulator.qpos[0])).max()

    assert gap_to_plain(delay) < 5e-4 < 5e-3 < gap_to_plain(delay + 1)


def test_torque_metrics_follow_the_motor_strength():
    def power(policy, **settings):
        return (
            pe.score(policy, [swaying(0, 5)], sim="mujoco", extra_metrics="power", **settings)
            .episodes.metrics["power"]
            .means
        )

    model = pe.g1().model
    halved = {
        "stiffness": (model.actuator_gainprm[:, 0] / 2).tolist(),
        "damping": (-model.actuator_biasprm[:, 2] / 2).tolist(),
    }
    weak = power(mlp_policy(), mode={"name": "weak", "motor_strength": 0.5})
    assert weak == pytest.approx(power(mlp_policy(CONTRACT.with_changes(**halved))), rel=1e-4)
    assert weak != pytest.approx(power(mlp_policy()), rel=0.05)


@pytest.mark.parametrize(
    ("limits", "body"),
    [
        ({"anchor_height_error": -1}, "torso_link"),
        ({"root_rot_error": -1}, "pelvis"),
        ({"end_effector_height_error": 0.1}, "left_wrist_yaw_link"),
        ({"relative_body_pos": 0.1}, "left_rubber_hand"),
        ({"max_joint_error": 0.1}, "left_rubber_hand"),
        ({"max_joint_error": 10}, ""),
    ],
)
def test_the_row_names_the_body_at_which_it_failed(limits, body):
    qpos = np.tile(STANDING, (6, 1))
    qpos[3:, 7 + pe.g1().joint_names.index("left_shoulder_roll_joint")] = 1.8
    result = pe.score(mlp_policy(), [pe.Clip("jerk", qpos, 50.0)], criteria=[{"name": "own", "limits": limits}])
    assert set(result.episodes.columns()["failure_body"].tolist()) == {body}


def test_a_mode_is_read_from_yaml(tmp_path):
    (tmp_path / "icy.yaml").write_text("friction: [0.1, 0.3]\npayload: 2\nsensor_noise: {base_lin_vel: 0.1}\n")
    result = pe.score(mlp_policy(), LIBRARY, mode=str(tmp_path / "icy.yaml"))
    columns = result.episodes.columns()
    assert result.summary()["mode"] == "icy"
    assert (np.abs(columns["condition/friction"] - 0.2) <= 0.1).all() and (columns["condition/payload"] == 2).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fricton: 1", "own.yaml: unknown key 'fricton'; did you mean 'friction'"),
        ("friction: [2, 1]", "own.yaml: friction: give the lower bound first"),
        ("action_delay: 20", "own.yaml: action_delay"),
        ("name: execution", "give yours a name of its own"),
        ("sensor_noise: {gyro: 1}", "'gyro', which is unknown"),
        ("payload: -30", "takes more from torso_link"),
    ],
)
def test_a_bad_mode_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "own.yaml").write_text(text)
    with pytest.raises(pe.InputError, match=message):
        pe.score(mlp_policy(), LIBRARY, mode=tmp_path / "own.yaml")


def test_an_env_that_was_not_built_for_a_mode_says_so():
    agent = pe.FrozenAgent(mlp_policy(), pe.TrackingEnv(LIBRARY, CONTRACT, pe.SimConfig(num_envs=2)))
    with pytest.raises(pe.InputError, match="list it in the `modes`"):
        pe.MimicEvaluator(agent, None, pe.EvaluatorConfig(mode="execution"))
