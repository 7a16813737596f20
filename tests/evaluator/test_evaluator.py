"""The evaluator's promises, on both simulators."""

from functools import cache

import numpy as np
import pytest
import torch

import protomotions_eval as pe
from protomotions_eval.env.protocol import NO_JOB
from protomotions_eval.evaluator.scheduler import repays_recording
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER
from protomotions_eval.tasks.tracking import build_evaluator
from tests.support.helpers import (
    CONTRACT,
    STANDING,
    make_evaluator,
    mixed_clips,
    mlp_policy,
    recurrent_policy,
    rows,
    swaying,
)

CLIPS = mixed_clips()


@cache
def baseline(sim):
    return rows(make_evaluator(sim, CLIPS, 4).evaluate())


@pytest.mark.parametrize(
    "variation",
    [
        {"num_envs": 4},
        {"num_envs": 1},
        {"num_envs": 7, "shrink": False},
        {"num_envs": 3, "threads": 1, "clips": CLIPS[::-1]},
        {"num_envs": 130},
    ],
    ids=["again", "one-env", "not-shrunk", "reversed-one-thread", "more-envs-than-clips"],
)
def test_rows_do_not_depend_on_the_run(sim, variation):
    result = make_evaluator(sim, **{"clips": CLIPS} | variation).evaluate()
    assert rows(result) == baseline(sim)
    assert 0 < result.success_rate < 1
    assert result.provenance["repeatable"]


def test_rows_do_not_depend_on_the_other_clips(sim):
    assert rows(make_evaluator(sim, CLIPS[4:7], 2).evaluate()).items() < baseline(sim).items()


def test_without_a_nudge_seeds_and_repeats_change_only_a_policy_with_noise(sim):
    def errors(policy, seed):
        result = make_evaluator(sim, CLIPS[1:2], 2, policy, seed=seed, repeats=3, start_nudge=0).evaluate()
        return result.episodes.columns()["gt_error"].tolist()

    assert len({*errors(recurrent_policy(), 0), *errors(recurrent_policy(), 1)}) == 6
    assert len({*errors(mlp_policy(), 0), *errors(mlp_policy(), 1)}) == 1


def test_the_tail_moves_to_smaller_batches(sim, always_shrink):
    clips = [*(swaying(i, 4) for i in range(70)), swaying(99, 40)]
    sizes, results = {True: set(), False: set()}, {}
    for shrink, seen in sizes.items():
        evaluator = make_evaluator(sim, clips, 72, shrink=shrink)
        evaluator.on_progress = lambda now, seen=seen: seen.add(now.rollout.env.num_envs)
        results[shrink] = evaluator.evaluate()
    assert sizes[False] == {72} < sizes[True]
    assert results[True].effort.simulated_steps < results[False].effort.simulated_steps
    assert rows(results[True]) == rows(results[False])


def test_batches_share_the_memory_of_one_history(sim, always_shrink):
    evaluator, batches = make_evaluator(sim, [*(swaying(i, 4) for i in range(7)), swaying(99, 60)], 8), set()
    evaluator.on_progress = lambda now: batches.add(now.rollout)
    evaluator.evaluate()
    assert len({batch.live_state()["history.jerks"].data_ptr() for batch in batches}) == 1 < len(batches)


def test_jobs_refill_longest_first_in_the_given_envs_while_the_others_replay():
    evaluator = make_evaluator("mujoco", CLIPS, 4, shrink=False)
    started, background = [], []

    def watch(now):
        context, age = evaluator.episode_context, evaluator.env.state.age
        assert context.frame_limits[[0, 1, 3]].tolist() == [0, 0, 0]
        if age[2] == 1 and context.frame_limits[2]:
            assert context.frame_limits[2] == evaluator.motion_lib.steps[context.motion_ids[2]]
            started.append(context.frame_limits[2].item())
        background.append((context.motion_ids[0].item(), age[0].item(), evaluator.env.state.qpos[0, 10].item()))

    evaluator.on_progress = watch
    evaluator.initialize_eval()
    evaluator.evaluate_episode(torch.tensor([2]), None)
    result = evaluator.process_eval_results()
    evaluator.cleanup_after_evaluation()

    assert rows(result) == baseline("mujoco")
    assert started == sorted(evaluator.motion_lib.steps, reverse=True)
    clips, ages, knee_angles = zip(*background, strict=True)
    assert len(set(clips)) > 3
    assert ages.count(0) > 5
    assert len(set(knee_angles)) > 0.8 * len(knee_angles)
    assert result.effort.simulated_steps == 4 * result.effort.scored_steps


