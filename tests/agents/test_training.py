"""Evaluation inside the real Fabric loop."""

import copy
import random

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributions import Normal, kl_divergence

import protomotions_eval as pe
from agents.config import RewardWeights, TrainConfig
from agents.ppo import Experience, estimate_advantages
from agents.trainer import train
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER, Checkpoint, Normalizer
from tests.support.helpers import rows, swaying
from tests.support.training import LIBRARY, evaluate, evaluate_and_raise, everything, make_trainer, small, trained

KINDS = ["mlp", "recurrent"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_training_with_evaluation_equals_training_without(tmp_path, sim, kind):
    at_scale = {"num_envs": 8192} if sim == "warp" and torch.cuda.is_available() else {}
    config = small(sim, kind, **{"evaluator.reweighting": None} | at_scale)
    unbroken = trained(tmp_path, config)
    assert trained(tmp_path, config, evaluate) == unbroken
    assert trained(tmp_path, config, evaluate_and_raise) == unbroken
    assert trained(tmp_path, config.model_copy(update={"seed": 1})) != unbroken


@pytest.mark.slow
def test_evaluating_in_a_mode_leaves_training_as_it_is_without_that_mode(tmp_path, sim):
    plain = trained(tmp_path, small(sim, **{"evaluator.reweighting": None}))
    found = trained(tmp_path, small(sim, **{"evaluator.reweighting": None, "evaluator.mode": "execution"}), evaluate)
    assert found.keys() - plain.keys() == {"rollout.env.sim.past_targets"}
    assert {key: found[key] for key in plain} == plain


@pytest.mark.parametrize(
    "piece",
    [
        *(f"sim.{name}" for name in ("qpos", "qvel", "warmstart", "physics")),
        *(f"motion_manager.{name}" for name in ("motion_ids", "frames", "episode_keys", "draws")),
        *("observation", "action", "ref_qpos", "age", "varied", "values"),
    ],
)
@pytest.mark.slow
def test_that_equality_fails_when_a_piece_is_not_restored(tmp_path, piece):
    def evaluate_forgetfully(trainer):
        owner = trainer.agent.policy_context if piece == "values" else trainer.agent.env
        restore = owner.restore_state
        owner.restore_state = lambda saved: restore(saved | {piece: owner.live_state()[piece].clone()})
        # A finished evaluation leaves only background envs, and these are varied as in training.
        (evaluate_and_raise if piece == "varied" else evaluate)(trainer)

    # Warp, because MuJoCo's solver converges so far that a lost warm start may leave no mark in float32.
    sim = "warp" if piece == "sim.warmstart" else "mujoco"
    config = small(sim, "recurrent", **{"evaluator.reweighting": None, "evaluator.shrink": False})
    assert trained(tmp_path, config, evaluate_forgetfully, epochs=1) != trained(tmp_path, config, epochs=1)


@pytest.mark.slow
def test_global_generators_and_buffers_come_back(tmp_path):
    trainer = make_trainer(tmp_path, small())

    def draws():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def meddle(now):
        draws()
        trainer.agent.policy.module.normalizer.count += 1

    def seeded_draws(between):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        between()
        return draws()

    trainer.evaluator.on_progress = meddle
    assert seeded_draws(trainer.evaluator.evaluate) == seeded_draws(lambda: None) != seeded_draws(draws)
    assert trainer.agent.policy.module.normalizer.count == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_checkpoint_scores_alone_as_it_did_in_training(tmp_path, sim, kind):
    train(small(sim, kind, epochs=3, eval_every=3, num_envs=9), tmp_path, LIBRARY)
    pe.score(tmp_path / "last.safetensors", LIBRARY, sim=sim, num_envs=2, repeats=1, out=tmp_path / "alone")
    assert (tmp_path / "alone/episodes.csv").read_bytes() == (tmp_path / "eval/episodes.csv").read_bytes()


@pytest.mark.slow
def test_background_envs_are_varied_fall_and_restart_while_scored_envs_are_nominal(tmp_path):
    library = pe.MotionLib([swaying(0, 45), swaying(1, 60, rise=1.0)], 50.0)
    trainer = make_trainer(tmp_path, small(**{"evaluator.shrink": False}), library)
    env, falls = trainer.agent.env, []
    step = env.step

    def watch(action):
        scored = trainer.evaluator.episode_context.frame_limits > 0
        assert torch.equal(env.varied, (~scored).int())
        assert torch.equal(env.sim.physics[:, 0] == 1, scored)
        step(action)
        falls.append((env.failed & ~scored).sum().item())

    env.step = watch
    result = trainer.evaluator.evaluate()
    assert sum(falls) >= 3
    assert rows(result) == rows(pe.score(trainer.agent.policy, library, sim="mujoco", repeats=1))


@pytest.mark.slow
def test_a_failed_evaluation_moves_no_weight_and_three_in_a_row_stop_the_run(tmp_path, caplog):
    trainer = make_trainer(tmp_path, small(epochs=9, eval_every=1))
    weights, before = {}, trainer.evaluator.motion_manager.weights.copy()

    def fail_except_in_epoch_3(now):
        weights[trainer.counters.epoch] = trainer.evaluator.motion_manager.weights.copy()
        if trainer.counters.epoch not in (0, 3):
            raise MemoryError("no room")

    trainer.evaluator.on_progress = fail_except_in_epoch_3
    with pytest.raises(RuntimeError, match=r"3 evaluations in a row failed.*no room"):
        trainer.fit()
    assert trainer.counters.epoch == 6
    assert [np.array_equal(weights[epoch], before) for epoch in range(1, 7)] == [True] * 3 + [False] * 3
    assert np.array_equal(weights[4], weights[6])
    assert caplog.text.count("training goes on: out of memory (no room)") == 4
    assert "Traceback" not in caplog.text


@pytest.mark.slow
def test_a_run_logs_protomotions_tags_and_validation_moves_no_weight(tmp_path):
    config, validation = small(epochs=2, eval_every=1), pe.MotionLib([swaying(50, 9, rise=9.0), swaying(51, 9)], 50.0)
    validated, plain = train(config, tmp_path / "a", LIBRARY, validation), train(config, tmp_path / "b", LIBRARY)
    assert everything(validated) == everything(plain)
    assert np.array_equal(validated.evaluator.reweighter.weights, plain.evaluator.reweighter.weights)

    events = EventAccumulator(str(tmp_path / "a/tensorboard")).Reload()
    tags = [
        "success_rate",
        "num_evaluated",
        "gt_error/mean",
        "gr_error/max",
        "max_joint_error/min",
        "share_of_wall_time",
    ]
    tags += ["anchor_height_error/failure_rate", "normalized_jerk_mean", "high_jerk_frame_percentage_mean"]
    tags += ["action_delta_mean_rad", "action_delta_max_deg", "action_rate_mean_rad_s"]
    assert {f"eval/{tag}" for tag in tags} | {"sampling/entropy", "train/reward"} <= set(events.Tags()["scalars"])
    assert [(it.step, it.value) for it in events.Scalars("validation/num_evaluated")] == [(0, 2), (1, 2), (2, 2)]
    assert events.Scalars("eval/success_rate")[-1].value == pytest.approx(0.6)
    assert b"sway03" in events.Tensors("eval/worst_clips/text_summary")[0].tensor_proto.string_val[0]
    assert (tmp_path / "a/failed_motions/epoch_00000002.txt").read_text().split() == ["sway00", "sway03"]


@pytest.mark.slow
def test_the_best_checkpoint_is_kept_and_ties_go_to_the_newer(tmp_path, monkeypatch):
    monkeypatch.setattr(pe.Result, "success_rate", property(lambda _: [0, 0.2, 0.9, 0.9, 0.5][trainer.counters.epoch]))
    trainer = make_trainer(tmp_path, small(epochs=4, eval_every=1))
    trainer.fit()
    saved = [Checkpoint.read(tmp_path / f"{name}.safetensors").header.trainer for name in ("best", "last")]
    assert [it["counters"]["epoch"] for it in saved] == [3, 4]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stop", [2, 3])
@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one_and_discounts_once(tmp_path, sim, kind, stop):
    def config(epochs):
        return small(sim, kind, epochs=epochs, eval_every=2, **{"evaluator.reweighting.time_bins": True})

    train(config(stop), tmp_path / "broken", LIBRARY)
    resumed, unbroken = (train(config(5), tmp_path / name, LIBRARY) for name in ("broken", "unbroken"))
    assert everything(resumed) == everything(unbroken)
    assert resumed.evaluator.reweighter.weights.min() == pytest.approx(0.999**400)


@pytest.mark.slow
def test_resuming_with_other_clips_keeps_the_weights_of_those_that_remain(tmp_path):
    train(small(epochs=1, eval_every=1), tmp_path, LIBRARY)
    renamed = [swaying(1, 20, name="z"), swaying(3, 15, name="y", rise=3.5), swaying(77, 9, name="new")]
    trainer = make_trainer(tmp_path, small(num_envs=4), pe.MotionLib(renamed, 50.0))
    assert trainer.evaluator.reweighter.weights == pytest.approx([1, 1, 0.999**200])
    assert (trainer.evaluator.reweighter.streaks.tolist(), trainer.counters.epoch) == ([0, 1, 0], 1)
    with pytest.raises(pe.InputError, match=r"last\.safetensors: its run is on other clips"):
        make_trainer(tmp_path, small(), pe.MotionLib(renamed[2:], 50.0))
    with pytest.raises(pe.InputError, match="another network"):
        make_trainer(tmp_path, small(kind="recurrent"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-9], "damaged"),
        (lambda content: content.replace(b'format_version\\":2', b'format_version\\":7'), "version 7"),
        (lambda content: content.replace(b'hidden\\":[16]', b'hidden\\":[99]', 1), "do not match"),
    ],
)
@pytest.mark.slow
def test_a_damaged_checkpoint_is_refused(tmp_path, damage, message):
    train(small(epochs=1), tmp_path, LIBRARY)
    file = tmp_path / "last.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(pe.InputError, match=message):
        pe.load_policy(file)


