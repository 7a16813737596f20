"""Small training runs."""

import pytest
from lightning.fabric import Fabric

import protomotions_eval as pe
from agents.config import TrainConfig
from agents.trainer import Trainer
from protomotions_eval.runtime.state import prefixed
from protomotions_eval.sim.engines import choose_device
from tests.support.helpers import mixed_clips

LIBRARY = pe.MotionLib(mixed_clips(5), 50.0)
SMALL = {
    "num_envs": 6,
    "network": {"hidden": [16], "memory_size": 8, "latent_size": 2},
    "ppo": {"horizon": 6, "passes": 2, "minibatches": 2},
    "evaluator": {"repeats": 1},
}


def small(sim="mujoco", kind="mlp", **settings):
    return TrainConfig.load(overrides=SMALL | {"sim": sim, "network.kind": kind} | settings)


def make_trainer(folder, config, library=LIBRARY):
    return Trainer(config, Fabric(accelerator=choose_device(config).type, devices=1), folder, library)


def everything(trainer):
    agent = trainer.agent
    moments = prefixed(**{str(index): state for index, state in agent.optimizer.state_dict()["state"].items()})
    tensors = prefixed(model=agent.model.state_dict(), optimizer=moments, rollout=agent.rollout_state())
    found = {name: tensor.cpu().numpy().tobytes() for name, tensor in tensors.items()}
    return found | {
        "rate": agent.optimizer.param_groups[0]["lr"],
        "modes": [it.training for it in agent.model.modules()],
    }


def trained(folder, config, between=lambda trainer: None, epochs=2):
    trainer = make_trainer(folder, config)
    for half in range(2):
        for _ in range(epochs):
            trainer.agent.train_epoch()
        if half == 0:
            between(trainer)
    return everything(trainer)


def evaluate(trainer):
    assert trainer.evaluator.evaluate().num_evaluated == len(LIBRARY)


def evaluate_and_raise(trainer):
    def fail(now):
        raise KeyboardInterrupt

    trainer.evaluator.on_progress = fail
    with pytest.raises(KeyboardInterrupt):
        trainer.evaluator.evaluate()
