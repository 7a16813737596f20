"""Training as real processes: several ranks, kills and the demo."""

import json
import signal
import subprocess
import sys

import pytest
from lightning.fabric import Fabric

import protomotions_eval as pe
from agents.config import TrainConfig
from motion_lib.demo import IMPOSSIBLE, demo_clips
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER, Checkpoint
from tests.support.helpers import mixed_clips
from tests.support.processes import ROOT, training  # noqa: F401
from tests.support.ranks_worker import evaluate
from tests.support.result_writers import read_rows

# Dies with half of the checkpoint of epoch 4 on disk. Epochs 0 and 2 are saved before and after their evaluations.
KILLED_WHILE_SAVING = """
import os, pathlib, signal, sys
from protomotions_eval.cli import main
write, saves = pathlib.Path.write_bytes, []
def write_or_die(path, content):
    saves.extend([path] * (path.name == "last.safetensors"))
    if len(saves) == 5:
        write(path, content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    return write(path, content)
pathlib.Path.write_bytes = write_or_die
main(sys.argv[1:])
"""


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    finished = python("-m", "tests.support.ranks_worker", out)
    assert finished.returncode == 0, finished.stderr
    return [json.loads((out / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize(("case", "clips", "shares"), [("uneven", 5, [3, 2]), ("empty", 1, [1, 0])])
@pytest.mark.slow
def test_two_ranks_give_the_rows_and_weights_of_one(ranks, case, clips, shares):
    alone = evaluate(Fabric(accelerator="cpu", devices=1), mixed_clips(clips))
    assert [rank[case] for rank in ranks] == [alone | {"played": share} for share in shares]


@pytest.mark.slow
def test_when_one_rank_raises_all_do_and_no_weight_moves(ranks):
    assert [rank["raising"]["rows"] for rank in ranks] == ["the evaluation failed on rank 1", "broken metric"]
    assert [rank["raising"]["weights"] for rank in ranks] == [pytest.approx([0.2] * 5)] * 2


@pytest.mark.slow
def test_two_ranks_train_one_model_on_their_own_episodes_and_resume_exactly(ranks):
    first, second = (rank["unbroken"] for rank in ranks)
    differing = {key for key in first if first[key] != second[key]}
    assert "rollout.env.sim.qpos" in differing
    assert all(key.startswith("rollout.") for key in differing)
    assert [rank["resumed"] for rank in ranks] == [first, second]


@pytest.mark.slow
def test_a_run_killed_while_saving_resumes_and_matches_an_unbroken_run(tmp_path, training):  # noqa: F811
    assert python("-c", KILLED_WHILE_SAVING, *training, tmp_path / "killed").returncode == -signal.SIGKILL
    resumed, unbroken = (python("-m", "protomotions_eval", *training, tmp_path / name) for name in ("killed", "whole"))
    assert (resumed.returncode, unbroken.returncode) == (0, 0)
    assert "after epoch 2" in resumed.stdout
    for name in ("last.safetensors", "best.safetensors", "eval/episodes.csv"):
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert not list((tmp_path / "killed").glob(".writing*"))


@pytest.mark.slow
def test_the_command_trains_on_two_ranks_and_resumes_on_one(tmp_path, training):  # noqa: F811
    for settings, env_steps in [("ranks=2", 2 * 6 * 36), ("epochs=7", 2 * 6 * 36 + 36)]:
        finished = python("-m", "protomotions_eval", *training, tmp_path / "run", "--set", settings)
        assert finished.returncode == 0, finished.stderr
        assert Checkpoint.read(tmp_path / "run/last.safetensors").header.trainer["counters"]["env_steps"] == env_steps


@pytest.mark.slow
def test_the_shipped_tracker_finishes_every_feasible_demo_clip(sim):
    result = pe.score(SHIPPED_TRACKER, demo_clips(pe.g1()), sim=sim, repeats=1)
    assert (result.num_evaluated, [clip.name for clip in result.failed_clips]) == (12, [IMPOSSIBLE])


@pytest.mark.slow
def test_a_foreign_tracker_finds_the_demo_clips_feasible_too(data):
    result = pe.score(data / "wbc/policy.onnx", demo_clips(pe.g1()), sim="mujoco", repeats=1)
    assert [clip.name for clip in result.failed_clips] == [IMPOSSIBLE]


@pytest.mark.slow
def test_the_demo_trains_reweights_and_scores(tmp_path):
    finished = python("-m", "protomotions_eval", "demo", "--out", tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert f"Sampled most: {IMPOSSIBLE}" in finished.stdout
    assert {row["clip"] for row in read_rows(tmp_path / "score") if row["success"] == "0"} == {IMPOSSIBLE}


def test_the_shipped_configs_are_valid_and_the_example_shows_the_defaults():
    assert dict(TrainConfig.load(ROOT / "configs/train.yaml")) == dict(TrainConfig())
    assert TrainConfig.load(ROOT / "configs/shipped-tracker.yaml").evaluator.reweighting.time_bins
    assert pe.ScoreConfig.load(ROOT / "configs/protomotions.yaml").max_steps == 600