def test_advantages_are_discounted_sums_that_stop_at_an_episodes_end():
    reward, values = torch.tensor([[1.0, 1, 1], [2, 2, 2]]), torch.tensor([[10.0, 10, 10], [20, 20, 20]])
    done, failed = torch.tensor([[0, 1, 1], [0, 0, 0]]).bool(), torch.tensor([[0, 1, 0], [0, 0, 0]]).bool()
    seen = Experience(*[None] * 5, reward, done, failed, None)
    returns = values + estimate_advantages(seen, values, torch.full((3,), 40.0), gamma=0.5, gae_lambda=1.0)
    assert returns.tolist() == [[1 + 2 / 2 + 40 / 4, 1, 1 + 10 / 2], [22] * 3]


def test_the_normaliser_pools_batches_exactly():
    samples, normalizer = torch.randn(90, 3, generator=torch.Generator().manual_seed(0)).cumsum(0), Normalizer(3)
    for batch in samples.split([10, 50, 30]):
        normalizer.update(batch.mean(0), batch.var(0, correction=0), len(batch))
    torch.testing.assert_close((normalizer.variance, normalizer.mean), torch.var_mean(samples, dim=0, correction=0))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_ppo_unlearns_a_bad_pose(tmp_path, kind):
    rewards = dict.fromkeys(RewardWeights.model_fields, 0) | {"joint_pos": 50}
    config = small(kind=kind, num_envs=64, rewards=rewards, ppo={"horizon": 8, "gamma": 0.8, "learning_rate": 3e-3})
    trainer = make_trainer(tmp_path, config, pe.MotionLib([swaying(0, 30)], 50.0))
    trainer.agent.policy.module.head[-1].bias.data[15:] = 1.0

    def joint_error():
        return trainer.evaluator.evaluate().summary()["metrics"]["joint_error"]["mean"]

    before = joint_error()
    for _ in range(25):
        trainer.agent.train_epoch()
    assert joint_error() < 0.75 * before


