import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import protomotions_eval as pe
from protomotions_eval.tasks import protocol
from tests.support.helpers import JOINTS, swaying
from tests.support.task_helpers import ORDER


def test_seeds_follow_humanoidarenas_formula():
    task = "Isaac-Move-Open-Door-G129-Dex3-Wholebody"
    assert [protocol.episode_seed(task, 0, 0), protocol.episode_seed(task, 1, 19)] == [1165506222, 1744353105]


def test_a_state_is_the_rotation_since_the_start_and_joints_in_isaacs_order():
    turn = Rotation.from_euler("xyz", [0.0, 0.0, 0.7]) * Rotation.from_euler("x", np.pi / 2)
    qpos = np.r_[1, 2, 0.8, turn.as_quat(scalar_first=True), np.arange(JOINTS)]
    qvel = np.r_[np.zeros(6), 100 + np.arange(JOINTS)]
    state = protocol.encode_states(pe.g1(), qpos, qvel, start_heading=protocol.heading_of(qpos))
    np.testing.assert_allclose(state, [1, 0, 0, 0, 0, 1, *ORDER, *np.add(ORDER, 100)], atol=1e-6)
    names = protocol.state_names(pe.g1())
    assert (len(names), names[7], names[37]) == (
        64,
        "state.dof_pos.right_hip_pitch_joint",
        "state.dof_vel.waist_yaw_joint",
    )


def test_an_action_moves_the_root_in_its_own_frame():
    facing_y = [0, -2, 2, 0.1, 0, 0]  # Neither of unit length nor at right angles, as a network's output is not.
    actions = np.tile(np.r_[0.01, 0.002, 0.8, facing_y, ORDER, 1, 0], (3, 1))
    qpos = protocol.decode_actions(pe.g1(), actions, previous=np.array([5, 0, 0.8]))
    np.testing.assert_allclose(qpos[-1], [4.994, 0.03, 0.8, 0.5**0.5, 0, 0, 0.5**0.5, *range(JOINTS)], atol=1e-6)
    assert len(protocol.action_names(pe.g1())) == actions.shape[1] == 40


@given(st.integers(0, 1000), st.integers(1, 29), st.floats(-1, 1))
def test_a_motion_survives_the_trip_through_chunks(seed, cut, rise):
    robot, qpos = pe.g1(), swaying(seed, 30, rise=rise).qpos
    qpos[:, :2] -= qpos[0, :2]
    first = protocol.decode_actions(robot, protocol.encode_actions(robot, qpos[:cut]))
    rest = protocol.decode_actions(robot, protocol.encode_actions(robot, qpos[cut:], qpos[cut - 1]), first[-1])
    qpos[:, 3:7] *= np.sign(qpos[:, 3:4])
    np.testing.assert_allclose(np.vstack([first, rest]), qpos, atol=1e-5)


def test_any_rotation_is_decoded():
    turns = Rotation.concatenate([Rotation.random(500, 0), Rotation.create_group("O")])
    actions = np.zeros((len(turns), 40))
    actions[:, 3:9] = turns.as_matrix()[:, :, :2].reshape(-1, 6)
    quats = protocol.decode_actions(pe.g1(), actions)[:, 3:7]
    np.testing.assert_allclose(np.abs((quats * turns.as_quat(scalar_first=True)).sum(axis=1)), 1, atol=1e-6)


def test_six_zeros_are_no_rotation():
    with pytest.raises(ValueError, match="no rotation"):
        protocol.decode_actions(pe.g1(), np.zeros((1, 40)))
