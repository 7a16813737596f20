import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.reporting import checkpoints
from protomotions_eval.reporting.compare import compare
from protomotions_eval.reporting.ranking import paired, rank
from protomotions_eval.reporting.report import write_sweep_report
from protomotions_eval.results.stored import StoredResult
from tests.support.helpers import mixed_clips, mlp_policy
from tests.support.result_writers import RELEASED, made_up, saved, saved_sweep

GOOD, SLIPPED, BAD = (np.arange(40) < count for count in (36, 34, 20))


def nominal(*folders, **options):
    return compare(folders, **options).summary["modes"]["nominal"]


@pytest.mark.slow
def test_a_checkpoint_against_itself_differs_by_nothing(tmp_path):
    clips = mixed_clips(6)
    renamed = [replace(clip, name=f"other{9 - i}") for i, clip in enumerate(clips)]
    for name, motions, num_envs in (("a", clips, 2), ("b", renamed, 7)):
        settings = {"mode": "execution", "repeats": 3, "num_envs": num_envs}
        pe.score(mlp_policy(), motions, out=tmp_path / name, sim="mujoco", **settings)
    comparison = compare([tmp_path / "a", tmp_path / "b"], margin=0, max_lost=0)
    mode = comparison.summary["modes"]["execution"]
    (pair,) = mode["pairs"]
    assert 0 < mode["ranking"][0]["success_rate"] < 1
    assert [entry["rank"] for entry in mode["ranking"]] == [1, 1]
    assert (pair["difference"], pair["verdict"], pair["gained"], pair["lost"]) == (0, "same", [], [])
    assert pair["interval"][0] == -pair["interval"][1] < 0
    assert comparison.regressions == []


def test_clips_pair_by_content_whatever_their_names(tmp_path):
    old = saved(tmp_path / "old", [1, 1, 0, 0], names=list("abcd"))
    new = saved(tmp_path / "new", [0, 1, 1, 0], names=list("abcd"), contents=[3, 2, 1, 0])
    (pair,) = nominal(old, new)["pairs"]
    assert (pair["label"], pair["against"], pair["gained"], pair["lost"]) == ("new", "old", ["c"], ["a"])


def test_a_sweep_is_ranked_in_each_mode_with_seeds_pooled_within_clips(tmp_path):
    sweep = saved_sweep(tmp_path, {"bad": BAD, "good": GOOD, "slipped": SLIPPED})
    comparison = compare(sweep)
    summary, mode = comparison.summary, comparison.summary["modes"]["nominal"]
    assert (list(summary["modes"]), summary["comparisons"], summary["baseline"]) == (["nominal", "execution"], 6, "bad")
    assert [(it["rank"], it["label"]) for it in mode["ranking"]] == [(1, "good"), (2, "slipped"), (3, "bad")]
    assert (mode["num_clips"], mode["num_episodes"], mode["seeds"]) == (40, 80, [0, 1])
    exact = binomtest(36, 40).proportion_ci()  # The second seed's episodes are copies of the first's.
    assert mode["ranking"][0]["success_interval_95"] == pytest.approx(list(exact))
    against_best = [paired(mode, label, "good") for label in ("slipped", "bad")]
    assert [(it["difference"], it["verdict"], it["num_lost"]) for it in against_best] == [
        (-0.05, "unclear", 2),
        (-0.4, "worse", 16),
    ]
    assert set(comparison.clips["execution"].rates["good"]) == {0, 0.5, 1}
    (friction,) = summary["modes"]["execution"]["ranking"][0]["sensitivity"]["factors"]
    assert friction["effects"][0]["change"] > 0.5

    # The same from the checkpoints' folders, from one mode's, and from single results.
    assert compare([sweep / label for label in ("bad", "good", "slipped")]).summary == summary
    assert nominal(sweep / "bad/nominal", sweep / "good/nominal")["pairs"][0]["label"] == "good/nominal"
    assert nominal(sweep / "bad/nominal/seed_0", sweep / "good/nominal/seed_0")["num_episodes"] == 40


@pytest.mark.slow
def test_among_equal_checkpoints_a_winner_is_seldom_declared(monkeypatch):
    """The control compares each with the best alone, which is not corrected for the other pairs."""
    rng, runs, template = np.random.default_rng(0), {}, StoredResult.of(made_up([1] * 200))
    monkeypatch.setattr(checkpoints, "load_result", lambda folder, metrics: runs[folder])
    field = [checkpoints.Checkpoint(label, [label]) for label in "abcdefgh"]
    corrected, alone = [], []
    for _ in range(100):
        chances = rng.beta(2, 1, 200)
        for it in field:
            runs[it.label] = replace(template, columns=template.columns | {"success": rng.random(200) < chances})
        mode = rank(field).summary["modes"]["nominal"]
        ends = [it for it in field if it.label in (mode["ranking"][0]["label"], mode["ranking"][-1]["label"])]
        assert len(mode["pairs"]) == 28
        corrected.append(any(pair["verdict"] != "unclear" for pair in mode["pairs"]))
        alone.append(rank(ends).summary["modes"]["nominal"]["pairs"][0]["verdict"] != "unclear")
    assert np.mean(corrected) <= 0.05 < 0.25 < np.mean(alone)


