import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import protomotions_eval as pe
from protomotions_eval.evaluator.reweighting import Reweighter
from protomotions_eval.results.result import Verdicts
from protomotions_eval.runtime.kernels import open_device
from tests.support.clip_writers import write_dances
from tests.support.helpers import make_evaluator, mixed_clips, swaying

PROTOMOTIONS = {"uniform_share": 0, "stubborn_share": 1}


def make(count, steps=2, num_envs=1, **settings):
    library = pe.MotionLib([swaying(i, steps, name=f"clip{i:04}") for i in range(count)], 50.0)
    manager = pe.MimicMotionManager(library, num_envs, open_device("cpu"), seed=0)
    return Reweighter(library.clips, manager, pe.ReweightingConfig(**settings)), manager


def verdicts(motion_ids, failed, steps=0):
    motion_ids = np.array(motion_ids, int)
    primary = Verdicts(np.where(np.isin(motion_ids, failed), "fell", ""), np.full(len(motion_ids), steps))
    return SimpleNamespace(motion_ids=motion_ids, primary=primary)


@pytest.mark.parametrize(("failure_discount", "after_failure"), [(0, 1), (0.998, 0.999**200 / 0.998**200)])
def test_protomotions_rule(failure_discount, after_failure):
    reweighter, manager = make(4, failure_discount=failure_discount, **PROTOMOTIONS)
    reweighter.update(verdicts([0, 1, 2], []))
    reweighter.update(verdicts([0, 1, 1], [1]))
    expected = np.array([0.999**400, after_failure, 0.999**200, 1])
    assert reweighter.weights == pytest.approx(expected)
    assert manager.weights == pytest.approx(expected / expected.sum())
    for _ in range(20):
        reweighter.update(verdicts([0], []))
    assert reweighter.weights[0] == 1 / 4


@pytest.mark.parametrize(
    ("settings", "share"), [({}, 0.2), ({"failure_discount": 0.9}, 0.2), (PROTOMOTIONS, 10 / (10 + 0.99))]
)
def test_impossible_clips_cannot_take_over(settings, share):
    reweighter, manager = make(1000, **settings)
    for _ in range(1000):
        reweighter.update(verdicts(range(1000), range(10)))
    assert manager.weights[:10].sum() == pytest.approx(share)
    assert (manager.weights.min() >= 0.1 / 1000) == (settings != PROTOMOTIONS)


@given(st.lists(st.sets(st.integers(0, 7)), max_size=30), st.sampled_from([0, 0.5, 0.999]))
def test_chances_stay_a_distribution_in_which_only_excluded_clips_starve(failures, failure_discount):
    reweighter, manager = make(8, exclude=["clip0007"], failure_discount=failure_discount, stubborn_after=2)
    for failed in failures:
        reweighter.update(verdicts(range(8), list(failed)))
    assert manager.weights.sum() == pytest.approx(1)
    assert manager.weights[:7].min() > 0.02 / 7
    assert manager.weights[7] == 0


def test_exclusions_are_names_patterns_and_a_runs_newest_failures(tmp_path):
    (tmp_path / "failed_motions").mkdir()
    for epoch, name in [(9, "clip0004"), (10, "clip0005")]:
        (tmp_path / f"failed_motions/epoch_{epoch:08}.txt").write_text(name)
    _, manager = make(7, exclude=["clip0000", "*[12]", str(tmp_path)])
    assert np.flatnonzero(manager.weights).tolist() == [3, 4, 6]
    for exclude, message in [("clip99", "no clip is named"), ("*", "leaves no clip"), ("gone.txt", "gone.txt")]:
        with pytest.raises(pe.InputError, match=message):
            make(2, exclude=[exclude])


def test_a_run_without_failures_excludes_nothing(tmp_path):
    (tmp_path / "failed_motions").mkdir()
    (tmp_path / "failed_motions/epoch_00000001.txt").touch()
    assert make(3, exclude=[str(tmp_path)])[1].weights.all()


def test_a_clip_is_excluded_under_its_duplicates_name_also_from_a_trimmed_pack(tmp_path):
    write_dances(tmp_path, 2)
    shutil.copy(tmp_path / "dance1.npz", tmp_path / "held_out.npz")
    library = pe.load_motions(list(pe.pack(tmp_path, tmp_path / "a.motionlib")), trim_end=1)
    manager = pe.MimicMotionManager(library, 1, open_device("cpu"), seed=0)
    Reweighter(library.clips, manager, pe.ReweightingConfig(exclude=["held*"]))
    assert manager.weights.tolist() == [1, 0]


@pytest.mark.parametrize(("time_bins", "share"), [(True, 0.5 + 0.5 * 50 / 320), (False, 50 / 320)])
def test_time_bins_start_episodes_just_before_the_failure(time_bins, share):
    reweighter, manager = make(2, steps=320, num_envs=20_000, time_bins=time_bins)
    reweighter.update(verdicts([0, 1], [1], steps=215))
    manager.sample(torch.ones(20_000, dtype=torch.bool))
    passed, failed = (manager.frames[manager.motion_ids == clip].numpy() for clip in (0, 1))
    assert np.mean(failed // 50 == 3) == pytest.approx(share, abs=0.02)
    assert np.bincount(passed // 50) / len(passed) == pytest.approx([50 / 320] * 6 + [20 / 320], abs=0.02)
    assert manager.frames.max() == 319


def test_an_evaluation_raises_the_chances_of_failed_clips_and_still_scores_excluded_ones():
    agent = make_evaluator("mujoco", mixed_clips(5), 3).agent
    config = pe.EvaluatorConfig(repeats=1, reweighting={"exclude": ["sway03"]})
    assert pe.MimicEvaluator(agent, None, config).evaluate().success_rate == 0.6
    failed, passed, _, excluded, _ = agent.env.motion_manager.weights
    assert failed > 0.25 > passed > excluded == 0
