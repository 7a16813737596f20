"""Real trackers on real clips, against an independent single-robot loop (MuJoCo and onnxruntime)."""

import pytest

import protomotions_eval as pe
from tests.support.reference_rollouts import ERRORS, assert_matches, reference, score_against

TWIST2 = "twist2/policy/twist2_1017_20k.onnx"


@pytest.mark.slow
def test_wbc_on_g1_moves(data, sim):
    result = score_against(data, "wbc", data / "wbc/policy.onnx", data / "g1-moves/csv", fps=60, sim=sim)
    assert result.num_evaluated == 59


@pytest.mark.slow
def test_twist2_on_g1_moves(data, sim):
    policy = pe.load_policy(data / TWIST2, "twist2")
    assert score_against(data, "twist2_20k", policy, data / "g1-moves/csv", fps=60, sim=sim).num_evaluated == 59


@pytest.mark.parametrize(("clips", "fps"), [("protomotions/kimodo_csv", 30), ("twist2/pkl", None)])
@pytest.mark.parametrize(
    ("name", "file", "contract"), [("wbc", "wbc/policy.onnx", None), ("twist2_20k", TWIST2, "twist2")]
)
def test_the_general_trackers_on_the_small_sets(data, name, file, contract, clips, fps):
    score_against(data, name, data / file, data / clips, contract=contract, fps=fps, sim="mujoco")


def test_twist2_with_its_history_in_another_order_misses_the_reference(data):
    history, *rest = pe.load_contract("twist2").observations
    wrong = [history.model_copy(update={"history_order": "oldest_first"}), *rest]
    policy = pe.load_policy(data / TWIST2, pe.load_contract("twist2").with_changes(observations=wrong))
    with pytest.raises(AssertionError):
        score_against(data, "twist2_20k", policy, data / "protomotions/kimodo_csv", fps=30, sim="mujoco")


def test_a_slightly_wrong_contract_misses_the_reference(data):
    policy = pe.load_policy(data / "wbc/policy.onnx")
    policy.contract = policy.contract.with_changes(default_joint_pos=0.0)
    with pytest.raises(AssertionError):
        score_against(data, "wbc", policy, data / "protomotions/kimodo_csv", fps=30, sim="mujoco")


@pytest.mark.slow
def test_b_fence1_on_its_embedded_clip(data, sim):
    result = pe.score(data / "g1-moves/policy/B_Fence1.onnx", criteria="fall,beyondmimic", repeats=1, sim=sim)
    expected, found = next(iter(reference(data, "B_Fence1").values())), result.episodes.columns()
    assert_matches(result, [expected])
    assert found["steps"] == 1618
    for ours, theirs in ERRORS.items():
        assert found[ours] == pytest.approx(float(expected[theirs]), rel=0.12)
