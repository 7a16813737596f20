"""A jump in a clip's first frames is dropped and flagged, and is never the policy's failure."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import protomotions_eval as pe
from motion_lib.clip import root_rotation
from tests.support.clip_writers import dancing, reference, write
from tests.support.helpers import mlp_policy


def checked(clip):
    return pe.MotionLib([clip], 50.0, pe.g1())


def kinds(library):
    return [[defect.kind for defect in clip.defects] for clip in library.clips]


@given(
    st.integers(0, 10**6),
    st.sampled_from([30, 50, 120]),
    st.sampled_from(["position", "rotation", "joint"]),
    st.sampled_from([[0], [1], [0, 1], [0, 1, 2]]),
    st.sampled_from([0.0, 3.0]),
)
def test_a_clip_is_played_from_the_first_frame_after_its_glitch(seed, fps, part, frames, speed):
    clean = dancing(seed, 0.5, fps)
    clean.qpos[:, 0] += speed * np.arange(len(clean.qpos)) / fps
    qpos = clean.qpos.copy()
    if part == "rotation":
        qpos[frames, 3:7] = (Rotation.from_rotvec([0, 0, 0.4]) * root_rotation(qpos[frames])).as_quat(scalar_first=True)
    else:
        qpos[frames, 0 if part == "position" else 7 + 19] += 0.08 if part == "position" else 1.0
    library = checked(replace(clean, qpos=qpos))
    assert kinds(library) == [["start_glitch"]]
    assert np.array_equal(library.qpos, reference(clean.window(frames[-1] + 1, len(qpos))))
    assert (kinds(checked(clean)), checked(clean).digest) == ([[]], pe.MotionLib([clean], 50.0).digest)


def test_a_frame_whose_stored_velocity_holds_the_jump_is_dropped_too():
    clip = dancing()
    clip.qpos[0, 0] += 0.1
    qvel = np.gradient(np.delete(clip.qpos, 3, axis=1), 1 / 50, axis=0)
    library = checked(replace(clip, qvel=qvel))
    assert np.abs(qvel[1, :3]).max() > 2 > 0.2 > np.abs(library.qvel[:, :3]).max()


def test_a_stated_trim_is_exact_and_its_failures_are_replayed_with_it(tmp_path):
    clip = dancing(seconds=0.3)
    clip.qpos[:2, 2] += 1.5
    path = write(clip, tmp_path, "mjlab.npz")
    for trim_start, steps, success in [(None, 13, 1), (1, 14, 0), (0, 15, 0)]:
        result = pe.score(mlp_policy(), path, trim_start=trim_start, out=tmp_path / "out", sim="mujoco", repeats=1)
        library = pe.load_motions(path, trim_start=trim_start)
        assert (library.steps, result.success_rate, kinds(library)[0][0]) == (steps, success, "start_glitch")
    assert pe.load_motions(tmp_path / "out/failed_clips.txt").digest == library.digest
    pe.pack(path, tmp_path / "a.motionlib", trim_start=0)
    assert pe.load_motions(tmp_path / "a.motionlib").digest == library.digest


@pytest.mark.slow
def test_the_real_dance_finishes_with_any_share_of_its_jump(data, tmp_path):
    run = data / "unitree-rl-lab/gangnam_style"
    rows = np.loadtxt(next(run.glob("params/*.csv")), delimiter=",")
    for percent in (100, 80, 50, 30, 20):
        first = rows[1] + percent / 100 * (rows[0] - rows[1])
        np.savetxt(tmp_path / f"{percent:03}.csv", np.vstack([first, rows[1:]]), delimiter=",")
    settings = {"fps": 60, "sim": "mujoco", "criteria": "fall", "repeats": 1}
    result = pe.score(run / "exported/policy.onnx", tmp_path, **settings)
    columns = result.episodes.columns()
    assert [(clip.name, clip.aliases) for clip in result.episodes.clips] == [
        ("020", ()),
        ("030", ("050", "080", "100")),
    ]
    assert (columns["steps"].tolist(), columns["defects"].tolist()) == ([1617, 1616], ["", "start_glitch"])
    assert columns["joint_error"] == pytest.approx([0.061, 0.061], rel=0.05)
    assert pe.score(run / "exported/policy.onnx", tmp_path / "080.csv", trim_start=0, **settings).success_rate == 0


@pytest.mark.slow
def test_of_the_real_clips_only_those_that_open_with_a_teleport_are_cut(data):
    sets = [(data / "g1-moves/csv", 60), (data / "protomotions", 30), (data / "twist2", None)]
    found, whole = (
        [clip for path, fps in sets for clip in pe.inspect_motions(path, fps=fps, trim_start=trim).clips]
        for trim in (None, 0)
    )
    assert len(found) == 79
    cut = [it.info for it, other in zip(whole, found, strict=True) if it.info.digest != other.info.digest]
    assert [clip.name[-8:] for clip in cut] == [f"walk_{number:03}" for number in (1, 4, 5, 7, 9, 10)]
    assert all("teleport" in dict(clip.defects) for clip in cut)
