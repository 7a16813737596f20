import json
import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

import protomotions_eval as pe
from protomotions_eval.results.statistics import wilson_interval
from tests.support.helpers import mixed_clips, mlp_policy, swaying
from tests.support.result_writers import read_rows


@given(st.integers(1, 10_000), st.floats(0, 1))
def test_the_interval_is_scipys_wilson_interval(samples, share):
    successes = round(share * samples)
    expected = binomtest(successes, samples).proportion_ci(method="wilson")
    assert wilson_interval(successes / samples, samples) == pytest.approx(list(expected), abs=1e-12)


@pytest.mark.slow
def test_the_summary_follows_from_the_rows(tmp_path):
    clips = mixed_clips()
    pe.score(mlp_policy(), [*clips, replace(clips[1], name="twin")], out=tmp_path, sim="mujoco", repeats=2, seed=7)
    rows, summary = read_rows(tmp_path), json.loads((tmp_path / "summary.json").read_text())
    errors, steps, success = (np.array([float(row[key]) for row in rows]) for key in ("gt_error", "steps", "success"))

    assert (summary["format_version"], summary["num_evaluated"], summary["num_clips"]) == (2, 20, 10)
    assert summary["success_rate"] == success.mean() == 0.6
    assert summary["other_clips_interval_95"] == pytest.approx(list(binomtest(6, 10).proportion_ci()))
    (low, high), by_episode = summary["success_interval_95"], binomtest(12, 20).proportion_ci()
    assert by_episode.low < low < 0.6 < high < by_episode.high + 1e-9
    assert summary["duplicates"] == {"sway01": ["twin"]}
    metric = summary["metrics"]["gt_error"]
    assert metric["mean"] == pytest.approx(errors.mean())
    assert metric["pooled"] == pytest.approx(np.average(errors, weights=steps))
    assert metric["pooled_success"] == pytest.approx(np.average(errors, weights=steps * success))
    origin = summary["provenance"]
    expected = {"engine": "mujoco", "rule": "tracking", "seed": 7, "num_envs": 20, "num_workers": 1}
    assert expected.items() <= origin.items()
    assert origin["evaluator"]["criteria"][0]["limits"] == {"anchor_height_error": 0.25, "aligned_body_pos": 0.5}
    assert origin["library_sha256"] == pe.MotionLib(clips[::-1], 50.0).digest != pe.MotionLib(clips[1:], 50.0).digest


def test_the_checkpoint_hash_follows_the_weights():
    policy = mlp_policy()
    assert policy.digest() == mlp_policy().digest()
    policy.module[0].bias.data[0] += 1e-6
    assert policy.digest() != mlp_policy().digest()


def test_a_name_like_a_formula_stays_text(tmp_path):
    pe.score(mlp_policy(), [swaying(0, 3, name='=HYPERLINK("x",1)')], out=tmp_path, sim="mujoco")
    assert read_rows(tmp_path)[0]["clip"] == '\'=HYPERLINK("x",1)'


def test_a_failed_write_leaves_the_earlier_result(tmp_path, monkeypatch):
    pe.score(mlp_policy(), [swaying(0, 3)], out=tmp_path, sim="mujoco")
    earlier = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    syncs = iter([None, None])

    def fail_on_the_last_file(_):
        if next(syncs, "full") == "full":
            raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail_on_the_last_file)
    with pytest.raises(OSError, match="No space"):
        pe.score(mlp_policy(), [swaying(1, 3)], out=tmp_path, sim="mujoco")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == earlier


@pytest.mark.slow
def test_rollouts_are_saved_as_a_library_of_what_the_robots_did(tmp_path, sim):
    clips, file = mixed_clips(5), tmp_path / "rollouts.motionlib"
    result = pe.score(mlp_policy(), clips, sim=sim, num_envs=3, repeats=2, save_rollouts=file)
    saved, columns = pe.load_motions(file), result.episodes.columns()
    assert [clip.name for clip in saved.clips] == [clip.name for clip in clips]
    for i, clip in enumerate(clips):
        steps, played = columns["steps"][2 * i], saved.clip(i).qpos
        assert len(played) == 1 + steps + (not columns["success"][2 * i])
        assert np.abs(played[1 : steps + 1, 7:] - clip.qpos[1 : steps + 1, 7:]).mean() == pytest.approx(
            columns["joint_error"][2 * i], rel=1e-4
        )


def test_rollouts_that_are_the_same_are_scored_once(tmp_path):
    clips, file = [swaying(0, 8, name="short"), swaying(0, 12, name="long")], tmp_path / "rollouts.motionlib"
    pe.score(mlp_policy(), clips, max_steps=4, save_rollouts=file)
    pe.score(mlp_policy(), file, out=tmp_path)
    assert pe.load_result(tmp_path).summary["duplicates"] == {"long": ["short"]}