def test_of_many_checkpoints_each_is_set_against_the_best_and_the_baseline(tmp_path):
    folders = [saved(tmp_path / f"model_{count}", np.arange(20) < count) for count in range(14)]
    summary = compare(folders, out=tmp_path / "out", baseline="model_3").summary
    mode = summary["modes"]["nominal"]
    assert (summary["comparisons"], len(mode["pairs"])) == (91, 25)
    assert [paired(mode, f"model_{i}", "model_13")["num_lost"] for i in range(13)] == list(range(13, 0, -1))


TIGHT = {"criteria": [{"name": "protomotions-g1", "limits": {"gt_error": 0.1}}]}
TOUCH = {"name": "touch", "tracker_sha256": "ours", "blind": False}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"contents": [0, 7]}, "1 only in a, such as 'clip000001', and 1 only in b"),
        ({"success": [1]}, "clips differ in content: 1 only in a"),
        ({"success": [[1, 1], [0, 0]]}, "repeats is 1 for a and 2 for b"),
        ({"mode": "execution"}, "mode is nominal for a and execution for b"),
        ({"seed": 3}, r"seeds is \[0\] for a and \[3\] for b"),
        ({"evaluator": TIGHT}, "limits is .*gt_error"),
        ({"evaluator": {"max_steps": 600}}, "max_steps is unset for a and 600 for b"),
        ({"evaluator": {"start_lift": 0.05}}, "start_lift"),
        ({"robot": {"model": "h1.xml"}}, "robot.model is g1.xml for a and h1.xml for b"),
        ({"contract": {"control_fps": 30.0}}, "control_fps"),
        ({"engine": "warp"}, "engine is mujoco for a and warp for b.*--allow engine"),
        ({"task": TOUCH}, "task is unset for a and touch for b"),
    ],
)
def test_runs_that_met_other_things_are_refused(tmp_path, other, message):
    folders = saved(tmp_path / "a", [1, 0]), saved(tmp_path / "b", **{"success": [1, 0]} | other)
    with pytest.raises(pe.InputError, match=message):
        compare(folders, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_robot_whose_file_has_another_name_is_the_same(tmp_path):
    robots = {"a": ("g1.xml", "0"), "b": ("copy.xml", "0"), "c": ("g1.xml", "1")}
    a, b, c = (
        saved(tmp_path / it, GOOD, robot={"model": file, "model_sha256": sha}) for it, (file, sha) in robots.items()
    )
    assert nominal(a, b)["pairs"][0]["verdict"] == "same"
    with pytest.raises(pe.InputError, match=r"robot\.model_sha256"):
        compare([a, c])


def test_episodes_that_only_repeat_each_other_narrow_no_interval(tmp_path):
    def findings(name, repeats, seeds):
        for label, success in (("good", GOOD), ("slipped", SLIPPED)):
            for seed in seeds:
                saved(tmp_path / name / label / f"seed_{seed}", np.tile(success[:, None], repeats), seed=seed)
        mode = nominal(tmp_path / name / "good", tmp_path / name / "slipped")
        return mode["pairs"], [(it["success_interval_95"], it["sensitivity"]["factors"]) for it in mode["ranking"]]

    assert findings("many", 20, range(3)) == findings("once", 1, [0])


def test_modes_of_one_name_must_have_the_same_ranges(tmp_path):
    for name, low in (("a", 0.3), ("b", 0.4)):
        saved(tmp_path / name, [1], evaluator={"mode": {"name": "ice", "friction": [low, 1]}})
    with pytest.raises(pe.InputError, match=r"mode\.friction is \[0\.3, 1\] for a"):
        compare([tmp_path / "a", tmp_path / "b"])


def test_camera_policies_may_differ_in_what_they_see_but_not_in_their_tracker(tmp_path):
    others = {"seeing": {}, "blind": {"blind": True}, "moved": {"tracker_sha256": "theirs"}}
    seeing, blind, moved = (saved(tmp_path / name, GOOD, task=TOUCH | own) for name, own in others.items())
    assert nominal(seeing, blind)["pairs"]
    with pytest.raises(pe.InputError, match="--allow tracker"):
        compare([seeing, moved])
    allowed = compare([seeing, moved], allow=["tracker"]).summary["allowed_differences"]
    assert allowed == ["tracker is ours for seeing and theirs for moved"]


def test_a_result_of_the_first_release_is_compared_with_todays(tmp_path):
    inputs = RELEASED.parent / "last.safetensors", RELEASED.parent / "clips.motionlib"
    pe.score(*inputs, out=tmp_path, sim="mujoco", repeats=1)
    with pytest.raises(pe.InputError, match="pass one that both have with --rule"):
        nominal(RELEASED, tmp_path)
    assert nominal(RELEASED, tmp_path, rule="protomotions-g1")["pairs"][0]["verdict"] == "same"


def test_another_rule_can_be_chosen(tmp_path):
    result = made_up(BAD)
    expected = result.summary()["rules"]["fall"]["success_rate"]
    assert nominal(saved(tmp_path, BAD), rule="fall")["ranking"][0]["success_rate"] == expected > result.success_rate
    with pytest.raises(pe.InputError, match="no rule 'phc'; choose from protomotions-g1, fall"):
        compare(tmp_path, rule="phc")


def test_a_checkpoints_folder_must_hold_one_checkpoint_under_one_protocol(tmp_path):
    sweep = saved_sweep(tmp_path, {"a": GOOD, "b": GOOD}, modes=["nominal"])
    shutil.copytree(sweep / "a/nominal/seed_1", sweep / "b/nominal/seed_1", dirs_exist_ok=True)
    saved(sweep / "a/nominal/seed_1", GOOD, seed=1, checkpoint_sha256="a", engine="warp")
    for label, message in (("a", "engine is mujoco"), ("b", "different checkpoints")):
        with pytest.raises(pe.InputError, match=message):
            compare(sweep / label)


@pytest.mark.slow
def test_a_sweeps_report_lists_what_cannot_be_ranked_and_a_gate_does_not_pass_it(tmp_path):
    sweep = saved_sweep(tmp_path, {"a": GOOD, "b": BAD, "cut": GOOD, "torn": GOOD}, errors={"broken": "no weights"})
    plan = {"labels": dict.fromkeys(["b", "a", "cut", "torn", "waiting"], ""), "modes": ["nominal"], "seeds": [0, 1]}
    (sweep / "sweep.json").write_text(json.dumps(json.loads((sweep / "sweep.json").read_text()) | plan))
    shutil.rmtree(sweep / "cut/nominal/seed_1")
    with pytest.raises(pe.InputError, match=r"(?s)a gate needs every.*broken: no weights"):
        compare(sweep, margin=0)

    (sweep / "torn/execution/seed_0/episodes.csv").write_text("")
    assert write_sweep_report(sweep) == sweep / "report.html"
    summary = json.loads((sweep / "comparison.json").read_text())
    assert (list(summary["checkpoints"]), list(summary["modes"])) == (["b", "a"], ["nominal", "execution"])
    assert summary["errors"].keys() == {"broken", "cut", "torn", "waiting"}
    assert "nominal/seed_1" in summary["errors"]["cut"]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("good bad", 0),
        ("good bad --gate", 3),
        ("bad good --gate", 0),
        ("bad good --gate --baseline good", 3),
        ("good slipped --gate", 0),
        ("good slipped --max-lost 1", 3),
        ("good slipped --max-lost 2", 0),
        ("good bad --margin 0.1", 3),
        ("good bad --margin 0.3", 0),
        ("good bad --margin 2", 2),
        ("good --gate", 2),
        ("good nowhere", 2),
        ("good bad --baseline nobody", 2),
        ("good bad --allow seeds", 2),
        ("good bad --out good", 2),
    ],
)
def test_the_exit_status_tells_a_regression_from_bad_input(tmp_path, monkeypatch, capsys, arguments, status):
    monkeypatch.chdir(tmp_path)
    for name, success in (("good", GOOD), ("slipped", SLIPPED), ("bad", BAD)):
        saved(tmp_path / name, success)
    with pytest.raises(SystemExit) as ended:
        sys.exit(main(["compare", *arguments.split()]))
    assert ended.value.code == status
    printed = capsys.readouterr().out
    assert ("Regression:" in printed) == (status == 3)
    assert ("too few episodes" in printed) == (arguments in ("good slipped --gate", "good bad --margin 0.3"))
    assert (tmp_path / "comparison/report.html").exists() == (status != 2)
    assert status == 2 or json.loads((tmp_path / "comparison/comparison.json").read_text())["format_version"] == 2


