"""Every kind of policy file, scored against the torch module that it was written from."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.runtime.graph import shared_stream
from tests.support import policy_writers as writers
from tests.support.helpers import JOINTS, make_evaluator, seeded, swaying
from tests.support.policy_writers import CONTRACT, ISAAC, WIDTH, contract_file, network, save_onnx, save_script


def plain(write):
    return lambda folder: (*write(folder), pe.Policy(network(), CONTRACT))


def exported(kind, folder):
    checkpoint = writers.our_checkpoint(folder, kind)
    assert main(["export", str(checkpoint), "--out", str(folder / "policy.onnx")]) == 0
    return folder / "policy.onnx", None, pe.load_policy(checkpoint)


class Convolutional(nn.Module):
    """Uses TWIST2's operators: slices, reshapes by the batch size, a convolution over the history, a layer norm."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv1d(127, 6, 4, 2), nn.LayerNorm(24), nn.Linear(24 + 35, JOINTS)

    def forward(self, observation):
        history = observation[:, 127:-35].reshape(observation.shape[0], 10, 127).permute(0, 2, 1)
        latent = self.norm(nn.functional.silu(self.conv(history)).flatten(1))
        return self.head(torch.cat([latent, observation[:, -35:]], dim=1))


def twist2(folder):
    module = seeded(Convolutional)
    file = save_onnx(folder / "policy.onnx", module, inputs={"input": torch.zeros(1, 1432)}, opset=11, any_batch=True)
    return file, "twist2", pe.Policy(module, pe.load_contract("twist2"))


class StatePipeline(nn.Module):
    """Feeds the pipeline's torch module from a user's terms, which read the state without the built-in ones."""

    noise_size, context_size = 0, 1

    def __init__(self, weight):
        super().__init__()
        self.pipeline, self.weight = writers.Pipeline(), weight

    def initial_context(self, noise):
        return noise.new_ones(len(noise), 1)

    def forward(self, observation, is_first):
        now, future = observation[:, :94], observation[:, 94:].unflatten(1, (4, -1))
        _, target = self.pipeline(*now.split([4, 29, 29, 3, 29], 1), *future.split([4, 29, 29], 2))
        smoothed = self.weight * target + (1 - self.weight) * now[:, -JOINTS:]
        return torch.where(is_first > 0, target, smoothed), is_first * 0


def pipeline(weight, folder):
    torso = pe.g1().body_index("torso_link")

    def now(it):
        return torch.cat([it.body_pose[:, torso, 3:], it.joint_pos, it.joint_vel, it.qvel[:, 3:6], it.action], 1)

    def future(it):
        return torch.cat([it.ref_body_pose[:, torso, 3:], it.ref_joint_pos, it.ref_joint_vel], 1)

    ahead = [pe.Term(name="future", function=future, lookahead=frames) for frames in (1, 2, 4, 8)]
    terms = [pe.Term(name="now", function=now), *ahead]
    original = pe.Policy(
        StatePipeline(weight), CONTRACT.with_changes(observations=terms, default_joint_pos=0, action_scale=1)
    )
    return *writers.pipeline_export(folder, action_ema_alpha=weight), original


KINDS = {
    "mjlab": plain(writers.mjlab_export),
    "beyondmimic-in-isaac-order": plain(partial(writers.mjlab_export, order=ISAAC)),
    "holosoma": plain(writers.holosoma_export),
    "external-weights-with-deploy-yaml": plain(writers.unitree_export),
    "fixed-batch-without-metadata": plain(
        lambda it: (save_onnx(it / "p.onnx", writers.FixedBatch()), contract_file(it))
    ),
    "torchscript": plain(lambda it: (save_script(it / "policy.pt", network()), contract_file(it))),
    "torchscript-traced": plain(
        lambda it: (save_script(it / "p.jit", network(), torch.zeros(1, WIDTH)), contract_file(it))
    ),
    **{f"rsl_rl-{version}": plain(partial(writers.rsl_rl_run, version=version)) for version in (2, 3, 5)},
    "twist2": twist2,
    "protomotions": partial(pipeline, 1.0),
    "protomotions-smoothed": partial(pipeline, 0.6),
    "our-mlp-export": partial(exported, "mlp"),
    "our-recurrent-export": partial(exported, "recurrent"),
}


def evaluate(sim, policy):
    """Returns each episode's errors, and the rollout."""
    evaluator, rollouts = make_evaluator(sim, [swaying(0, 8), swaying(1, 10)], 2, policy, shrink=False), []
    evaluator.on_progress = lambda now: rollouts.append(now.rollout)
    result = evaluator.evaluate()
    assert result.provenance["repeatable"]
    columns = result.episodes.columns()
    return np.array([columns[name] for name in ("steps", "joint_error", "global_pos_error")]), rollouts[0]


def assert_one_graph(rollout):
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with shared_stream(rollout.env.device), torch.profiler.profile(activities=activities) as profile:
        rollout.step()
    assert [event.name for event in profile.events()].count("cudaGraphLaunch") == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_policy_scores_as_its_module_does_in_one_graph(sim, kind, tmp_path):
    file, contract, original = KINDS[kind](tmp_path)
    found, rollout = evaluate(sim, pe.load_policy(file, contract))
    if rollout.env.device.type == "cuda":
        assert_one_graph(rollout)
    np.testing.assert_allclose(found, evaluate(sim, original)[0], rtol=1e-3)


def test_a_policy_read_in_the_wrong_joint_order_scores_otherwise():
    found, expected = (evaluate("mujoco", pe.Policy(layers, CONTRACT))[0] for layers in (network(ISAAC), network()))
    assert not np.allclose(found, expected, rtol=1e-2)
