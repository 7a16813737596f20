"""The hook on the real rsl_rl. `.ci/mjlab` runs these tests on release 5 too."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import warp as wp
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import protomotions_eval as pe
from protomotions_eval.integrations.rsl_rl import ActorCopy, Sampling
from protomotions_eval.sim.engines import choose_device
from tests.support.helpers import rows, swaying
from tests.support.policy_writers import CONTRACT, mjlab_env, save_yaml

pytest.importorskip("rsl_rl")
from tests.support.hook_worker import CLIPS, NoiseEnv, hooked, make_runner

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]

ACTORS = {
    "mlp": {},
    "gru": {"class_name": "RNNModel", "rnn_type": "gru", "rnn_hidden_dim": 12},
    "lstm": {"class_name": "RNNModel", "rnn_type": "lstm", "rnn_hidden_dim": 12, "rnn_num_layers": 2},
}


def ignore(sampling):
    pass


def score(checkpoint):
    return pe.score(pe.load_policy(checkpoint, CONTRACT.with_changes(activation="elu")), CLIPS, sim="mujoco")


def trained_state(runner):
    models = {"actor": runner.alg.actor, "critic": runner.alg.critic}
    return {(key, name): it.tolist() for key, model in models.items() for name, it in model.state_dict().items()}


def curve(runner, tag):
    runner.logger.writer.flush()
    return [(it.step, it.value) for it in EventAccumulator(runner.logger.log_dir).Reload().Scalars(tag)]


@pytest.mark.parametrize("actor", ["mlp", "lstm"])
def test_training_is_the_same_with_and_without_the_hook(tmp_path, monkeypatch, actor):
    def train(name, prepare):
        runner = make_runner(tmp_path / name, **ACTORS[actor])
        prepare(runner)
        runner.learn(4)
        return trained_state(runner), torch.get_num_threads(), wp.config.log_level

    def draws(state):
        return torch.rand(1).expand(len(state.qpos)) * 0 + np.random.random() * 0

    def evaluate_carelessly(runner):
        log = runner.logger.log
        runner.logger.log = lambda **values: (log(**values), runner.get_inference_policy())

    monkeypatch.setattr(wp.config, "log_level", wp.LOG_INFO)
    plain = train("plain", lambda runner: None)
    assert train("hooked", lambda it: hooked(it, every=1, on_weights=ignore, custom_metrics={"d": draws})) == plain
    assert train("control", evaluate_carelessly) != plain


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("actor", ACTORS)
def test_on_a_gpu_it_leaves_no_trace_and_its_graphs_follow_the_actor(tmp_path, actor):
    plain = make_runner(None, device="cuda:0", **ACTORS[actor])
    plain.learn(4)
    runner = make_runner(tmp_path, device="cuda:0", **ACTORS[actor])
    hook = hooked(runner, every=1, on_weights=ignore, sim="warp")
    runner.learn(4)
    assert trained_state(runner) == trained_state(plain)
    assert hook.evaluator.env.device.type == "cuda" and hook.result.provenance["repeatable"]
    assert len({error for _, error in curve(runner, "eval/joint_error/mean")}) == 4
    assert rows(hook.result) == rows(pe.score(pe.Policy(ActorCopy(plain.alg.get_policy()), CONTRACT), CLIPS))


def test_it_logs_the_score_of_each_checkpoint_and_hands_over_the_weights(tmp_path):
    runner, handed, batches = make_runner(tmp_path), [], set()
    hook = hooked(runner, on_weights=handed.append, shrink=False)
    hook.evaluator.on_progress = lambda now: batches.add(now.rollout)
    runner.learn(4)

    scores = {it: score(tmp_path / f"model_{it}.pt") for it in (0, 2, 3)}
    errors = [(it, pytest.approx(one.summary()["metrics"]["joint_error"]["mean"])) for it, one in scores.items()]
    assert curve(runner, "eval/joint_error/mean") == errors
    assert errors[0][1] != errors[1][1].expected
    assert rows(hook.result) == rows(scores[3])
    assert len(batches) == 1  # A batch records its graph once.
    assert (tmp_path / "failed_motions/epoch_00000002.txt").read_text() == "sway00\n"
    texts = EventAccumulator(str(tmp_path)).Reload().Tensors("eval/worst_clips/text_summary")
    assert [it.step for it in texts] == [0, 2, 3]

    # Weights are reported at the start and after iterations 0 and 2. The closing evaluation is off the schedule.
    weights = [np.array([1, 0.999**n, 0.999**n]) for n in (0, 200, 400)]
    assert [it.chances for it in handed] == [pytest.approx(0.9 * it / it.sum() + 0.1 / 3) for it in weights]
    assert handed[-1].names == ["sway00", "sway01", "sway02"]
    assert curve(runner, "sampling/top1_prob")[-1] == (3, pytest.approx(handed[-1].chances[0]))


@pytest.mark.parametrize("actor", ACTORS)
def test_the_copy_acts_as_the_actor_does_over_time(actor):
    runner = make_runner(None, **ACTORS[actor])
    copy = pe.Policy(ActorCopy(live := runner.alg.get_policy()), CONTRACT)
    runner.learn(2)
    observations = [NoiseEnv().get_observations() for _ in range(4)]

    @torch.no_grad()
    def gap():
        live.reset()
        context, gaps = torch.zeros(NoiseEnv.num_envs, copy.context_size), []
        for observation in observations:
            action, context = copy(observation["actor"], context)
            gaps.append((action - live(observation)).abs().max())
        return max(gaps)

    assert gap() > 1e-3
    copy.module.copy_weights(live)
    assert gap() < 1e-6


def test_a_recurrent_actors_score_does_not_depend_on_the_clip_before():
    results = []
    for num_envs in (1, 3):
        runner = make_runner(None, **ACTORS["gru"])
        hook = hooked(runner, num_envs=num_envs)
        runner.learn(1)
        results.append(rows(hook.result))
    assert results[0] == results[1]


def test_a_failed_evaluation_hands_over_nothing_and_three_in_a_row_stop_the_run(tmp_path):
    runner, handed = make_runner(tmp_path), []
    hook = hooked(runner, every=1, on_weights=lambda _: handed.append(runner.current_learning_iteration or 0))

    def fail_except_in_iteration_2(now):
        if runner.current_learning_iteration != 2:
            raise MemoryError("out of memory")

    hook.evaluator.on_progress = fail_except_in_iteration_2
    with pytest.raises(RuntimeError, match=r"3 evaluations in a row failed.*out of memory"):
        runner.learn(9)
    assert handed == [0, 2]
    assert curve(runner, "eval/errors_in_a_row") == [(0, 1), (1, 2), (3, 1), (4, 2), (5, 3)]


def test_a_run_that_resumes_in_another_folder_keeps_its_weights_and_discounts_once(tmp_path, caplog):
    first, before = make_runner(tmp_path / "first"), []
    hooked(first, on_weights=before.append)
    first.learn(3)
    checkpoint = str(tmp_path / "first/model_2.pt")

    second, after = make_runner(tmp_path / "second"), []
    renamed = [replace(clip, name=name) for clip, name in zip(CLIPS, "cba", strict=True)]
    hook = hooked(second, renamed, on_weights=after.append)
    second.load(checkpoint)
    assert after[-1].of_clips("cba") == pytest.approx(before[-1].chances)
    assert after[-1].chances != pytest.approx(after[0].chances)
    second.learn(3)  # Iterations 2 to 4 in release 5, and 3 to 5 in release 6.
    assert hook.evaluator.reweighter.streaks.tolist() == [0, 0, 3]

    other = make_runner(None)
    hooked(other, [swaying(9, 5)], on_weights=ignore)
    other.load(checkpoint)
    assert "was trained on other clips" in caplog.text
    with pytest.raises(pe.InputError, match=r"before runner\.load"):
        hooked(other, on_weights=ignore)


def test_the_contract_comes_from_the_runs_params_and_a_file_amends_it(tmp_path):
    runner = make_runner(tmp_path)
    with pytest.raises(pe.InputError, match="pass contract="):
        hooked(runner, contract=None)
    save_yaml(tmp_path / "params/env.yaml", mjlab_env())
    assert hooked(runner, contract=None).evaluator.env.contract == pe.load_contract(tmp_path)
    amended = hooked(runner, contract=save_yaml(tmp_path / "slow.yaml", {"control_fps": 25})).evaluator.env.contract
    assert amended == pe.load_contract(tmp_path).with_changes(control_fps=25)


def test_what_cannot_work_is_refused_before_training():
    runner = make_runner(None)
    log = runner.logger.log
    for settings, message in [
        ({"contract": "mjlab"}, "fails on the 160 numbers"),
        ({"every": 0}, "at least 1"),
        ({"critera": "fall"}, "did you mean 'criteria'"),
        ({"clips": None}, "no clips to score"),
    ]:
        with pytest.raises(pe.InputError, match=message):
            hooked(runner, **settings)
    assert runner.logger.log == log
    with pytest.raises(pe.InputError, match="rsl_rl 5 or later"):
        hooked(object())
    actor = runner.alg.get_policy()
    actor.__class__ = type("AttentionModel", (type(actor),), {})
    with pytest.raises(pe.InputError, match="the actor is a AttentionModel"):
        hooked(runner)


def test_two_ranks_share_the_work_and_outlive_a_failure_on_one(tmp_path):
    command, root = [sys.executable, "-m", "tests.support.hook_worker", tmp_path], Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, it], cwd=root, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) for it in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert (first.pop("played"), second.pop("played")) == (17, 16)
    assert first == second
    assert len(first["handed"]) == 3  # At the start, and after iterations 0 and 4.
    assert first["rows"] == list(rows(score(tmp_path / "model_4.pt")).values())


@given(st.lists(st.integers(1, 170), min_size=1, max_size=3), st.integers(0, 99))
def test_the_chances_of_frames_are_those_with_which_our_own_manager_draws(steps, seed):
    clips = [swaying(i, count) for i, count in enumerate(steps)]
    library, rng = pe.MotionLib([*clips, replace(clips[0], name="twin")], 50.0), np.random.default_rng(seed)
    manager = pe.MimicMotionManager(library, 20_000, choose_device(pe.SimConfig(device="cpu")), seed)
    shares = rng.random(len(manager.bins.clip)) ** 3 + 1e-3
    manager.set_weights(rng.random(len(library)) + 0.1)
    manager.set_start_chances(shares / np.bincount(manager.bins.clip, shares)[manager.bins.clip])
    manager.sample(torch.ones(20_000, dtype=torch.bool))
    drawn = np.bincount(
        library.starts[manager.motion_ids.numpy()] + manager.frames.numpy(), minlength=len(library.qpos)
    )

    sampling = Sampling(library, manager)
    chances = sampling.of_frames(sampling.names)
    assert np.cumsum(chances) == pytest.approx(np.cumsum(drawn) / 20_000, abs=0.02)
    assert not chances[library.starts + library.steps].any()
    assert sampling.of_clips(["twin", "sway00"]) == pytest.approx([sampling.chances[0] / 2] * 2)
    with pytest.raises(pe.InputError, match="no clip 'other'"):
        sampling.of_clips(["other"])
