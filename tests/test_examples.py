"""The example of a loop that is not ours, as users run it. with_mjlab.py runs the other."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import protomotions_eval as pe
from tests.support.helpers import CONTRACT, rows

EXAMPLE = Path(__file__).parents[1] / "examples/own_loop.py"
# With None in its place, importing our trainer is an error.
WITHOUT_AGENTS = (
    "import runpy, sys; sys.modules['agents'] = None; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


def test_a_plain_fabric_loop_is_evaluated_and_reweighted(tmp_path):
    command = [sys.executable, "-c", WITHOUT_AGENTS, EXAMPLE, "run", "--epochs", "4"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    assert "Epoch 4: success 67%; sampling bend_elbow 29%, fly 42%, twist 29%" in finished.stdout
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    errors = events.Scalars("eval/joint_error/mean")
    assert [it.step for it in errors] == [2, 4]
    assert errors[0].value != errors[1].value  # It is the learning network that is scored.
    assert json.loads((tmp_path / "run/eval/summary.json").read_text())["num_clips"] == 3


@pytest.fixture(scope="module")
def own_env():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE.with_name("own_env.py"))))


def test_an_env_that_shares_nothing_with_ours_is_scored_and_restored(own_env, tmp_path):
    env = own_env.CircleEnv(num_envs=5)
    env.state["position"].normal_()
    before, result = env.save_state(), own_env.evaluate(env)
    assert all(torch.equal(tensor, before[name]) for name, tensor in env.state.items())
    assert ([clip.name for clip in result.failed_clips], result.num_evaluated) == (["wild"], 33)
    assert rows(own_env.evaluate(own_env.CircleEnv(num_envs=40))) == rows(result)

    # The same lap in a plain loop.
    position, velocity, distances = np.array([1.0, 0.0]), np.array([0.0, 2.0]), []
    for angle in np.arange(157) * 2 / 50:
        error = 100 * (np.array([np.cos(angle), np.sin(angle)]) - position)
        velocity += (error + 20 * (2 * np.array([-np.sin(angle), np.cos(angle)]) - velocity)).clip(-10, 10) / 50
        position += velocity / 50
        distances.append(np.hypot(*(position - [np.cos(angle + 0.04), np.sin(angle + 0.04)])))
    assert result.episodes.columns()["distance"][0] == pytest.approx(np.mean(distances), rel=1e-3)

    pe.save_result(result, tmp_path)
    assert pe.load_result(tmp_path).summary["provenance"]["engine"] == "CircleEnv"
    assert "wild" in pe.write_report(tmp_path).read_text()


def test_what_such_an_env_cannot_do_is_refused(own_env):
    agent = pe.FrozenAgent(pe.Policy(own_env.PdController(), CONTRACT), own_env.CircleEnv(2))
    rule = {"name": "near", "limits": {"distance": 1}}
    for settings, problem in (
        ({"criteria": "fall"}, "unknown metric 'anchor_height_error'; choose from distance"),
        ({"mode": "execution"}, "cannot vary its conditions"),
        ({"save_rollouts": "a.motionlib"}, "remove save_rollouts"),
        ({"custom_metrics": {"own": lambda state: 0}}, "must measure distance, own"),
    ):
        with pytest.raises(pe.InputError, match=problem):
            pe.MimicEvaluator(agent, None, pe.EvaluatorConfig(**{"criteria": [rule]} | settings)).evaluate()


@pytest.mark.slow
def test_scoring_on_such_an_env_imports_no_simulator(tmp_path):
    command = [sys.executable, "-X", "importtime", EXAMPLE.with_name("own_env.py"), tmp_path]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "['wild'] fail" in finished.stdout and "protomotions_eval.evaluator.rollout" in finished.stderr
    assert not [name for name in ("protomotions_eval.sim", "mujoco_warp", "env.tracking") if name in finished.stderr]


OWN_AGENT = """
import runpy, types, protomotions_eval as pe
ex = runpy.run_path("examples/own_env.py"); env = ex["CircleEnv"](8)
policy = pe.Policy(ex["PdController"](), pe.Contract(observations=["position_error"]))
agent = types.SimpleNamespace(env=env, policy=policy, policy_context=pe.PolicyContext(policy, env.episode_keys))
config = pe.EvaluatorConfig(criteria=[{"name": "on-track", "limits": {"distance": 0.2}}])
print([clip.name for clip in pe.MimicEvaluator(agent, None, config).evaluate().failed_clips])
"""


@pytest.mark.slow
def test_an_agent_of_the_users_runs_on_their_env_in_a_new_process():
    root = Path(__file__).parents[1]
    finished = subprocess.run([sys.executable, "-c", OWN_AGENT], cwd=root, capture_output=True, text=True)
    assert finished.stdout == "['wild']\n", finished.stderr
