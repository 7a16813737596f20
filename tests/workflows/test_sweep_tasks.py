"""Sweeps of camera policies, and of policies behind servers."""

import json
import shutil
from pathlib import Path

import pytest

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER
from protomotions_eval.results.media import read_media
from protomotions_eval.workflows.sweep import driver
from protomotions_eval.workflows.sweep.driver import run_sweep
from protomotions_eval.workflows.task import score_task
from tests.support.helpers import mixed_clips
from tests.support.remote_helpers import arena_server, serving
from tests.support.sweep_helpers import InlineWorker, all_rows, stamps, write_checkpoint

pytestmark = pytest.mark.slow

SMALL = {"sim": "mujoco", "episodes": 2, "max_steps": 6, "media": False}
STAND = [0, 0, 0.76, 1, 0, 0, 1, 0, 0] + [0] * 31


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def inline(monkeypatch):
    monkeypatch.setattr(driver, "ProcessWorker", InlineWorker)


def test_the_command_gives_the_rows_and_media_of_task_and_the_reports_intervals(capsys):
    shutil.copy(SHIPPED_TRACKER, "tracker.safetensors")
    command = ["sweep", "expert", "--task", "touch", "--tracker", "tracker.safetensors", "--episodes", "2"]
    command += ["--seeds", "0", "1", "--image-size", "16", "--sim", "mujoco", "--set", "max_steps=2", "--out", "out"]
    assert main(command) == 0
    score_task("touch", "expert", out="alone", seed=1, image_size=16, **SMALL | {"max_steps": 2, "media": True})
    run = Path("out/expert/base_test/seed_1")
    assert all_rows(run) == all_rows("alone") != all_rows("out/expert/base_test/seed_0")
    assert read_media(run) == read_media("alone") != []
    for item in read_media(run):
        assert (run / "media" / item.file).stat().st_size and item.file in (run / "report.html").read_text()
    # Each seed has episodes of its own, so there are four units and not two.
    (ranked,) = json.loads(Path("out/comparison.json").read_text())["modes"]["base_test"]["ranking"]
    assert f"0.0% (0.0% to {ranked['success_interval_95'][1]:.1%})" == "0.0% (0.0% to 60.2%)"
    assert "0.0% (0.0% to 60.2%)" in capsys.readouterr().out


def test_modes_are_added_and_another_tracker_task_or_kind_is_refused(inline):
    Path("sweep.yaml").write_text("task: touch\ncheckpoints: expert")
    run_sweep(config="sweep.yaml", out="out", **SMALL)
    result = run_sweep(config="sweep.yaml", out="out", modes="base_test,execution", **SMALL)
    assert (result.num_kept, result.num_scored, len(set(all_rows("out").values()))) == (1, 1, 2)
    before, other = stamps("out"), write_checkpoint("other.onnx")
    for change, problem in [({"tracker": other}, "tracker is"), ({"task": "navigate"}, "task is navigate for")]:
        with pytest.raises(pe.InputError, match=problem):
            run_sweep(config="sweep.yaml", out="out", **SMALL | change)
    with pytest.raises(pe.InputError, match="for that run"):
        run_sweep(other, mixed_clips(1), out="out", sim="mujoco")
    assert stamps("out") == before


def test_a_server_that_fails_is_an_error_and_one_that_names_no_model_needs_a_label(inline):
    def broken(image, state, seed):
        raise RuntimeError("no weights")

    with arena_server(lambda *_: {"action_chunk": [STAND] * 6}) as (good, _), arena_server(broken) as (bad, _):
        settings = SMALL | {"task": "touch", "episodes": 1, "retries": 1}
        result = run_sweep({"bad": bad, "good": good}, out="out", **settings)
        assert list(all_rows("out")) == ["good/base_test/seed_0"]
        assert "answered 500" in result.errors["bad"]
        assert "LABEL=URL" in run_sweep(good, out="other", **settings).errors[good[7:].replace(":", "-")]


def test_a_url_with_a_secret_is_refused_and_not_stored(capsys):
    assert main(["sweep", "http://me:s3cr3t@127.0.0.1:1", "--task", "touch", "--out", "out"]) == 2
    assert "s3cr3t" not in capsys.readouterr().err
    assert not Path("out/sweep.json").exists()


def test_a_served_tracker_gets_the_rows_of_its_file(inline):
    with serving(write_checkpoint("file.onnx")) as url:
        assert run_sweep({"served": url, "file": "file.onnx"}, mixed_clips(2), out="out", sim="mujoco").errors == {}
    assert all_rows("out/served") == all_rows("out/file")


def test_lerobot_folders_are_found_by_a_pattern(inline):
    pytest.importorskip("lerobot")
    from tests.support.lerobot_writers import save_checkpoint

    for step in ("900", "1000"):
        save_checkpoint(Path("checkpoints", step, "pretrained_model"))
    Path("checkpoints/1100").mkdir()
    result = run_sweep(root="checkpoints", glob="*", task="touch", out="out", **SMALL)
    assert (list(result.success), list(result.errors)) == (["900", "1000", "1100"], ["1100"])
    score_task("touch", "checkpoints/1000", out="alone", **SMALL)
    assert all_rows("out/1000/base_test/seed_0") == all_rows("alone")
