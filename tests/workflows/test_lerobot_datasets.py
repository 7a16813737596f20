"""Recordings, read and trained on by LeRobot itself."""

import csv
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.evaluator.rollout import STEPS_PER_READ
from protomotions_eval.model.motions import save_library
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER
from protomotions_eval.tasks.policy import ChunkPolicy
from protomotions_eval.workflows.record import record_task, record_tracker
from protomotions_eval.workflows.task import score_task
from tests.support.decoders import TOKENS, Tokens, write_decoder
from tests.support.helpers import mixed_clips, mlp_policy, rows

pytest.importorskip("lerobot")
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from tests.support.remote_helpers import serving

CAMERA = "observation.images.front"
TINY_ACT = "chunk_size=20 n_action_steps=20 dim_model=32 n_heads=2 dim_feedforward=32 n_encoder_layers=1 use_vae=false"


def read(folder):
    return LeRobotDataset("local/test", root=folder, video_backend="pyav")


def column(dataset, key, episode=None):
    frames = dataset.hf_dataset.select_columns([key, "episode_index"])
    return torch.stack([frame[key] for frame in frames if episode in (None, frame["episode_index"])])


def run(*words):
    assert main([str(word) for word in words]) == 0


def train(dataset, out, home):
    """Three steps of `lerobot-train`, with the flags of docs/lerobot.md."""
    flags = [
        *("--dataset.repo_id=local/touch", f"--dataset.root={dataset}", f"--output_dir={out}"),
        *("--policy.type=act", "--policy.push_to_hub=false", "--policy.pretrained_backbone_weights=null"),
        *(f"--policy.{setting}" for setting in [*TINY_ACT.split(), "device=cpu"]),
        *("--steps=3", "--batch_size=4", "--num_workers=0", "--trackio.enable=false"),
    ]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(home)}
    subprocess.run([sys.executable, "-m", "lerobot.scripts.lerobot_train", *flags], check=True, env=environment)


@pytest.fixture(scope="module")
def touches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("touch") / "dataset"
    run("record", "task", "touch", "--episodes", 2, "--image-size", "32x48", "--sim", "mujoco", "--out", folder)
    return folder


def test_the_whole_loop_records_trains_and_scores_in_process_and_behind_serve(touches, tmp_path):
    train(touches, tmp_path / "run", tmp_path / "home")
    flags = ["--episodes", 3, "--sim", "mujoco", "--set", "max_steps=30", "--set", "media=false"]
    run("task", "touch", "--policy", tmp_path / "run", *flags, "--out", tmp_path / "local")
    run("task", "touch", "--policy", tmp_path / "run", *flags, "--blind", "--out", tmp_path / "blind")
    with serving(tmp_path / "run", device="cpu") as url:
        run("task", "touch", "--policy", url, *flags, "--num-envs", 2, "--out", tmp_path / "served")
    local, served, blind = ((tmp_path / name / "episodes.csv").read_text() for name in ("local", "served", "blind"))
    assert local == served != blind
    origin = json.loads((tmp_path / "served/summary.json").read_text())["provenance"]
    assert origin["repeatable"] and origin["task"]["image_size"] == [32, 48]


class Replaying(ChunkPolicy):
    """Plays recorded actions back, and keeps what it is shown."""

    image_size = 32, 48

    def __init__(self, actions):
        self.chunks, self.sights = iter(actions.split(20)), []

    def predict(self, sight):
        self.sights.append(sight._replace(images=sight.images.clone()))
        return next(self.chunks)[None]


def test_a_recorded_frame_is_what_a_policy_is_shown_before_that_action(touches):
    dataset = read(touches)
    assert (dataset.num_episodes, dataset.fps, dataset.meta.robot_type) == (2, 50, "unitree_g1_refpose_v3_1")
    actions = column(dataset, "action", 0)
    assert column(dataset, "next.success", 0).flatten().tolist() == [False] * (len(actions) - 1) + [True]
    policy = Replaying(actions)
    assert pe.load_result(touches / "result").summary["provenance"]["seed"] == 1_000_000
    score_task("touch", policy, episodes=1, seed=1_000_000, sim="mujoco", max_steps=30)
    for step, sight in zip((0, 20), policy.sights, strict=True):
        frame = dataset[step]
        assert torch.equal((255 * frame[CAMERA]).round().byte(), sight.images[0].permute(2, 0, 1))
        assert torch.equal(frame["observation.state"], sight.state[0]) and frame["task"] == sight.instruction
    assert not torch.equal(dataset[19][CAMERA], dataset[20][CAMERA])


def test_a_tasks_dataset_is_a_library_of_what_was_commanded(touches):
    library, dataset = pe.load_motions(touches), read(touches)
    assert library.steps.sum() + 2 == dataset.num_frames
    elbow = dataset.features["action"]["names"].index("action.joint_pos.right_elbow_joint")
    played = library.qpos[:, 7 + pe.g1().joint_names.index("right_elbow_joint")]
    assert np.array_equal(played, column(dataset, "action")[:, elbow]) and np.ptp(played) > 0.05