def kl_of_next_epoch(trainer):
    """Measures the KL with torch's own formula, between whole policies, so that the normaliser counts too."""
    agent = trainer.agent
    before, std_before = copy.deepcopy(agent.policy), agent.model.log_std.exp()
    agent.train_epoch()
    seen = agent.experience

    def actions(policy, std):
        means, context = [], seen.context[0]
        for observation, stored, fresh in zip(seen.observation, seen.context, seen.fresh, strict=True):
            mean, context = policy(observation, torch.where(fresh[:, None], stored, context))
            means.append(mean)
        return Normal(torch.stack(means), std)

    divergence = kl_divergence(actions(before, std_before), actions(agent.policy, agent.model.log_std.exp()))
    return divergence.sum(-1).mean().item()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"network.kind": "recurrent", "ppo.learning_rate": 10.0},
        {"ppo.initial_std": 0.01, "ppo.target_kl": 0.001},
        {"init_from": SHIPPED_TRACKER},
        {"init_from": SHIPPED_TRACKER, "num_envs": 4, "ppo.horizon": 2},
    ],
    ids=["new", "absurd rate", "little noise", "fine-tuned", "tiny batch"],
)
@pytest.mark.slow
def test_every_update_stays_near_the_target_kl(tmp_path, settings):
    config = TrainConfig.load(overrides={"sim": "mujoco", "num_envs": 16} | settings)
    trainer = make_trainer(tmp_path, config)
    multiples = [kl_of_next_epoch(trainer) / config.ppo.target_kl for _ in range(6)]
    assert max(multiples) < 2.001 and np.median(multiples) > 0.4


@pytest.mark.slow
def test_without_a_target_the_default_rate_throws_the_shipped_tracker_far(tmp_path):
    config = TrainConfig(sim="mujoco", num_envs=16, init_from=SHIPPED_TRACKER, ppo={"target_kl": None})
    assert kl_of_next_epoch(make_trainer(tmp_path, config)) > 1


