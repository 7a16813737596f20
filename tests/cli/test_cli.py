"""The command as users run it."""

import argparse
import hashlib
import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import protomotions_eval as pe
from protomotions_eval.cli import main
from tests.support.helpers import mixed_clips
from tests.support.policy_exports import export
from tests.support.result_writers import read_rows
from tests.support.training import SMALL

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


@pytest.mark.slow
def test_another_process_and_the_python_call_write_the_same_rows(sim):
    finished = command(*SCORE, *CLIPS, "--sim", sim, "--num-envs", "2", "--criteria", "fall,phc")
    assert (finished.returncode, finished.stderr) == (0, "")
    assert "20/35" in finished.stdout
    files = sorted(Path("clips").iterdir(), reverse=True)
    settings = {"fps": 50, "quat_order": "wxyz", "sim": sim, "device": "cpu", "criteria": ["fall", "phc"]}
    pe.score("policy.onnx", files, out="again", num_envs=5, shrink=False, **settings)
    assert Path("out/episodes.csv").read_bytes() == Path("again/episodes.csv").read_bytes()
    origin = json.loads(Path("out/summary.json").read_text())["provenance"]
    assert origin["checkpoint_sha256"] == hashlib.sha256(Path("policy.onnx").read_bytes()).hexdigest()


@pytest.mark.slow
def test_the_list_of_failed_clips_can_be_scored_again():
    assert main([*SCORE, *CLIPS, "--repeats", "1"]) == 0
    failed = [row for row in read_rows(Path("out")) if row["success"] == "0"]
    again = [*SCORE, "--motions", "out/failed_clips.txt", *CLIPS[2:], "--repeats", "1"]
    assert main(again) == 2  # It would replace its own input.
    assert main([*again, "--out", "again"]) == 0
    assert read_rows(Path("again")) == failed
    assert len(failed) == 3


@pytest.mark.slow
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
@pytest.mark.slow
def test_a_policy_that_cannot_run_gets_one_line_from_a_fresh_process(content):
    export("policy.onnx", width=40) if content == "too wide" else Path("policy.onnx").write_text(content)
    finished = command(*SCORE, *CLIPS)
    (line,) = finished.stderr.splitlines()
    assert finished.returncode == 2
    assert line.startswith("error: policy.onnx: ")


@pytest.mark.slow
def test_help_does_not_import_torch():
    script = "import sys, protomotions_eval.cli as cli\ntry: cli.main(['--help'])\nfinally: print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "sim2sim" in printed
    assert not {"torch", "pydantic"} & set(printed)


