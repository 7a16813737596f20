"""The command as users run it."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import protomotions_eval as pe
from protomotions_eval.cli import main
from tests.helpers import mixed_clips
from tests.test_policies import export
from tests.test_results import read_rows

SCORE = ["score", "policy.onnx", "--out", "out", "--device", "cpu"]
CLIPS = ["--motions", "clips", "--fps", "50", "--quat-order", "wxyz"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export("policy.onnx", action_mode="reference_residual")
    Path("clips").mkdir()
    for clip in mixed_clips(7):
        np.savetxt(f"clips/{clip.name}.csv", clip.qpos, delimiter=",")


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "protomotions_eval", *arguments], capture_output=True, text=True)


def test_another_process_and_the_python_call_write_the_same_rows(sim):
    finished = command(*SCORE, *CLIPS, "--sim", sim, "--num-envs", "2", "--criteria", "fall,phc")
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "4/7" in finished.stdout
    files = sorted(Path("clips").iterdir(), reverse=True)
    settings = {"fps": 50, "quat_order": "wxyz", "sim": sim, "device": "cpu", "criteria": ["fall", "phc"]}
    pe.score("policy.onnx", files, out="again", num_envs=5, shrink=False, **settings)
    assert Path("out/episodes.csv").read_bytes() == Path("again/episodes.csv").read_bytes()
    origin = json.loads(Path("out/summary.json").read_text())["provenance"]
    assert origin["checkpoint_sha256"] == hashlib.sha256(Path("policy.onnx").read_bytes()).hexdigest()


def test_the_list_of_failed_clips_can_be_scored_again():
    assert main([*SCORE, *CLIPS]) == 0
    failed = [row for row in read_rows(Path("out")) if row["success"] == "0"]
    assert main([*SCORE, "--motions", "out/failed_clips.txt", *CLIPS[2:]]) == 0
    assert read_rows(Path("out")) == failed
    assert len(failed) == 3


def test_flags_override_the_config_file():
    Path("run.yaml").write_text("seed: 1\nmax_steps: 4\ncriteria: [{name: tight, limits: {gt_error: 0.1}}, fall]\n")
    assert main([*SCORE, *CLIPS, "--config", "run.yaml", "--seed", "2", "--set", "stop_at_failure=false"]) == 0
    summary = json.loads(Path("out/summary.json").read_text())
    assert list(summary["rules"]) == ["tight", "fall"]
    assert {"seed": 2, "max_steps": 4, "stop_at_failure": False}.items() <= summary["provenance"]["evaluator"].items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "policy.onnx: it has no embedded clip"),
        (["--motions", "empty"], "empty: this folder has no clips"),
        (["--motions", "nowhere/*.csv"], "no such file"),
        (["--motions", "broken.npz"], "broken.npz: "),
        (["--motions", "clips/sway00.csv"], "sway00.csv: a CSV stores no frame rate; pass --fps"),
        ([*CLIPS, "--criteria", "fal"], "unknown rule 'fal'"),
        ([*CLIPS, "--set", "max_step=3"], "unknown key 'max_step'; did you mean 'max_steps'?"),
        ([*CLIPS, "--set", "room.contact=3"], "room: unknown key 'contact'"),
        ([*CLIPS, "--set", "extra_metrics=speed"], "unknown metric 'speed'"),
        ([*CLIPS, "--config", "broken.npz"], "broken.npz: expected lines"),
        ([*CLIPS, "--config", "evil.yaml"], "evil.yaml: not valid YAML"),
        ([*CLIPS, "--num-envs", "0"], "num_envs"),
        ([*CLIPS, "--num-envs", "many"], "invalid int"),
        ([*CLIPS, "--device", "cuda:99"], "no such GPU"),
        ([*CLIPS, "--out", "policy.onnx"], "cannot write here"),
    ],
)
def test_bad_input_gets_one_line_and_a_failing_status(capfd, arguments, message):
    Path("empty").mkdir()
    Path("broken.npz").write_text("not an archive")
    Path("evil.yaml").write_text("seed: !!python/object/apply:os.mkdir [ran]")
    assert main([*SCORE, *arguments]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert not Path("out/summary.json").exists()
    assert not Path("ran").exists()


@pytest.mark.parametrize("content", ["too wide", "not onnx"])
def test_a_policy_that_cannot_run_gets_one_line_from_a_fresh_process(content):
    export("policy.onnx", width=40) if content == "too wide" else Path("policy.onnx").write_text(content)
    finished = command(*SCORE, *CLIPS)
    (line,) = finished.stderr.splitlines()
    assert finished.returncode == 2
    assert line.startswith("error: policy.onnx: ")


def test_help_does_not_import_torch():
    script = (
        "import sys, protomotions_eval.cli as cli\ntry: cli.main(['score', '--help'])\nfinally: print(*sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "--criteria" in printed
    assert "torch" not in printed


def test_bench_reports_figures_that_agree_with_each_other(capsys):
    assert main(["bench", "policy.onnx", *CLIPS, "--device", "cpu", "--num-envs", "6", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["num_envs"] == 6
    assert found["env_steps_per_second"] * found["step_ms"] == pytest.approx(6000)
    assert found["physics_ratio"] == pytest.approx(found["physics_step_ms"] / found["step_ms"])
    assert 0.5 < found["useful_share"] <= 1


def test_every_public_name_resolves():
    assert all(getattr(pe, name).__name__ == name for name in pe.__all__)
