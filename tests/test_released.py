"""What earlier releases stored. `write_release.py` wrote each folder of `released/` with the release of its name."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric

import protomotions_eval as pe
from agents.config import TrainConfig
from agents.run_folder import continuing
from agents.trainer import Trainer
from protomotions_eval.env.terms import TERMS
from protomotions_eval.policies.checkpoint import Checkpoint
from protomotions_eval.results.media import read_media
from protomotions_eval.workflows.scoreboard import Scoreboard
from protomotions_eval.workflows.sweep.folder import SweepFolder

RELEASED = Path(__file__).with_name("released")
POLICY, CLIPS = "last.safetensors", "clips.motionlib"
AS_0_2 = {"criteria": "protomotions-g1", "repeats": 1, "sim": "mujoco"}

# Scores as a later release would, which has one more observation term and one more column of physics.
WITH_MORE_TERMS_AND_FACTORS = """
import sys
from protomotions_eval.sim import simulator
simulator.PHYSICS["gravity"] = 1.0
from protomotions_eval.env import conditions, terms
from protomotions_eval.model.conditions import Ranges
Ranges.gravity, conditions.FACTOR_IDS["gravity"] = (1.0, 1.0), 99
terms.TERMS = {"added": terms.BuiltinTerm(99, terms.base_ang_vel, 3)} | terms.TERMS
from protomotions_eval.cli import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(params=sorted(RELEASED.iterdir()), ids=lambda it: it.name)
def release(request):
    return request.param


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of all that 0.2.0 stored, as the working directory."""
    monkeypatch.chdir(shutil.copytree(RELEASED / "0.2.0", tmp_path / "stored"))
    return Path.cwd()


def assert_same_rows(found, expected):
    """Draws are the same to the last digit. Metrics may round differently on another processor."""
    for name, column in expected.items():
        rounds = column.dtype.kind == "f" and not name.startswith("condition/")
        assert found[name].tolist() == (pytest.approx(column, rel=1e-3, nan_ok=True) if rounds else column.tolist())


def test_its_checkpoint_scores_its_library_as_it_did(release):
    found = pe.score(release / "last.safetensors", release / "clips.motionlib", **AS_0_2).episodes.columns()
    stored = list(csv.DictReader((release / "results/episodes.csv").read_text().splitlines()))
    assert [row["clip_sha256"] for row in stored] == found["clip_sha256"].tolist()
    assert [int(row["steps"]) for row in stored] == found["steps"].tolist()
    assert [float(row["joint_error"]) for row in stored] == pytest.approx(found["joint_error"], rel=1e-3)


def test_its_run_resumes_in_the_middle_of_its_episodes(release, tmp_path):
    shutil.copy(release / "last.safetensors", tmp_path)
    stored = Checkpoint.read(release / "last.safetensors")
    settings = stored.header.trainer["config"] | {"motions": release / "clips.motionlib", "epochs": 3, "device": "cpu"}
    trainer = Trainer(TrainConfig.load(overrides=settings), Fabric(accelerator="cpu", devices=1), tmp_path)
    env = trainer.agent.env
    assert torch.equal(env.sim.qpos, stored.tensors["rollout.0.env.sim.qpos"])
    physics = stored.tensors["rollout.0.env.sim.physics"]
    assert torch.equal(env.sim.physics[:, : physics.shape[1]], physics)
    assert env.sim.physics[:, 6].tolist() == [1] * 3 and env.varied.tolist() == [1] * 3
    trainer.fit()
    assert Checkpoint.read(tmp_path / "last.safetensors").header.trainer["counters"]["epoch"] == 3


@pytest.mark.parametrize("name", ["results", "execution", "noisy"])
def test_the_draws_noise_and_columns_of_0_2_come_again(stored, name):
    then = pe.load_result(name)
    settings = {key: then.summary["provenance"]["evaluator"][key] for key in ("mode", "repeats", "seed")}
    pe.score(POLICY, CLIPS, out="now", **AS_0_2 | settings)
    now = pe.load_result("now").columns
    assert list(now) == list(then.columns)
    assert_same_rows(now, then.columns)
    if name != "results":
        pe.score(POLICY, CLIPS, out="control", **AS_0_2 | settings | {"seed": 9})
        jitter = pe.load_result("control").columns["action_delta_mean"]
        assert jitter != pytest.approx(then.columns["action_delta_mean"], rel=1e-3)


def test_no_two_terms_share_an_id():
    assert len({term.id for term in TERMS.values()}) == len(TERMS)


@pytest.mark.slow
def test_adding_a_term_and_a_factor_changes_no_score(stored):
    flags = ["--criteria=protomotions-g1", "--sim=mujoco", "--mode=execution", "--repeats=4", "--seed=3", "--out=now"]
    command = [sys.executable, "-c", WITH_MORE_TERMS_AND_FACTORS, "score", POLICY, "--motions", CLIPS, *flags]
    subprocess.run(command, check=True)
    now = pe.load_result("now").columns
    assert "condition/gravity" in now
    assert_same_rows(now, pe.load_result("execution").columns)


@pytest.mark.slow
def test_a_sweep_of_0_2_resumes_under_its_own_rule_and_without_nudges(stored):
    for seeds, kept in (([0, 1], 1), ([0, 1, 2], 2)):
        swept = pe.run_sweep({"first": POLICY}, CLIPS, out="sweep", sim="mujoco", repeats=2, seeds=seeds)
        assert (swept.num_kept, swept.num_scored, swept.errors) == (kept, 1, {})
    first, last = (pe.load_result(f"sweep/first/nominal/seed_{seed}").columns for seed in (0, 2))
    assert list(last) == list(first)
    assert_same_rows(last, first)
    assert last["joint_error"][0] == last["joint_error"][1]
    with pytest.raises(pe.InputError, match="criteria is"):
        pe.run_sweep({"first": POLICY}, CLIPS, out="sweep", sim="mujoco", repeats=2, criteria="tracking")


def test_a_watch_of_0_2_carries_on_under_its_own_settings(stored):
    newer = Checkpoint.read(Path(POLICY))
    newer.tensors["model.log_std"] += 1
    Path("newer.safetensors").write_bytes(newer.to_bytes())
    board = pe.watch(".", CLIPS, out="watch", once=True, interval=0, sim="mujoco")
    assert [it.checkpoint for it in board.scored] == [POLICY, "newer.safetensors"]
    then, now = (pe.load_result(board.results_of(it)).columns for it in board.scored)
    assert list(now) == list(then)
    assert_same_rows(now, then)


def test_results_of_0_2_compare_with_new_ones_and_keep_their_media(stored):
    pe.score(POLICY, CLIPS, out="now", **AS_0_2)
    mode = pe.compare(["results", "sim2sim/mujoco", "now"], out="comparison").summary["modes"]["nominal"]
    assert {pair["verdict"] for pair in mode["pairs"]} == {"same"}
    assert [(item.clip, item.success) for item in read_media("results")] == [("sway00", False)]
    assert pe.load_motions("rollouts.motionlib").clips[1].name == "sway01"


def test_sim2sim_writes_every_key_that_0_2_did_and_replaces_its_files(stored):
    then = json.loads(Path("sim2sim/sim2sim.json").read_text())
    settings = {"criteria": "protomotions-g1", "repeats": 1, "device": "cpu"}
    now = pe.sim_to_sim(POLICY, CLIPS, out="sim2sim", **settings).summary()
    assert {key: now[key] for key in then.keys() - {"format_version"}} | {"format_version": 1} == then


@pytest.mark.slow
def test_the_hooks_sampling_weights_of_0_2_resume(stored):
    worker = pytest.importorskip("tests.support.hook_worker")
    runner, handed = worker.make_runner(None, hidden_dims=[4]), []
    worker.hooked(runner, on_weights=handed.append)
    runner.load("rsl_rl.ckpt")
    weights = torch.tensor([1, 0.999**200, 0.999**200])
    assert handed[-1].chances == pytest.approx(0.9 * weights / weights.sum() + 0.1 / 3)


def test_a_folder_of_0_2_keeps_start_glitches_unless_the_user_says_otherwise(stored):
    trained = Checkpoint.read(Path(POLICY))
    swept, watched = SweepFolder(Path("sweep")).settings, Scoreboard(Path("watch")).settings
    assert continuing(trained, TrainConfig()).trim_start == 0
    assert [pe.ScoreConfig().resuming(it).trim_start for it in (swept, watched, {})] == [0, 0, None]
    assert pe.ScoreConfig(trim_start=2).resuming(swept).trim_start == 2
    assert pe.ScoreConfig().resuming(swept | {"trim_start": None}).trim_start is None