def test_each_distinct_pinned_clip_is_scored_once_in_its_first_env(sim):
    clips = [swaying(i, 20) for i in range(6)]
    evaluator = make_evaluator(sim, clips, 6, shrink=False)
    evaluator.motion_manager.pin([5, 2, 5, -1, 2, 1])
    seen = []
    evaluator.on_progress = lambda now: seen.append(
        (now.rollout.jobs.tolist(), now.rollout.episode.motion_ids.tolist())
    )
    result = evaluator.evaluate()
    jobs, playing = seen[0]
    assert jobs == [5, 2, NO_JOB, NO_JOB, NO_JOB, 1]
    assert (playing[2], playing[4]) == (5, 2)
    assert rows(result) == rows(make_evaluator(sim, [clips[i] for i in (1, 2, 5)], 3).evaluate())


def test_a_step_cap_is_reported_as_a_cap(sim):
    result = make_evaluator(sim, [swaying(0, 30, rise=0.6), swaying(1, 8)], 2, max_steps=10).evaluate()
    columns, summary = result.episodes.columns(), result.summary()
    found = [columns[name].tolist() for name in ("success", "steps", "steps_total", "capped")]
    assert found == [[True, True], [10, 8], [30, 8], [True, False]]
    assert (summary["max_steps"], summary["num_capped"]) == (10, 1)
    assert make_evaluator(sim, [swaying(0, 30, rise=0.6)], 1).evaluate().success_rate == 0


def test_a_start_lift_raises_the_robot(sim):
    result = make_evaluator(sim, [swaying(0, 1)], 1, start_lift=0.05).evaluate()
    assert result.summary()["metrics"]["root_height_error"]["mean"] == pytest.approx(0.048, abs=0.002)


def test_a_limp_policy_fails(sim):
    limp = mlp_policy(CONTRACT.with_changes(stiffness=0.0))
    assert make_evaluator(sim, [swaying(i, 50) for i in range(2)], 2, limp).evaluate().success_rate == 0


@pytest.mark.parametrize(
    ("where", "value"), [("qvel", np.nan), ("warmstart", np.nan), ("targets", np.nan), ("qvel", 2e4)]
)
def test_nan_fails_one_clip_with_its_own_reason_and_the_next_in_the_slot_is_clean(
    sim, where, value, monkeypatch, tmp_path
):
    """The finite value blows up inside the engine."""
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log file.
    victim, step = 2, pe.TrackingEnv.step

    def poisoned_step(env, action):
        struck = (env.motion_manager.motion_ids == victim) & (env.motion_manager.frames == 5)
        (action if where == "targets" else getattr(env.sim, where)).masked_fill_(struck[:, None], value)
        step(env, action)

    with monkeypatch.context() as patch:
        patch.setattr(pe.TrackingEnv, "step", poisoned_step)
        result = make_evaluator(sim, CLIPS, 2).evaluate()
    assert [key for key, row in rows(result).items() if row != baseline(sim)[key]] == [("sway02", 0)]
    assert (result.episodes.primary.failure[victim], result.episodes.primary.steps[victim]) == ("non_finite", 5)
    assert np.isfinite(result.summary()["metrics"]["gt_error"]["mean"])


def test_a_policy_that_outputs_nan_fails_even_with_clipped_actions(sim):
    policy = mlp_policy(CONTRACT.with_changes(action_clip=1.0))
    policy.module[2].bias.data[3] = np.nan
    summary = make_evaluator(sim, CLIPS[:2], 2, policy).evaluate().summary()
    assert (summary["failures"], summary["metrics"]["gt_error"]["mean"]) == ({"non_finite": 2}, None)


@pytest.mark.parametrize("room", [pe.Room(contacts=2), pe.Room(constraints=32)], ids=["contacts", "constraints"])
def test_warp_overflow_is_redone_and_gives_the_rows_of_a_roomy_run(room):
    result = make_evaluator("warp", CLIPS, 4, room=room).evaluate()
    assert result.effort.episodes_redone > 0
    assert rows(result) == baseline("warp")


def test_warp_overflow_caused_by_background_envs_is_redone():
    sunk = pe.Clip("underground", np.tile(STANDING * np.r_[1, 1, -1, np.ones(33)], (9, 1)), 50.0)
    redone, found = [], []
    for background in ([1, 0], [0, 1]):
        evaluator = make_evaluator("warp", [CLIPS[2], sunk], 12, room=pe.Room(contacts=24), shrink=False)
        evaluator.motion_manager.set_weights(np.array(background, float))
        evaluator.motion_manager.pin([0] + [-1] * 11)
        result = evaluator.evaluate()
        redone.append(result.effort.episodes_redone > 0)
        found.append(rows(result))
    assert redone == [False, True]
    assert found[0] == found[1]


@pytest.mark.parametrize("interruption", [None, RuntimeError, KeyboardInterrupt])
def test_evaluation_hands_everything_back(sim, interruption):
    evaluator = make_evaluator(sim, CLIPS, 4)
    env, agent = evaluator.env, evaluator.agent
    for _ in range(3):
        env.step(torch.ones_like(env.state.action))
    agent.policy_context.values.normal_()
    agent.policy.train().module.head.eval()

    def observed():
        tensors = env.save_state() | agent.policy_context.save_state() | {"rng": torch.get_rng_state()}
        flags = [module.training for module in agent.policy.modules()]
        return {name: tensor.tolist() for name, tensor in tensors.items()}, flags, torch.get_num_threads()

    def interrupt(now):
        assert observed() != before
        if interruption:
            raise interruption

    before, evaluator.on_progress = observed(), interrupt
    if interruption:
        with pytest.raises(interruption):
            evaluator.evaluate()
        evaluator.on_progress = lambda now: None
    assert observed() == before
    assert rows(evaluator.evaluate()) == baseline(sim)
    assert observed() == before


