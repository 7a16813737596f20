"""Real trackers on real clips, against an independent single-robot loop (MuJoCo and onnxruntime)."""

import csv
from pathlib import Path

import numpy as np
import pytest

import protomotions_eval as pe

ERRORS = {"global_pos_error": "global_m", "local_pos_error": "root_rel_m", "joint_error": "joint_rad"}


def reference(data, policy):
    with (data / "reference-rollouts.tsv").open() as file:
        return {Path(row["clip"]).stem: row for row in csv.DictReader(file, delimiter="\t") if row["policy"] == policy}


def assert_matches(result, expected):
    """The dynamics are chaotic; these are the tolerances that come with the reference."""
    found, few = result.episodes.columns(), len(expected) <= 10

    def column(name):
        return np.array([float(row[name]) for row in expected])

    # The reference drops a clip's last frame where it falls exactly on a control step.
    assert set(found["steps_total"] - column("steps")) <= {0, 1}
    finished = column("survived") == column("steps")
    assert abs(found["success"].sum() - finished.sum()) <= (1 if few else 4)
    assert abs(found["success/beyondmimic"].sum() - (column("strict") == column("steps")).sum()) <= (1 if few else 4)
    both = found["success"] & finished
    tolerances = (
        {"joint_error": 0.05} if few else {"joint_error": 0.02, "global_pos_error": 0.12, "local_pos_error": 0.12}
    )
    for name, tolerance in tolerances.items():
        assert found[name][both].mean() == pytest.approx(column(ERRORS[name])[both].mean(), rel=tolerance)


def score_against(data, name, policy, *motions, **settings):
    result = pe.score(policy, *motions, criteria="fall,beyondmimic", **settings)
    rows = reference(data, name)
    assert_matches(result, [rows[clip.name] for clip in result.episodes.clips])
    return result


@pytest.mark.slow
def test_wbc_on_g1_moves(data, sim):
    result = score_against(data, "wbc", data / "wbc/policy.onnx", data / "g1-moves/csv", fps=60, sim=sim)
    assert result.num_evaluated == 59


def test_wbc_on_kimodo_clips_whose_quaternions_are_wxyz(data):
    score_against(data, "wbc", data / "wbc/policy.onnx", data / "protomotions/kimodo_csv", fps=30, sim="mujoco")


def test_a_slightly_wrong_contract_misses_the_reference(data):
    policy = pe.load_policy(data / "wbc/policy.onnx")
    policy.contract = policy.contract.with_changes(default_joint_pos=0.0)
    with pytest.raises(AssertionError):
        score_against(data, "wbc", policy, data / "protomotions/kimodo_csv", fps=30, sim="mujoco")


@pytest.mark.slow
def test_b_fence1_on_its_embedded_clip(data, sim):
    result = pe.score(data / "g1-moves/policy/B_Fence1.onnx", criteria="fall,beyondmimic", sim=sim)
    expected, found = next(iter(reference(data, "B_Fence1").values())), result.episodes.columns()
    assert_matches(result, [expected])
    assert found["steps"] == 1618
    for ours, theirs in ERRORS.items():
        assert found[ours] == pytest.approx(float(expected[theirs]), rel=0.12)
