"""A replayed episode is the one that its row records, or says that it is not."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.results.media import read_media
from protomotions_eval.workflows.replay import ReplayMismatchError, replay, stored_config
from protomotions_eval.workflows.trajectories import Row, Trajectory, play_again
from protomotions_eval.workflows.videos import VideoComposer, add_videos, choose
from tests.support.helpers import CONTRACT, JOINTS, mixed_clips, mlp_policy, posed, recurrent_policy, swaying
from tests.support.pictures import decoded, is_black, is_ghost
from tests.support.policy_exports import export
from tests.support.result_writers import read_rows
from tests.support.robots import small_spec, write_robot

HOSTILE = "=<script>alert(1)<script> [a]*"
READING = {"fps": 50, "quat_order": "wxyz"}
BRIEF = {"seconds": 0.04}
RELEASED = Path(__file__).parents[1] / "released"


def toppling(seed, name=None):
    """The test policies do not balance, so the step on which they fall depends on the conditions."""
    return swaying(seed, 110, name=name)


def rows_of(result):
    columns = result.episodes.columns()
    return [Row.at(columns, index) for index in range(result.num_evaluated)]


def edit_provenance(folder, edit):
    summary = json.loads(Path(folder, "summary.json").read_text())
    edit(summary["provenance"])
    Path(folder, "summary.json").write_text(json.dumps(summary))


@pytest.fixture
def scored(tmp_path, monkeypatch):
    """Scores files by relative paths into `out`."""
    monkeypatch.chdir(tmp_path)
    export("policy.onnx", action_mode="reference_residual")
    Path("clips").mkdir()
    for clip in (toppling(1, HOSTILE), swaying(2, 12, name="stands"), swaying(2, 12, name="twin")):
        np.savetxt(f"clips/{clip.name}.csv", clip.qpos, delimiter=",")

    def score(**settings):
        defaults = {"sim": "mujoco", "mode": "execution", "repeats": 3, "seed": 5, "trim_start": 1}
        return pe.score("policy.onnx", "clips", out="out", **READING | defaults | settings)

    return score


@pytest.mark.parametrize(
    ("sim", "settings"),
    [("mujoco", {}), ("warp", {}), ("mujoco", {"stop_at_failure": False, "max_steps": 90, "action_ema": 0.5})],
)
def test_episodes_played_again_in_one_batch_have_their_rows(sim, settings):
    policy, library = recurrent_policy(), pe.MotionLib([toppling(0), *mixed_clips(3)[1:]], 50.0)
    config = pe.ScoreConfig(sim=sim, mode="execution", repeats=3, seed=7, criteria="fall,phc", **settings)
    rows = rows_of(pe.Scorer(library, config).score(policy))
    chosen = [rows[2], rows[7], rows[1]]
    assert chosen[0].failure and not chosen[1].failure and chosen[0].steps != chosen[2].steps
    takes = play_again(policy, library, config.model_copy(update={"num_envs": 2}), chosen)
    assert [take.row for take in takes] == chosen

    # MuJoCo's own kinematics finds the fall in the poses, on the step of the row.
    take, torso = takes[0], pe.g1().model.body("torso_link").id
    heights = np.array(
        [[posed(it).xpos[torso, 2] for it in pair] for pair in zip(take.qpos, take.ref_qpos, strict=False)]
    )
    assert take.row.failure == "anchor_height_error"
    assert np.argmax(np.ptp(heights, axis=1) > 0.25) == chosen[0].steps + 1 < len(take.qpos) - 1

    controls = play_again(policy, library, config.model_copy(update={"seed": 8}), chosen[:2])
    assert all(row.difference(control.row) for row, control in zip(chosen, controls, strict=False))


def test_an_episode_that_overflowed_has_the_poses_of_a_roomy_run():
    policy, library = mlp_policy(), pe.MotionLib([swaying(1, 12)], 50.0)
    config = pe.ScoreConfig(sim="warp", repeats=1)
    rows = rows_of(pe.Scorer(library, config).score(policy))
    cramped = pe.ScoreConfig(sim="warp", repeats=1, room={"constraints": 32})
    assert pe.Scorer(library, cramped).score(policy).effort.episodes_redone
    (roomy,), (redone,) = (play_again(policy, library, it, rows) for it in (config, cramped))
    assert redone.row == rows[0] and len(redone.qpos) == 13 and np.array_equal(redone.qpos, roomy.qpos)


def test_the_command_replays_a_result_from_anywhere(sim, scored, tmp_path, monkeypatch, capsys):
    scored(sim=sim)
    failures = read_rows(tmp_path / "out")[:3]
    steps = int(failures[2]["steps"])
    assert failures[2]["success"] == "0" and steps not in (int(row["steps"]) for row in failures[:2])
    monkeypatch.chdir("clips")
    assert main(["replay", "../out", HOSTILE, "--repeat", "2", "--seconds", "0.8"]) == 0
    assert f"(step {steps + 1}): {failures[2]['failure']} above" in capsys.readouterr().out

    (item,) = read_media("../out")
    assert (item.clip, item.repeat, item.success) == (HOSTILE, 2, False)
    assert item.file in Path("../out/report.html").read_text()
    frames = decoded(Path("../out/media", item.file))
    height, width = frames.shape[1:3]
    stage, foot = frames[:, height // 9 : -height // 9], frames[:, -height // 9 :, : width // 8]
    robot, ghost = is_black(stage), is_ghost(stage[:, :, width // 2 :])
    assert len(frames) == 20
    assert robot.mean(axis=(1, 2)).min() > 5e-4 and ghost.mean(axis=(1, 2)).min() > 0.02
    for figure in (robot, ghost):
        assert (figure[0] != figure[-1]).sum() > 0.15 * figure[0].sum()
    is_captioned_red = (foot[..., 0] - foot[..., 2] > 100).mean(axis=(1, 2)) > 0.1
    assert is_captioned_red.tolist() == [False] * 9 + [True] * 11


def test_another_episode_is_never_shown_as_the_scored_one(scored, capsys):
    scored()
    edit_provenance("out", lambda it: (it["evaluator"].update(seed=6), it["versions"].update(mujoco="0.1")))
    assert main(["replay", "out", HOSTILE]) == 2
    assert "episode fails on step" in (message := capsys.readouterr().err) and "mujoco is 0.1" in message
    with pytest.raises(ReplayMismatchError, match="mean global_pos_error"):
        replay("out", "stands")
    assert not Path("out/media").exists()

    assert replay("out", "stands", allow_different=True, **BRIEF).difference
    (item,) = read_media("out")
    assert item.caption.startswith("Another episode of stands") and item.clip is item.repeat is item.success is None


def test_files_that_moved_are_known_by_their_hashes(scored):
    row = rows_of(scored())[3]
    Path("policy.onnx").rename("moved.onnx")
    Path("clips/stands.csv").rename("renamed.csv")
    shutil.rmtree("clips")
    export("other.onnx", operator="Sigmoid", action_mode="reference_residual")
    refusals = [
        ({}, "no longer there.*--policy"),
        ({"policy": "other.onnx"}, "not the policy that was scored"),
        ({"policy": "moved.onnx"}, "(?s)clips: no such file.*--motions"),
        ({"policy": "moved.onnx", "motions": "renamed.csv", "trim_start": 0}, "none of the clips has the frames"),
    ]
    for arguments, problem in refusals:
        with pytest.raises(pe.InputError, match=problem):
            replay("out", "twin", **arguments)
    replayed = replay("out", "twin", policy="moved.onnx", motions="renamed.csv", out="a.mp4", **BRIEF)
    assert (replayed.clip, replayed.last_step, len(replayed.qpos)) == ("stands", row.steps, row.steps)
    assert len(decoded("a.mp4")) == 1 and not Path("out/media").exists()


def test_bad_arguments_are_named(scored, capsys):
    scored(repeats=1)
    refusals = {
        "out stand": "did you mean 'stands'",
        "out stands --repeat 1": "no repeat 1",
        "out stands --seconds nan": "length above 0",
        "out stands --out a.gif": "ends in .mp4",
        "out stands --set seed=1": "cannot set 'seed'",
        "out stands --set clip=1": "cannot set 'clip'",
        "out stands --meshes clips": "has no pelvis.STL",
        "clips stands": "no summary.json",
    }
    for arguments, problem in refusals.items():
        assert main(["replay", *arguments.split()]) == 2
        assert problem in capsys.readouterr().err


@pytest.mark.parametrize("release", sorted(RELEASED.iterdir()), ids=lambda it: it.name)
def test_an_earlier_releases_result_replays(release, tmp_path):
    shutil.copytree(release / "results", tmp_path, dirs_exist_ok=True)
    row, policy = read_rows(tmp_path)[0], release / "last.safetensors"
    with pytest.raises(pe.InputError, match="--motions"):
        replay(tmp_path, row["clip"], policy=policy)
    replayed = replay(tmp_path, row["clip"], policy=policy, motions=release / "clips.motionlib", **BRIEF)
    assert (replayed.last_step, replayed.failure) == (int(row["steps"]) + 1, row["failure"])


def test_what_had_no_file_is_asked_for_and_checked(tmp_path):
    policy, clips, metrics = (
        mlp_policy(),
        [swaying(0, 20, rise=2)],
        {"gap": lambda it: it.ref_qpos[:, 2] - it.qpos[:, 2]},
    )
    rule = {"name": "own", "limits": {"gap": 0.1}}
    settings = {"sim": "mujoco", "repeats": 1, "custom_metrics": metrics, "criteria": [rule]}
    (row,) = rows_of(pe.score(policy, clips, out=tmp_path, **settings))
    given = {}
    for key, value in {"custom_metrics": metrics, "policy": policy, "motions": clips}.items():
        with pytest.raises(pe.InputError, match=key):
            replay(tmp_path, row.clip, **given)
        given[key] = value
    with pytest.raises(pe.InputError, match="action_scale is"):
        replay(tmp_path, row.clip, **given | {"policy": mlp_policy(CONTRACT.with_changes(action_scale=1))})
    assert f"(step {row.steps + 1}): gap above 0.1 at" in replay(tmp_path, row.clip, **given, **BRIEF).caption


def test_another_robot_is_replayed_as_itself(tmp_path):
    policy = pe.Policy(nn.Identity(), pe.Contract(observations=["ref_joint_pos"]))
    clips = [pe.Clip("still", np.tile(small_spec().compile().qpos0, (9, 1)), 50.0)]
    pe.score(policy, clips, out=tmp_path, sim="mujoco", repeats=1, robot=write_robot(tmp_path))
    assert replay(tmp_path, "still", policy=policy, motions=clips, **BRIEF).qpos.shape == (8, 30)
    write_robot(tmp_path, damping=3)
    with pytest.raises(pe.InputError, match="damping is"):
        replay(tmp_path, "still", policy=policy, motions=clips)


def test_an_episode_that_is_not_finite_from_its_first_step_still_gets_its_reason(tmp_path):
    class Broken(nn.Module):
        def forward(self, observation):
            return observation[:, :JOINTS] * torch.nan

    inputs = {"policy": pe.Policy(Broken(), CONTRACT), "motions": [swaying(0, 9)]}
    pe.score(**inputs, out=tmp_path, sim="mujoco")
    replayed = replay(tmp_path, "sway00", **inputs, seconds=0.2)
    assert replayed.last_step == 1 and "not finite" in replayed.caption
    assert is_ghost(decoded(replayed.video)).mean() > 0.01


def test_a_score_gets_videos_of_its_own_trial(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("protomotions_eval.workflows.videos.SECONDS_AFTER_FAILURE", 0.1)
    policy, library = mlp_policy(), pe.MotionLib([swaying(i, 14, rise=3.5 * (i < 2)) for i in range(4)], 50.0)
    config, trial = pe.ScoreConfig(sim="mujoco"), pe.Trial(mode="execution", seed=3)
    result = pe.Scorer(library, config, [trial]).score(policy)
    items = add_videos(policy, library, config, result, tmp_path, 1)
    assert items == read_media(tmp_path) and [item.success for item in items] == [False, True]
    assert [item.clip in ("sway00", "sway01") for item in items] == [True, False]
    assert len(decoded(tmp_path / "media" / items[1].file)) == 7 and not caplog.records

    other = mlp_policy(CONTRACT.with_changes(action_scale=1))
    with caplog.at_level(logging.WARNING):
        items = add_videos(other, library, config, result, tmp_path / "control", 1)
    assert [item.clip for item in items] == [None, None] and "did not repeat" in caplog.text


def test_the_score_command_films_and_its_page_shows_the_videos(scored, monkeypatch):
    monkeypatch.setattr(VideoComposer, "steps_shown", lambda self, take, seconds: np.arange(1, 3))
    command = ["score", "policy.onnx", "--motions", "clips", "--fps", "50", "--quat-order", "wxyz", "--sim", "mujoco"]
    assert main([*command, "--out", "out", "--videos", "1"]) == 0
    items = read_media("out")
    assert [(item.clip, item.success) for item in items] == [(HOSTILE, False), ("stands", True)]
    assert all(f"media/{item.file}" in Path("out/report.html").read_text() for item in items)
    assert main([*command, "--out", "out"]) == 0
    assert not list(Path("out/media").glob("*.mp4"))


def test_a_result_does_not_choose_a_server_to_call(scored):
    scored(max_steps=1)
    edit_provenance("out", lambda origin: origin.update(checkpoint="http://127.0.0.1:1", checkpoint_path=None))
    with pytest.raises(pe.InputError, match="was served; give its URL or its file with --policy"):
        replay("out", "stands")


@pytest.mark.parametrize(
    ("engine", "settings", "expected"),
    [
        ("isaaclab-attached", {}, ("isaaclab", "newton")),
        ("isaaclab-physx", {}, ("isaaclab", "physx")),
        ("isaaclab-physx", {"sim": "mujoco"}, ("mujoco", "newton")),
    ],
)
def test_the_simulator_is_read_from_the_engines_name(engine, settings, expected):
    origin = pe.load_result(RELEASED / "0.1.0" / "results").summary["provenance"]
    config = stored_config(origin | {"engine": engine}, settings)
    assert (config.sim, config.isaac_physics) == expected


def test_a_long_episode_is_cut_to_its_failure_or_its_liveliest_part():
    composer, reference = VideoComposer(pe.g1(), pe.ScoreConfig(sim="mujoco"), 50.0), np.zeros((9001, 36))
    reference[4001:4400:2, 20] = 1
    success = Row("long", "", 0, "", "", 9000, False, ())
    steps = composer.steps_shown(Trajectory(success, reference, reference, {}), 8)
    assert steps.tolist() == list(range(4002, 4401, 2))
    failure = success._replace(failure="anchor_height_error", steps=7000)
    assert composer.steps_shown(Trajectory(failure, reference, reference, {}), 8).tolist() == list(range(6663, 7062, 2))


@given(
    st.lists(st.tuples(st.sampled_from("abcdef"), st.booleans(), st.integers(0, 4)), min_size=1),
    st.integers(1, 8),
)
def test_the_choice_follows_the_table_and_takes_every_clip_before_any_twice(episodes, count):
    clips, success, steps = map(np.array, zip(*episodes, strict=True))
    expected = []
    for outcome in (False, True):
        rows = sorted(np.flatnonzero(success == outcome), key=lambda row: 0 if outcome else steps[row])
        is_further = {row: clips[row] in clips[rows[:place]] for place, row in enumerate(rows)}
        expected += sorted(rows, key=is_further.get)[:count]
    assert choose({"clip_sha256": clips, "success": success, "steps": steps}, count) == expected