def test_video_holds_nearly_the_same_pictures(tmp_path):
    settings = {"episodes": 1, "image_size": 64, "sim": "mujoco", "max_steps": 5, "keep_failures": True}
    record_task("touch", out=tmp_path / "video", video=True, **settings)
    record_task("touch", out=tmp_path / "images", **settings)
    assert list(tmp_path.glob("video/videos/**/*.mp4"))
    assert (read(tmp_path / "video")[4][CAMERA] - read(tmp_path / "images")[4][CAMERA]).abs().mean() < 0.03


def test_a_size_that_would_crash_the_video_encoder_is_refused(tmp_path):
    with pytest.raises(pe.InputError, match="32 pixels a side"):
        record_task("touch", out=tmp_path / "set", video=True, episodes=1, image_size="24x64", sim="mujoco")


@pytest.mark.parametrize(("width", "last"), [(64, "action.latent64.63"), (66, "action.hand_binary.right")])
def test_tokens_are_recorded_as_given_and_not_taken_for_poses(tmp_path, width, last):
    settings = {"episodes": 2, "image_size": 16, "sim": "mujoco", "max_steps": 7, "keep_failures": True}
    record_task("touch", Tokens(width), out=tmp_path / "set", decoder=write_decoder(tmp_path / "it.onnx"), **settings)
    dataset = read(tmp_path / "set")
    assert np.array_equal(column(dataset, "action", 1), TOKENS[:7, :width])
    assert (dataset.features["action"]["names"][width - 1 :], dataset.meta.robot_type) == ([last], "unitree_g1")
    with pytest.raises(pe.InputError, match="has no poses"):
        pe.load_motions(tmp_path / "set")


@pytest.mark.parametrize("steps_per_look", [1, 16])
def test_a_trackers_dataset_has_its_observations_actions_and_poses(tmp_path, monkeypatch, steps_per_look):
    monkeypatch.setitem(STEPS_PER_READ, "cpu", steps_per_look)  # A GPU's, where an env changes jobs between looks.
    policy, clips = mlp_policy(), mixed_clips(5)
    expected = pe.score(policy, clips, sim="mujoco", repeats=1, save_rollouts=tmp_path / "played.motionlib")
    recorded = record_tracker(policy, clips, out=tmp_path / "set", sim="mujoco", num_envs=2)
    assert rows(recorded.result) == rows(expected)

    dataset, kept = read(tmp_path / "set"), np.flatnonzero(expected.episodes.primary.success)
    assert 0 < len(kept) < len(clips)
    assert (recorded.episodes, recorded.frames) == (dataset.num_episodes, dataset.num_frames)
    assert list(dataset.meta.tasks.index) == [clips[i].name for i in kept]
    torch.testing.assert_close(
        column(dataset, "action"), policy.module(column(dataset, "observation.environment_state"))
    )
    played, again = pe.load_motions(tmp_path / "played.motionlib"), pe.load_motions(tmp_path / "set")
    for episode, clip in enumerate(kept):
        np.testing.assert_allclose(again.clip(episode).qpos, played.clip(clip).qpos[:-1], atol=1e-6)


def test_lerobot_trains_on_a_trackers_dataset(tmp_path):
    save_library(pe.MotionLib(mixed_clips(2), 50.0), pe.g1().joint_names, tmp_path / "clips.motionlib")
    flags = ["--motions", tmp_path / "clips.motionlib", "--sim", "mujoco", "--keep-failures"]
    run("record", "tracker", SHIPPED_TRACKER, *flags, "--out", tmp_path / "set")
    with (tmp_path / "set/result/episodes.csv").open() as file:
        assert len(list(csv.DictReader(file))) == read(tmp_path / "set").num_episodes == 2
    train(tmp_path / "set", tmp_path / "run", tmp_path / "home")
    assert (tmp_path / "run/checkpoints/last/pretrained_model/model.safetensors").is_file()


def test_a_recording_replaces_nothing_and_leaves_no_half(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(pe.InputError, match="choose a new folder"):
        record_tracker(mlp_policy(), mixed_clips(2), out=tmp_path, sim="mujoco")
    with pytest.raises(pe.InputError, match="--keep-failures"):
        record_tracker(mlp_policy(), mixed_clips(1), out=tmp_path / "set", sim="mujoco")
    monkeypatch.setattr(LeRobotDataset, "save_episode", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        record_tracker(mlp_policy(), mixed_clips(2), out=tmp_path / "set", sim="mujoco")
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_recording_does_not_take_the_place_of_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pe.InputError, match="a new folder inside it"):
        record_task("touch", out=".", episodes=1, image_size=16, sim="mujoco")


def test_the_loops_benchmark_runs(tmp_path, monkeypatch, capsys):
    flags = "--demonstrations 1 --image-size 32 --steps 3 --batch 2 --episodes 1 --device cpu"
    monkeypatch.setattr(sys, "argv", ["lerobot_loop.py", "--out", str(tmp_path), *flags.split()])
    with torch.random.fork_rng([]):
        runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "lerobot_loop.py", run_name="__main__")
    assert "| base_test, blanked camera |" in capsys.readouterr().out
