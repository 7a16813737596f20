"""The behaviour that every simulator shares."""

import json
from importlib import metadata

import mujoco
import numpy as np
import pytest
import torch

import protomotions_eval as pe
from protomotions_eval.model.state import CONSTRAINT_OVERFLOW, CONTACT_OVERFLOW, NON_FINITE
from protomotions_eval.sim.engines import make_simulator
from tests.support.helpers import STANDING, array, mlp_policy, swaying


@pytest.fixture(params=["mujoco", *(pytest.param(it, marks=pytest.mark.slow) for it in ("warp", "isaaclab"))])
def sim(request):
    return request.getfixturevalue("isaaclab") if request.param == "isaaclab" else request.param


def standing(sim, num_envs=3, **settings):
    simulator = make_simulator(pe.g1().model, 4, pe.SimConfig(sim=sim, num_envs=num_envs, **settings))
    simulator.qpos[:] = torch.tensor(STANDING)
    simulator.qpos[:, 2] -= 0.005
    simulator.targets[:] = simulator.qpos[:, 7:]
    simulator.targets[:, 3] += 0.1 * torch.arange(num_envs, device=simulator.device)
    return simulator


def run(simulator, steps=4):
    for _ in range(steps):
        simulator.step()
    return simulator.qpos.clone()


def check_targets(check):
    return [np.array(check["start_qpos"][7:]) + 0.1 * np.sin(0.05 * t + np.arange(29)) for t in range(100)]


@pytest.mark.parametrize(("stiffness", "matches"), [(1.0, True), (1.01, False)])
def test_the_model_reproduces_the_published_trajectory(data, stiffness, matches):
    figures = json.loads((data / "g1/figures.json").read_text())
    model = pe.g1().with_gains(stiffness * pe.g1().model.actuator_gainprm[:, 0], None)
    state = mujoco.MjData(model)
    state.qpos[:] = figures["check"]["start_qpos"]
    for target in check_targets(figures["check"]):
        state.ctrl[:] = target
        mujoco.mj_step(model, state)
    assert (np.abs(state.qpos - figures["check"]["end_qpos"]).max() < 1e-4) == matches
    assert model.body_mass.sum() == pytest.approx(figures["total_mass"])


def test_each_simulator_reproduces_the_published_trajectory(data, sim):
    check = json.loads((data / "g1/figures.json").read_text())["check"]
    simulator = make_simulator(pe.g1().model, 1, pe.SimConfig(sim=sim, num_envs=2))
    simulator.qpos[:] = torch.tensor(check["start_qpos"])
    for target in check_targets(check):
        simulator.targets[:] = torch.tensor(target)
        simulator.step()
    assert np.abs(array(simulator.qpos) - check["end_qpos"]).max() < 1e-4


def test_a_restored_state_replays_exactly(sim):
    simulator = standing(sim)
    run(simulator)
    saved = simulator.save_state()
    first = run(simulator)
    assert not torch.equal(first, saved["qpos"])
    simulator.restore_state(saved)
    assert torch.equal(run(simulator), first)


def test_rows_move_to_another_batch_exactly(sim):
    simulator = standing(sim)
    run(simulator)
    smaller = simulator.resized(2, pe.Room(contacts=70)) if simulator.resizable else standing(sim, 2)
    chosen = torch.tensor([2, 0])
    smaller.restore_state(simulator.save_state(chosen))
    assert torch.equal(run(smaller), run(simulator)[chosen])


def test_a_partial_reset_forgets_the_past_and_leaves_neighbours_alone(sim):
    disturbed, undisturbed = standing(sim), standing(sim)
    start = disturbed.save_state()
    after_four_steps = run(disturbed)
    disturbed.reset(torch.tensor([False, True, False], device=disturbed.device), start["qpos"], start["qvel"])
    end = run(disturbed)
    assert torch.equal(end[1], after_four_steps[1])
    assert torch.equal(end[::2], run(undisturbed, 8)[::2])


def test_after_a_flush_only_pose_velocity_and_targets_matter(sim):
    used, new = standing(sim), standing(sim)
    run(used)
    assert used.warmstart.any()
    new.qpos[:], new.qvel[:] = used.qpos, used.qvel
    used.flush_contact_cache()
    assert not used.warmstart.any()
    assert torch.equal(run(used), run(new))


@pytest.mark.parametrize("where", ["qpos", "qvel", "targets", "warmstart"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e11])
def test_a_non_finite_world_is_flagged_and_spoils_no_other(sim, where, value):
    simulator = standing(sim)
    getattr(simulator, where)[1, 8] = value
    assert torch.equal(run(simulator)[::2], run(standing(sim))[::2])
    assert simulator.faults.tolist() == [0, NON_FINITE, 0]


def test_a_world_that_blows_up_inside_a_step_is_flagged_and_recovers(sim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log file.
    simulator = standing(sim, room=pe.Room(contacts=128))
    start = simulator.save_state()
    simulator.qvel[1] = 2e4
    simulator.step()
    assert (simulator.faults & NON_FINITE).tolist() == [0, NON_FINITE, 0]
    simulator.reset(torch.ones(3, dtype=torch.bool, device=simulator.device), start["qpos"], start["qvel"])
    simulator.targets[:] = start["targets"]
    assert torch.equal(run(simulator), run(standing(sim)))


@pytest.mark.parametrize(
    ("room", "fault"),
    [(pe.Room(), 0), (pe.Room(constraints=16), CONSTRAINT_OVERFLOW), (pe.Room(contacts=1), CONTACT_OVERFLOW)],
)
def test_lost_constraints_are_reported(sim, room, fault):
    simulator = standing(sim, room=room)
    simulator.step()
    assert simulator.faults.tolist() == [0 if sim == "mujoco" else fault] * 3  # MuJoCo always has room.


def test_a_result_says_whether_it_is_repeatable(sim):
    """MuJoCo Warp can sort its contacts from release 4 on. Isaac Lab and mjlab pin older ones."""
    result = pe.score(mlp_policy(), [swaying(0, 5), swaying(1, 8)], sim=sim, criteria="fall", repeats=1)
    sorts_contacts = not metadata.version("mujoco-warp").startswith("3.")
    assert (result.num_evaluated, result.success_rate, result.provenance["engine"]) == (2, 1, sim)
    assert result.provenance["repeatable"] == {"mujoco": True, "warp": sorts_contacts, "isaaclab": False}[sim]
