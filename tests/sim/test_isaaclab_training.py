"""Real rsl_rl training on a manager-based env of the real Isaac Lab."""

from contextlib import closing

import pytest
import torch

import protomotions_eval as pe
from tests.support.clip_writers import write_npz
from tests.support.helpers import mlp_policy, swaying
from tests.support.isaaclab_scenes import isaac_order
from tests.support.policy_writers import runner_settings, save_yaml

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]

CLIP = swaying(0, 5)


def train(usd_files, folder, prepare, joint_ordering=None):
    """Trains as Isaac Lab's train script does, and returns the actor's weights."""
    from isaaclab.envs import ManagerBasedRLEnv
    from isaaclab.sim import SimulationContext
    from isaaclab.utils.io import dump_yaml
    from isaaclab_rl.rsl_rl import RslRlVecEnvWrapper
    from rsl_rl.runners import OnPolicyRunner

    from tests.support.isaaclab_task import task

    agent = runner_settings(group="policy", num_steps_per_env=3, save_interval=1)
    folder.mkdir()
    save_yaml(folder / "params/agent.yaml", agent)
    write_npz(CLIP, folder / "clip.npz")
    config = task(usd_files, folder / "clip.npz", joint_ordering)
    SimulationContext.clear_instance()
    with closing(ManagerBasedRLEnv(config)) as env:
        runner = OnPolicyRunner(RslRlVecEnvWrapper(env), agent, str(folder))
        prepare(runner)
        dump_yaml(str(folder / "params/env.yaml"), config)
        runner.learn(2)
    return {name: it.tolist() for name, it in torch.load(folder / "model_1.pt")["actor_state_dict"].items()}


def test_neither_the_hook_nor_scoring_in_the_envs_scene_changes_training(assets, tmp_path):
    hooks, borrowed = [], []

    def evaluate_both_ways(runner):
        config = pe.ScoreConfig(isaac_scene=runner.env.unwrapped.scene, repeats=1)
        scorer, log = pe.Scorer(pe.MotionLib([CLIP], 50.0), config), runner.logger.log
        runner.logger.log = lambda **values: (log(**values), borrowed.append(scorer.score(mlp_policy())))
        hooks.append(pe.hook_rsl_rl(runner, every=1, repeats=1))

    plain = train(assets, tmp_path / "plain", lambda runner: None, isaac_order())
    assert train(assets, tmp_path / "evaluated", evaluate_both_ways, isaac_order()) == plain
    assert hooks[0].result.num_evaluated == 1
    assert hooks[0].evaluator.env.contract.joint_names == tuple(isaac_order())
    expected = pe.score(mlp_policy(), [CLIP], sim="mujoco", repeats=1).episodes.columns()["joint_error"]
    assert [it.episodes.columns()["joint_error"] for it in borrowed] == [pytest.approx(expected, rel=0.01)] * 2


@pytest.mark.parametrize("joint_ordering", [None, "physx"])
def test_watch_gives_the_hooks_score_in_the_envs_order_of_joints(assets, tmp_path, joint_ordering):
    hooks = []
    train(assets, tmp_path / "run", lambda runner: hooks.append(pe.hook_rsl_rl(runner)), joint_ordering)
    order = isaac_order() if joint_ordering else pe.g1().joint_names
    assert hooks[0].evaluator.env.contract.joint_names == tuple(order)
    last = pe.watch(tmp_path / "run", once=True, interval=0).scored[-1]
    assert last.local_pos_error == pytest.approx(hooks[0].result.summary()["metrics"]["local_pos_error"]["mean"])


@pytest.mark.parametrize("history_order", ["term", "time"])
def test_a_history_is_laid_out_as_isaac_lab_lays_it_out(assets, tmp_path, history_order):
    from isaaclab.envs import ManagerBasedRLEnv
    from isaaclab.sim import SimulationContext
    from isaaclab.utils.io import dump_yaml

    from tests.support.isaaclab_task import task

    config, actions = task(assets, ""), 100 + torch.arange(3 * 29.0).reshape(3, 1, 29).repeat(1, 2, 1)
    config.actions.joint_pos.scale = 1e-4
    config.observations["policy"].history_length, config.observations["policy"].history_order = 3, history_order
    dump_yaml(str(tmp_path / "params/env.yaml"), config)
    ours = pe.TrackingEnv(
        pe.MotionLib([CLIP], 50.0), pe.load_contract(tmp_path), pe.SimConfig(sim="mujoco", num_envs=2)
    )
    SimulationContext.clear_instance()
    with closing(ManagerBasedRLEnv(config)) as env:
        env.reset()
        for action in actions:
            theirs = env.step(action)[0]["policy"]
            ours.step(action)
    # The actions are the only numbers this large, and no two are alike.
    assert (theirs >= 100).sum() == actions.numel()
    assert torch.equal(ours.observation * (ours.observation >= 100), theirs * (theirs >= 100))

    save_yaml(tmp_path / "params/agent.yaml", {"clip_actions": 2.0})
    assert pe.load_contract(tmp_path).terms[-1].clip == (-2, 2)
