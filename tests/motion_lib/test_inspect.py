"""Defects, and how `inspect` and scores show them."""

import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import protomotions_eval as pe
from motion_lib.clip import root_rotation
from motion_lib.defects import find_defects
from protomotions_eval.cli import main
from protomotions_eval.reporting.terminal import print_result
from tests.support.clip_writers import dancing, write, write_npz
from tests.support.helpers import mlp_policy
from tests.support.result_writers import read_rows

KNEE, WRIST = 7 + 3, 7 + 19


def with_offset(frames, column, offset, seed=0):
    clip = dancing(seed)
    clip.qpos[frames, column] += offset
    return clip


def turned(angles):
    clip = dancing()
    clip.qpos[:, 3:7] = (Rotation.from_rotvec(np.outer(angles, [0, 0, 1])) * root_rotation(clip.qpos)).as_quat(
        scalar_first=True
    )
    return clip


@pytest.mark.parametrize(
    ("clip", "kind", "detail"),
    [
        (with_offset(0, 0, 1.5), "teleport", "the root jumps 1.50 m at frame 1"),
        (with_offset(slice(30, None), 1, 0.3), "teleport", "the root jumps 0.30 m at frame 30"),
        (turned(0.5 * (np.arange(61) >= 9)), "teleport", "the root jumps 0.50 rad at frame 9"),
        (with_offset(slice(None), KNEE, -0.5), "joint_limit", "left_knee_joint is 0.2"),
        (with_offset(slice(20, None), WRIST, 1), "joint_speed", "left_wrist_roll_joint turns at 50 rad/s at frame 20"),
        (with_offset(slice(None), 2, -0.1), "under_floor", "ankle_roll_link is 0.0"),
        (with_offset(slice(None), 2, 0.5), "floating", "no nearer to the floor than 0.5"),
        (with_offset(slice(None), 2, 0.1), "floating", "no nearer to the floor than 0.1"),
    ],
)
def test_each_defect_is_found_with_its_place(clip, kind, detail):
    (defect,) = find_defects(clip, pe.g1())
    assert defect.kind == kind
    assert detail in defect.detail


def test_a_sprint_a_spin_and_a_sign_change_are_no_defects():
    sprint, negated = with_offset(slice(None), 0, 8 * np.arange(61) / 50), dancing()
    negated.qpos[::2, 3:7] *= -1
    for clip in (dancing(), sprint, turned(15 * np.arange(61) / 50), negated):
        assert find_defects(clip, pe.g1()) == ()


def test_frames_are_numbered_as_in_the_file_when_it_is_trimmed(tmp_path):
    path = write(with_offset(slice(30, None), 0, 1), tmp_path, "mjlab.npz")
    assert pe.load_motions(path, trim_start=10).clips[0].defects[0].detail.endswith("at frame 30")
    assert pe.load_motions(path, trim_start=30).clips[0].defects == ()


@pytest.fixture
def folder(tmp_path):
    write(dancing(1, 2, 30), tmp_path, "kimodo.csv")
    write(with_offset(8, 2, 1.5), tmp_path, "isaac.npz")
    write_npz(with_offset(8, 2, 1.5), tmp_path / "twin.npz")
    return tmp_path


def test_inspect_tells_what_was_read_and_how(folder, capsys):
    assert main(["inspect", str(folder), "--fps", "30"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "Clip    Seconds  Weight  Read as",
        "isaac      1.20       1  npz, 50 fps (stored), wxyz (bodies), isaac order (bodies)",
        "  duplicate: twin",
        "  teleport: the root jumps 1.50 m at frame 8",
        "kimodo     2.00       1  CSV, 30 fps (stated), wxyz (floor), mujoco order (format)",
        "",
        "Clips: 2 (0.1 min). Duplicates: 1. With defects: 1 (teleport 1).",
    ]


def test_inspect_shows_the_good_clips_beside_the_bad_files_and_fails(folder, capsys):
    assert main(["inspect", str(folder), "--json"]) == 2
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert [(clip["name"], list(clip["defects"])) for clip in report["clips"]] == [("isaac", ["teleport"])]
    assert printed.err == f"error: {report['bad_files'][0]} (--skip-bad goes on without it)\n"
    assert main(["inspect", str(folder), "--skip-bad"]) == 0
    assert "kimodo.csv: a CSV stores no frame rate" in capsys.readouterr().out


@pytest.mark.parametrize("in_memory", [False, True])
def test_scores_flag_defective_clips_and_still_count_them(folder, capsys, in_memory):
    clips = [with_offset(8, 2, 1.5), dancing(1)] if in_memory else folder
    print_result(pe.score(mlp_policy(), clips, out=folder / "out", fps=30, sim="mujoco", max_steps=10, repeats=1))
    assert [(row["defects"], row["success"]) for row in read_rows(folder / "out")] == [("teleport", "0"), ("", "1")]
    summary = json.loads((folder / "out/summary.json").read_text())
    assert (summary["num_defective"], summary["num_defective_failed"], summary["success_rate"]) == (1, 1, 0.5)
    assert "defects in 1 clip, of which 1 failed" in capsys.readouterr().out


def test_names_cannot_steer_the_terminal_or_forge_a_line(tmp_path, capsys, caplog):
    name = "a\x1b[2J\nb"
    write_npz(dancing(), tmp_path / f"{name}.npz")
    write_npz(dancing(), tmp_path / f"{name}twin.npz")
    (tmp_path / f"{name}.csv").touch()
    assert main(["pack", str(tmp_path), "--skip-bad", "--out", str(tmp_path / f"{name}.motionlib")]) == 0
    assert main(["pack", str(tmp_path), "--skip-bad", "--out", str(tmp_path / f"{name}.motionlib")]) == 0
    assert main(["inspect", str(tmp_path), "--skip-bad"]) == 0
    out, err = capsys.readouterr()
    assert "\x1b" not in out + err + "".join(caplog.messages)
    assert "\na\\x1b[2J\\nb.npz " in out
