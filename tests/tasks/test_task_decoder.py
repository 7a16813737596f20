"""`latent64` actions, against a loop of MuJoCo and onnxruntime that follows SONIC's layout."""

import json

import mujoco
import numpy as np
import onnxruntime
import pytest
from scipy.spatial.transform import Rotation

import protomotions_eval as pe
from tests.support.decoders import CONSTANTS, STEPS, TOKENS, WEIGHTS, Tokens, write_decoder
from tests.support.task_helpers import ORDER, START, episodes_of, standing


def independent_rollout(path):
    session, model = onnxruntime.InferenceSession(path), pe.g1().with_gains(CONSTANTS["kp"], CONSTANTS["kd"])
    data, action, poses = mujoco.MjData(model), np.zeros(29), []
    data.qpos[:] = START
    histories = [np.zeros((10, size)) for size in (3, 29, 29, 29)] + [np.tile([0.0, 0, -1], (10, 1))]
    for token in TOKENS[:STEPS, :64]:
        poses.append(data.qpos.copy())
        gravity = Rotation.from_quat(data.qpos[3:7], scalar_first=True).apply([0, 0, -1], inverse=True)
        angles = data.qpos[7:] - CONSTANTS["default_angles"]
        now = data.qvel[3:6], angles[ORDER], data.qvel[6:][ORDER], action, gravity
        histories = [np.vstack([history[1:], newest]) for history, newest in zip(histories, now, strict=True)]
        observation = np.concatenate([token, *map(np.ravel, histories)], dtype=np.float32)
        action = session.run(None, {"obs_dict": observation[None]})[0][0]
        data.ctrl[:] = CONSTANTS["default_angles"] + CONSTANTS["action_scale"] * action[np.argsort(ORDER)]
        mujoco.mj_step(model, data, 4)
    return np.array(poses)


@pytest.mark.parametrize("width", [64, 66])
def test_tokens_go_through_the_decoder_in_sonics_layout(tmp_path, sim, width):
    decoder = write_decoder(tmp_path / "decoder.onnx")
    result, episodes = episodes_of("touch", Tokens(width), decoder=decoder, episodes=2, max_steps=STEPS, sim=sim)
    expected = independent_rollout(decoder)
    assert np.abs(expected[-1] - START).max() > 0.05
    np.testing.assert_allclose(episodes[1].qpos, expected, atol=1e-3)
    assert np.array_equal(episodes[1].actions, TOKENS[:STEPS, :width])
    metrics = result.summary()["metrics"]
    assert result.provenance["task"]["action_format"] == "latent64"
    assert metrics["joint_error"]["mean"] is None
    assert min(metrics[name]["mean"] for name in ("goal_distance", "action_delta_mean")) > 0


def test_a_contract_gives_what_a_decoders_metadata_lacks(tmp_path):
    bare = write_decoder(tmp_path / "bare.onnx", {})
    with pytest.raises(pe.InputError, match=r"bare\.onnx.*--contract.*default_joint_pos"):
        episodes_of("touch", Tokens(64), decoder=bare)
    keys = ("default_joint_pos", "action_scale", "stiffness", "damping")
    settings = {key: values[ORDER].tolist() for key, values in zip(keys, CONSTANTS.values(), strict=True)}
    (contract := tmp_path / "sonic.yaml").write_text(json.dumps(settings))
    _, (episode,) = episodes_of("touch", Tokens(64), decoder=bare, contract=contract, episodes=1, max_steps=STEPS)
    np.testing.assert_allclose(episode.qpos, independent_rollout(bare), atol=1e-3)


def test_a_decoder_or_an_action_of_another_size_is_refused(tmp_path):
    with pytest.raises(pe.InputError, match="64 or 66"):
        episodes_of("touch", standing(), decoder=write_decoder(tmp_path / "decoder.onnx"), episodes=1)
    with pytest.raises(pe.InputError, match=r"narrow\.onnx.*994"):
        episodes_of("touch", Tokens(64), decoder=write_decoder(tmp_path / "narrow.onnx", weights=WEIGHTS[:990]))
    with pytest.raises(pe.InputError, match="kp is not a JSON list of 29"):
        episodes_of("touch", Tokens(64), decoder=write_decoder(tmp_path / "short.onnx", {"kp": np.ones(3)}))