def test_no_commands_help_imports_a_slow_library():
    script = """
import contextlib, sys, protomotions_eval.cli as cli
for command in cli._COMMANDS:
    with contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
print(*sys.modules, file=sys.stderr)
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert {"--trim-start", "--lookahead", "--port", "--retries"} <= set(finished.stdout.split())
    assert {"pydantic", "torch", "numpy", "mujoco", "warp", "httpx"} & set(finished.stderr.split()) == {"pydantic"}


@pytest.mark.parametrize(
    "words", ["score", "sweep", "task", "train", "serve", "replay", "pack", "record task", "record tracker"]
)
def test_every_flag_has_help(capsys, monkeypatch, words):
    def check(parser):
        assert [action.option_strings for action in parser._actions if not (action.help or "").strip()] == []
        print(parser.format_help())

    monkeypatch.setattr(argparse.ArgumentParser, "print_help", check)
    with pytest.raises(SystemExit, match="0"):
        main([*words.split(), "--help"])
    assert "None:" not in capsys.readouterr().out


@pytest.mark.slow
def test_bench_reports_figures_that_agree_with_each_other(capsys):
    assert main(["bench", "policy.onnx", *CLIPS, "--device", "cpu", "--num-envs", "6", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["num_envs"] == 6
    assert found["env_steps_per_second"] * found["step_ms"] == pytest.approx(6000)
    assert found["physics_ratio"] == pytest.approx(found["physics_step_ms"] / found["step_ms"])
    assert 0.5 < found["useful_share"] <= 1


@pytest.mark.slow
def test_every_public_name_resolves():
    assert all(getattr(pe, name).__name__ == name for name in pe.__all__)


@pytest.mark.slow
def test_every_path_may_start_at_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("run.yaml").write_text("fps: 50\nquat_order: wxyz\nsim: mujoco\nmax_steps: 2\nonly: ~/some.txt")
    Path("some.txt").write_text("clips/sway00.csv\nclips/sway01.csv")
    Path("train.yaml").write_text(json.dumps(SMALL | {"motions": "~/rollouts.motionlib", "sim": "mujoco", "epochs": 1}))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")

    inputs = {"policy": "~/policy.onnx", "motions": "~/clips", "config": "~/run.yaml"}
    result = pe.score(**inputs, out="~/a", save_rollouts="~/rollouts.motionlib")
    pe.save_result(result, "~/b")
    assert result.num_evaluated == 32 and pe.load_result("~/b").success_rate == result.success_rate
    assert pe.write_report("~/b") == tmp_path / "b/report.html"
    pe.compare(["~/a", "~/b"], out="~/compared")
    pe.score_task("touch", "expert", out="~/task", episodes=1, sim="mujoco", max_steps=1, media=False)
    assert main(["train", "~/train.yaml", "--out=~/run"]) == 0
    assert main(["train", "~/train.yaml", "--out=~/tuned", "--set", "init_from=~/run/best.safetensors"]) == 0
    assert not list(Path().iterdir())
    assert all((tmp_path / name).is_dir() for name in ("a", "compared", "task", "run", "tuned"))


def test_a_name_that_starts_with_a_tilde_is_a_file():
    Path("clips/sway00.csv").rename("~old.csv")
    assert [clip.name for clip in pe.load_motions("~old.csv", fps=50, quat_order="wxyz").clips] == ["~old"]


@pytest.mark.parametrize("marker", ["sweep.json", "comparison.json"])
def test_a_result_does_not_replace_the_page_of_several(marker):
    Path("out").mkdir()
    for name in (marker, "report.html"):
        Path("out", name).write_text("{}")
    assert main([*SCORE, *CLIPS]) == main(["task", "touch", "--policy", "expert", "--out", "out"]) == 2
    assert Path("out/report.html").read_text() == "{}"


@pytest.mark.slow
def test_ctrl_c_during_the_filming_says_that_the_new_result_is_there(monkeypatch, capsys):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("protomotions_eval.workflows.videos.VideoComposer", interrupt)
    assert main([*SCORE, *CLIPS, "--videos", "1"]) == 130
    assert capsys.readouterr().err == "error: interrupted. The new result is in out, without all of its videos.\n"
    assert pe.load_result("out").summary["num_clips"] == 7 and Path("out/report.html").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("score policy.onnx clips --out out", "clips (clips follow --motions); see protomotions-eval score --help"),
        ("score . --out out", ".: it is a folder; give a policy's file, such as policy.onnx"),
        ("score localhost:8443 --out out", "write http://localhost:8443"),
        ("score policy.onnx --motions clips labels.csv --fps 50 --quat-order wxyz --out out", "--skip-bad"),
        ("watch .. --once", "has checkpoints)"),
        ("train train.yaml --out out --set init_from=policy.onnx", "policy.onnx: expected a .safetensors file"),
        ("train train.yaml --out out --set ppo.passes=0", "error: ppo.passes: "),
        ("train bad.yaml --out out --set ppo.passes=1", "error: bad.yaml: ppo.horizon: "),
    ],
)
def test_a_newcomers_slip_is_named(capsys, words, message):
    Path("labels.csv").write_text("clip,label\nsway00,easy\n")
    Path("train.yaml").write_text("sim: mujoco")
    Path("bad.yaml").write_text("ppo: {horizon: 0}")
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.split() == ["protomotions-eval", metadata.version("protomotions-eval")]
