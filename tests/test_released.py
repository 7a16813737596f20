"""What earlier releases stored. Each folder of `released/` was written by the release of its name."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric

import protomotions_eval as pe
from agents.config import TrainConfig
from agents.trainer import Trainer
from protomotions_eval.policies.checkpoint import Checkpoint

pytestmark = pytest.mark.parametrize(
    "release", sorted(Path(__file__).with_name("released").iterdir()), ids=lambda it: it.name
)


def test_its_checkpoint_scores_its_library_as_it_did(release):
    found = pe.score(release / "last.safetensors", release / "clips.motionlib", sim="mujoco").episodes.columns()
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
    assert torch.equal(env.sim.physics[:, :6], stored.tensors["rollout.0.env.sim.physics"][:, :6])
    assert env.sim.physics[:, 6:].tolist() == [[1, 0]] * 3 and env.varied.tolist() == [1] * 3
    trainer.fit()
    assert Checkpoint.read(tmp_path / "last.safetensors").header.trainer["counters"]["epoch"] == 3
