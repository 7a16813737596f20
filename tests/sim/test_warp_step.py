"""`StagedStep` is compared with the engine's own repeatable step."""

import mujoco
import numpy as np
import pytest
import torch

import protomotions_eval as pe
from protomotions_eval.sim import warp, warp_step
from protomotions_eval.sim.engines import make_simulator
from tests.support.helpers import STANDING

WORLDS = 4096 if torch.cuda.is_available() else 6


def tumble(model=None):
    """Steps robots that stand, lie, hit themselves and press on their joint limits. The first is axis-aligned."""
    simulator = make_simulator(
        model or pe.g1().model, 4, pe.SimConfig(sim="warp", num_envs=WORLDS, room={"contacts": 99})
    )
    rng, start = np.random.default_rng(0), np.tile(STANDING, (WORLDS, 1))
    start[:, 2] -= 0.01
    start[0, 3:] = [0.5**0.5, 0, 0, 0.5**0.5, *[0] * 29]
    start[1::2, 2:7] = 0.1, 0.5**0.5, 0, 0.5**0.5, 0
    start[1:, 7:] += rng.normal(0, 0.3, (WORLDS - 1, 29))
    simulator.qpos[:] = torch.tensor(start)
    for _ in range(8):
        simulator.targets[:] = torch.tensor(start[:, 7:] + rng.normal(0, 1.5, (WORLDS, 29)))
        simulator.step()
    assert not simulator.faults.any()
    return simulator


@pytest.mark.slow
def test_it_gives_the_bits_of_the_engines_own_step(monkeypatch):
    staged = tumble()
    monkeypatch.setattr(warp, "can_stage", lambda model: False)
    own = tumble()
    assert staged._staged and not own._staged
    assert torch.equal(staged.qpos, own.qpos) and torch.equal(staged.warmstart, own.warmstart)

    # The order matters: without any, the same rows give other bits.
    monkeypatch.setattr(warp.mjw, "DeterminismType", type("Off", (), {"CONTACTS": 0, "CONSTRAINT": 0}))
    assert not torch.equal(tumble().qpos, own.qpos)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.dof_frictionloss.fill(0.1),
        lambda model: setattr(model.opt, "cone", mujoco.mjtCone.mjCONE_ELLIPTIC),
        lambda model: setattr(model.opt, "integrator", mujoco.mjtIntegrator.mjINT_RK4),
    ],
)
def test_other_models_are_left_to_the_engine(change):
    model = pe.g1().with_gains(None, None)
    assert warp_step.can_stage(model)
    change(model)
    assert not warp_step.can_stage(model)