@pytest.mark.slow
def test_new_observation_statistics_count_towards_the_kl(tmp_path):
    def first_kl(target_kl):
        ppo = {"learning_rate": 1e-9, "target_kl": target_kl}
        trainer = make_trainer(tmp_path, TrainConfig(sim="mujoco", num_envs=16, init_from=SHIPPED_TRACKER, ppo=ppo))
        trainer.agent.policy.module.normalizer.count.fill_(100)  # As after a short run on other clips.
        return kl_of_next_epoch(trainer)

    assert 0 < first_kl(0.02) < 0.02 < 1 < first_kl(None)


@pytest.mark.slow
def test_an_update_that_is_undone_leaves_nothing_in_the_weights_or_the_optimiser(tmp_path):
    def after_two_epochs(rate):
        agent = make_trainer(tmp_path, small()).agent
        agent.train_epoch()
        agent.optimizer.param_groups[0]["lr"] = rate
        scalars = agent.train_epoch()
        steps = {moments["step"].item() for moments in agent.optimizer.state.values()}
        return scalars, steps, agent.model.critic[0].weight.abs().max().item()

    (hasty, steps, largest), (calm, calm_steps, calm_largest) = after_two_epochs(10.0), after_two_epochs(1e-4)
    assert hasty["updates_undone"] > calm["updates_undone"] == 0
    assert steps == calm_steps and largest < 2 * calm_largest


@pytest.mark.slow
def test_the_evaluation_before_the_first_update_leaves_no_trace(tmp_path, sim):
    config = small(sim, "recurrent", epochs=2)
    fitted, plain = make_trainer(tmp_path / "a", config), make_trainer(tmp_path / "b", config)
    fitted.fit()
    for _ in range(2):
        plain.agent.train_epoch()
    assert everything(fitted) == everything(plain)
    assert np.array_equal(fitted.evaluator.reweighter.weights, plain.evaluator.reweighter.weights)


@pytest.mark.slow
def test_best_is_never_worse_than_init_from(tmp_path):
    library, ruinous = pe.MotionLib([swaying(1, 60)], 50.0), {"learning_rate": 0.05, "target_kl": None}
    config = TrainConfig(
        sim="mujoco", num_envs=4, init_from=SHIPPED_TRACKER, epochs=1, ppo=ruinous, evaluator={"repeats": 1}
    )
    train(config, tmp_path, library)
    files = (SHIPPED_TRACKER, tmp_path / "best.safetensors", tmp_path / "last.safetensors")
    assert [pe.score(file, library, sim="mujoco", repeats=1).success_rate for file in files] == [1, 1, 0]


def test_setting_one_variation_keeps_the_others():
    assert small(**{"variations.push_velocity": 0}).variations.friction == TrainConfig().variations.friction != (1, 1)
    assert small(variations=None).variations == pe.Variations()


def test_a_contract_that_no_checkpoint_could_hold_is_refused():
    with pytest.raises(pe.InputError, match="cannot hold the function of term 'mine'"):
        small(contract={"observations": [pe.Term(name="mine", function=lambda state: state.qvel)]})


@pytest.mark.slow
def test_overflow_in_training_is_reported_and_is_no_fall(tmp_path, caplog):
    trainer = make_trainer(tmp_path, small("warp", room={"contacts": 1}), pe.MotionLib([swaying(0, 40)], 50.0))
    assert trainer.agent.train_epoch()["falls_per_second"] == 0
    assert "outgrew the simulator's buffers" in caplog.text


def test_one_item_does_for_a_list():
    given = {"validation_motions": "a,b", "evaluator.reweighting.exclude": 12, "network.hidden": "64, 32"}
    config = TrainConfig.load(overrides=given)
    assert list(map(str, config.validation_motions)) == ["a,b"]
    assert (config.evaluator.reweighting.exclude, config.network.hidden) == (("12",), (64, 32))
    assert TrainConfig.load(overrides={"network.hidden": 8}).network.hidden == (8,)


@pytest.mark.slow
def test_a_resumed_run_keeps_its_steered_rate_unless_another_is_set(tmp_path):
    def rate(trainer):
        return trainer.agent.optimizer.param_groups[0]["lr"]

    steered = rate(train(small(epochs=2), tmp_path, LIBRARY))
    assert rate(make_trainer(tmp_path, small())) == steered != small().ppo.learning_rate
    assert rate(make_trainer(tmp_path, small(**{"ppo.learning_rate": 2e-5}))) == 2e-5


@pytest.mark.slow
def test_a_run_says_when_it_starts_saves_and_evaluates(tmp_path, capsys):
    train(small(epochs=3, save_every=2), tmp_path, LIBRARY, LIBRARY)
    start, baseline, saved, evaluated = capsys.readouterr().out.splitlines()
    assert baseline.startswith("Epoch 0/3: success ")
    assert start.startswith("Training on 5 clips in 6 envs") and saved.startswith("Epoch 2/3: reward")
    assert evaluated.startswith("Epoch 3/3: success ") and ", validation " in evaluated