@pytest.mark.parametrize("in_place", [True, False])
def test_a_later_evaluation_sees_new_weights(sim, in_place):
    evaluator = make_evaluator(sim, CLIPS[:3], 2)
    before, head = rows(evaluator.evaluate()), evaluator.agent.policy.module.head
    if in_place:
        head.bias.data += 1
    else:
        head.bias.data = head.bias.data + 1
    assert (
        before
        != rows(evaluator.evaluate())
        == rows(make_evaluator(sim, CLIPS[:3], 2, evaluator.agent.policy).evaluate())
    )


def test_a_users_metric_and_term_run_even_if_they_wait_for_the_device(sim):
    def knee(state):
        return state.joint_pos[:, 3]

    def knee_by_way_of_the_host(state):
        return knee(state).cpu().to(state.qpos.device)

    def scored(function):
        term = pe.Term(name="mine", function=lambda state: state.action + 0 * function(state)[:, None])
        policy = mlp_policy(CONTRACT.with_changes(observations=[*CONTRACT.observations[:-1], term]))
        return make_evaluator(sim, CLIPS, 4, policy, custom_metrics={"knee": function}).evaluate()

    result = scored(knee)
    assert rows(result) == rows(scored(knee_by_way_of_the_host))
    assert result.summary()["metrics"]["knee"]["mean"] == pytest.approx(0.3, abs=0.15)


def test_results_need_an_evaluation():
    evaluator = make_evaluator("mujoco", CLIPS, 2)
    with pytest.raises(RuntimeError, match="initialize_eval"):
        evaluator.evaluate_episode(torch.tensor([0]), None)
    evaluator.initialize_eval()
    with pytest.raises(RuntimeError, match="nothing was scored"):
        evaluator.process_eval_results()
    for env_ids in ([], [0, 0], [2], [-1]):
        with pytest.raises(pe.InputError, match="distinct envs"):
            evaluator.evaluate_episode(env_ids, None)


def test_the_callers_inference_mode_changes_nothing():
    def scorer_and_policy():
        config = pe.ScoreConfig(sim="mujoco", threads=2, repeats=40)  # Enough rows for a second thread.
        return pe.Scorer(pe.MotionLib([swaying(0, 3), swaying(1, 5)], 50.0), config), pe.load_policy(SHIPPED_TRACKER)

    def task():
        return rows(pe.score_task("touch", "expert", episodes=1, max_steps=3, sim="mujoco"))

    expected = rows(pe.Scorer.score(*scorer_and_policy()))
    with torch.inference_mode():
        scorer, policy = scorer_and_policy()
        assert rows(scorer.score(policy)) == expected
        inside = task()
        assert torch.is_inference_mode_enabled()
    assert rows(scorer.score(policy)) == expected
    assert task() == inside


def test_a_gpu_records_a_smaller_batch_only_for_enough_steps(monkeypatch):
    monkeypatch.undo()
    assert repays_recording(8192, 4096, steps=100) and not repays_recording(8192, 4096, steps=10)
    assert repays_recording(8, 2, steps=5000) and not repays_recording(8, 2, steps=100)


def test_recorders_combine_and_follow_episodes_into_smaller_batches(sim, always_shrink, tmp_path):
    """Our own recorder and that of `save_rollouts` see the same poses, and neither changes a row."""
    seen = {}

    def read(recorder, rollout):
        jobs, steps, poses = recorder.drain()
        seen.update({(job, step): pose for job, step, pose in zip(jobs.tolist(), steps.tolist(), poses, strict=True)})

    library, path = pe.MotionLib(mixed_clips(), 50.0), tmp_path / "rollouts.motionlib"
    config = pe.ScoreConfig(sim=sim, num_envs=8, repeats=1, save_rollouts=path)
    hooks = [lambda rollout: pe.Recorder(rollout, read, after=[rollout.env.state.qpos])]
    result = build_evaluator(recurrent_policy(), library, config, hooks=hooks).evaluate()
    assert rows(result) == rows(make_evaluator(sim, mixed_clips(), 3).evaluate())
    saved = pe.load_motions(path)
    assert len(seen) == saved.steps.sum() == result.effort.scored_steps
    for job in range(len(saved)):
        poses = np.array([seen[job, step + 1] for step in range(saved.steps[job])])
        # A library normalises the quaternions that it is given.
        np.testing.assert_allclose(saved.stored(job).qpos[1:, 2:], poses[:, 2:], atol=1e-6)
