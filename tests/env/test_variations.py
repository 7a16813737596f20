import numpy as np
import pytest
import torch

import protomotions_eval as pe
from protomotions_eval.sim.engines import make_simulator
from protomotions_eval.sim.simulator import Variability
from tests.support.helpers import CONTRACT, STANDING, array, swaying

EACH = {
    "start_joint_pos": 0.05,
    "start_velocity": 0.2,
    "push_velocity": 0.5,
    "sensor_noise": {"base_ang_vel": 0.1},
    "friction": (0.01, 0.02),
    "payload": (2.0, 3.0),
    "mass": (1.3, 1.4),
    "action_delay": 0.01,
    "com_shift": 0.05,
    "motor_strength": (0.5, 0.6),
}


def observed(sim, varied, **variations):
    library, config = pe.MotionLib([swaying(0, 40)], 50.0), pe.SimConfig(sim=sim, num_envs=2)
    env = pe.TrackingEnv(library, CONTRACT, config, variations=pe.Variations(**variations))
    env.varied.copy_(torch.tensor(varied))
    env.motion_manager.frames.zero_()
    env.reset(torch.ones_like(env.done))
    for _ in range(8):
        env.step(torch.full_like(env.state.action, 0.5))
    return env.observation


@pytest.mark.parametrize("name", EACH)
def test_each_variation_changes_a_varied_env_and_no_bit_of_a_nominal_one(sim, name):
    nominal, found = (
        observed(sim, [False, False]),
        observed(sim, [True, False], push_interval=0.02, **{name: EACH[name]}),
    )
    assert (found[0] - nominal[0]).abs().max() > 1e-3
    assert torch.equal(found[1], nominal[1])


def test_each_worlds_physics_is_that_of_a_model_built_so(sim):
    model = pe.g1().with_gains(None, None)
    torso, config = model.body("torso_link").id, pe.SimConfig(sim=sim, num_envs=1)
    varied = make_simulator(model, 4, config, variability=Variability(torso))
    varied.physics[:] = torch.tensor([0.1, 0.7, 5.0, 0.03, -0.02, 0.01, 1.2, 0.0])

    built = pe.g1().with_gains(0.7 * model.actuator_gainprm[:, 0], -0.7 * model.actuator_biasprm[:, 2])
    built.geom_friction[:, 0] *= 0.1
    for field in (built.body_mass, built.body_inertia, built.body_subtreemass):
        field *= 1.2
    built.body_mass[torso] += 5
    built.body_ipos[torso] += [0.03, -0.02, 0.01]
    for name in ("world", "pelvis", "waist_yaw_link", "waist_roll_link", "torso_link"):
        built.body(name).subtreemass += 5

    ends = []
    for simulator in (varied, make_simulator(built, 4, config), make_simulator(model, 4, config)):
        simulator.qpos[:], simulator.targets[:] = torch.tensor(STANDING), torch.tensor(STANDING[7:])
        for _ in range(15):
            simulator.step()
        ends.append(array(simulator.qpos))
    assert np.abs(ends[0] - ends[1]).max() < 1e-4 < 1e-2 < np.abs(ends[0] - ends[2]).max()


def test_a_term_looks_ahead_and_holds_the_last_frame(sim):
    clip, terms = swaying(0, 5), [pe.Term(name="ref_joint_pos", lookahead=frames) for frames in (0, 2, 9)]
    env = pe.TrackingEnv(pe.MotionLib([clip], 50.0), pe.Contract(observations=terms), pe.SimConfig(sim=sim, num_envs=1))
    env.motion_manager.frames.zero_()
    env.reset(torch.ones_like(env.done))
    env.step(torch.zeros_like(env.state.action))
    np.testing.assert_allclose(array(env.observation[0]), clip.qpos[[1, 3, 5], 7:].ravel(), atol=1e-6)