@pytest.mark.slow
def test_the_command_needs_no_torch_and_prints_names_as_text(tmp_path):
    for name, success in (("[red]a", [1, 0]), ("b", [0, 1])):
        saved(tmp_path / name, success, names=["\x1b[2Jx", "y\udcff"])
    program = "import sys; from protomotions_eval.cli import main; main(); assert 'torch' not in sys.modules"
    shown = subprocess.check_output([sys.executable, "-c", program, "compare", "[red]a", "b"], cwd=tmp_path, text=True)
    assert r"against [red]a, b gained 1 (y\udcff) and lost 1 (\x1b[2Jx)" in shown


@pytest.mark.parametrize("part", ["", "good", "good/nominal"])
def test_a_sweep_given_for_one_result_gets_one_of_its_runs_suggested(tmp_path, part):
    sweep = saved_sweep(tmp_path, {"good": GOOD}, modes=["nominal"], seeds=[0])
    with pytest.raises(pe.InputError, match=r"one run of the sweep, such as .*/good/nominal/seed_0$"):
        pe.load_result(sweep / part)


def test_seeds_of_one_checkpoint_must_share_their_settings(tmp_path):
    saved(tmp_path / "seed_0", [1, 0])
    saved(tmp_path / "seed_1", [1, 0], seed=1, engine="warp")
    with pytest.raises(pe.InputError, match=r"engine is mujoco for .*seed_0 and warp for .*seed_1"):
        compare(tmp_path)
