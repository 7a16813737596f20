"""Loads files that the real rsl_rl wrote, and compares the actions with those of its runner."""

import copy

import pytest
import torch

import protomotions_eval as pe
from tests.support.helpers import JOINTS, seeded
from tests.support.policy_writers import CONTRACT, WIDTH, runner_settings, save_yaml

runners = pytest.importorskip("rsl_rl.runners")
TensorDict = pytest.importorskip("tensordict").TensorDict
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]


class NoiseEnv:
    num_envs, num_actions, max_episode_length, device, cfg = 16, JOINTS, 10, "cpu", None

    def get_observations(self):
        return TensorDict(
            {"actor": 1 + torch.randn(self.num_envs, WIDTH) * torch.linspace(0.02, 3, WIDTH)}, [self.num_envs]
        )

    def step(self, actions):
        return self.get_observations(), -actions.square().mean(1), torch.zeros(self.num_envs), {}


def train(folder, **actor):
    settings = runner_settings(actor, hidden=[32, 16], save_interval=100, algorithm={"class_name": "PPO"})
    save_yaml(folder / "params/agent.yaml", settings)
    runner = seeded(lambda: runners.OnPolicyRunner(NoiseEnv(), copy.deepcopy(settings)))
    seeded(lambda: runner.learn(2))
    runner.save(folder / "model_1.pt")
    return runner


def gap(runner, file, contract=CONTRACT):
    observations = seeded(NoiseEnv().get_observations)
    return (
        (pe.load_policy(file, contract).module(observations["actor"]) - runner.get_inference_policy()(observations))
        .abs()
        .max()
    )


@pytest.mark.parametrize("normalised", [True, False])
@pytest.mark.parametrize("activation", ["elu", "swish", "lrelu", "crelu", "tanh"])
def test_a_checkpoint_gives_the_runners_actions_to_the_bit(tmp_path, activation, normalised):
    runner = train(tmp_path, activation=activation, obs_normalization=normalised)
    assert gap(runner, tmp_path / "model_1.pt") == 0


def test_its_torchscript_and_onnx_exports_do_too(tmp_path):
    runner = train(tmp_path)
    runner.export_policy_to_jit(tmp_path)
    runner.export_policy_to_onnx(tmp_path)
    assert gap(runner, tmp_path / "policy.pt") == 0
    assert gap(runner, tmp_path / "policy.onnx") < 1e-5


def test_the_activation_is_never_guessed(tmp_path):
    runner, file = train(tmp_path), tmp_path / "model_1.pt"
    with pytest.raises(pe.InputError, match="has the activation elu"):
        pe.load_policy(file, CONTRACT.with_changes(activation="relu"))
    (tmp_path / "params/agent.yaml").unlink()
    with pytest.raises(pe.InputError, match="does not store its activation"):
        pe.load_policy(file, CONTRACT)
    assert gap(runner, file, CONTRACT.with_changes(activation="elu")) == 0
    assert gap(runner, file, CONTRACT.with_changes(activation="relu")) > 0.01


def test_a_recurrent_actor_is_refused(tmp_path):
    train(tmp_path, class_name="RNNModel", rnn_hidden_dim=WIDTH)
    with pytest.raises(pe.InputError, match=r"not an MLP.*rnn"):
        pe.load_policy(tmp_path / "model_1.pt", CONTRACT)
