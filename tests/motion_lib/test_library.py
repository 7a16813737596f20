"""Resampling, identity by content, names, and the paths that make up a library."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation, Slerp

import protomotions_eval as pe
from motion_lib import reading
from motion_lib.clip import root_rotation
from tests.support import clip_writers as writers
from tests.support.clip_writers import WRITERS, dancing, names, reference, write, write_dances
from tests.support.helpers import mlp_policy


@given(st.integers(0, 10**6), st.integers(5, 30), st.floats(10, 120))
def test_resampling_is_scipys_slerp_and_numpys_interp(seed, frames, fps):
    rng = np.random.default_rng(seed)
    qpos = rng.uniform(-1, 1, (frames, 36))
    qpos[:, 3:7] = Rotation.random(frames, rng).as_quat()
    found = pe.Clip("wild", qpos, fps).resampled(50.0).qpos
    before = np.arange(frames) / fps
    after = np.minimum(np.arange(len(found)) / 50, before[-1])
    assert 0 <= before[-1] - after[-1] < 1 / 50
    assert_allclose((root_rotation(found).inv() * Slerp(before, root_rotation(qpos))(after)).magnitude(), 0, atol=1e-5)
    assert_allclose(found[:, 20], np.interp(after, before, qpos[:, 20]), atol=1e-5)


@pytest.mark.parametrize("fps", [30, 120])
def test_a_smooth_motion_at_any_rate_agrees_within_interpolation_error(tmp_path, fps):
    path = write(dancing(seconds=2, fps=fps), tmp_path, "unitree.csv")
    expected = reference(dancing(seconds=2))
    # A line through a sine of amplitude 0.1 at up to 4 rad/s errs by at most amplitude * (rate * interval)^2 / 8.
    assert_allclose(pe.load_motions(path, fps=fps).qpos, expected, rtol=0, atol=0.1 * (4 / fps) ** 2 / 8)
    assert len(pe.load_motions(path, fps=50).qpos) != len(expected)


def test_a_clip_is_known_by_its_content_whatever_its_place_and_its_quaternions_sign():
    clip = dancing(fps=30)
    moved, negated, changed = (clip.qpos.copy() for _ in range(3))
    moved[:, :2] += 200, -200
    negated[::3, 3:7] *= -1
    changed[5, 20] += 1e-4
    others = [pe.Clip(name, qpos, 30) for name, qpos in {"moved": moved, "negated": negated, "other": changed}.items()]
    library = pe.MotionLib([*others, clip], 50.0)
    assert [(it.name, it.aliases) for it in library.clips] == [("dance0", ("moved", "negated")), ("other", ())]
    assert library.weights.tolist() == [1, 1]
    assert not library.qpos[0, :2].any()


def test_a_file_moved_200_m_gives_the_same_reference(tmp_path):
    clip = dancing(fps=30)
    library = pe.load_motions(
        write(replace(clip, qpos=clip.qpos + 200 * np.eye(36)[0]), tmp_path, "kimodo.csv"), fps=30
    )
    assert_allclose(library.qpos, reference(clip), rtol=0, atol=1e-6)


def test_the_order_of_clips_changes_nothing():
    clips = [dancing(seed, 0.1 * (seed + 1)) for seed in range(4)]
    clips[1] = replace(clips[1], qvel=np.ones((11, 35)))
    first, second = pe.MotionLib(clips, 50.0), pe.MotionLib(clips[::-1], 50.0)
    assert first.clips == second.clips
    assert np.array_equal(first.qpos, second.qpos)
    assert (first.starts.tolist(), first.qvel_starts.tolist()) == ([0, 6, 17, 33], [-1, 0, -1, -1])


def test_folders_globs_and_lists_give_the_same_library(tmp_path):
    write_dances(tmp_path / "clips", 3)
    write(dancing(9), tmp_path / "clips", "sonic")
    (tmp_path / "clips/LICENSE.txt").write_text("Free to use.")
    (tmp_path / "a.txt").write_text("clips/*.npz\nclips/sonic\n")
    files = [*tmp_path.glob("clips/*.npz"), tmp_path / "clips/sonic/joint_pos.csv"]
    for paths in (tmp_path, tmp_path / "clips/*", tmp_path / "**/*.[nc]*", tmp_path / "a.txt", [*files, *files]):
        library = pe.load_motions(paths)
        assert [(clip.name, clip.aliases) for clip in library.clips] == [
            (name, ()) for name in ("dance0", "dance1", "dance2", "sonic")
        ]


@pytest.mark.parametrize("pattern", ["", "**", "**/*.npz"])
@pytest.mark.slow
def test_links_to_parent_folders_are_not_followed_and_others_are(tmp_path, pattern):
    write_dances(tmp_path / "clips", 1)
    for seed, folder in enumerate(["linked", "beside"], start=1):
        (tmp_path / folder).mkdir()
        writers.write_npz(dancing(seed), tmp_path / folder / f"dance{seed}.npz")
    links = {"clips/a": ".", "clips/b": ".", "clips/up": "..", "clips/more": "../linked", "linked/back": "../clips"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    # It runs in a subprocess, which can be stopped if it hangs.
    command = [sys.executable, "-m", "protomotions_eval", "inspect", tmp_path / "clips" / pattern, "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout)["clips"]
    assert [(clip["name"], clip["duplicates"]) for clip in found] == [("dance0", []), ("dance1", [])]


def test_a_recorded_dataset_and_a_table_of_results_beside_clips_are_passed_over(tmp_path):
    write_dances(tmp_path, 2)
    outputs = ["set/meta/info.json", "set/data/chunk-000/a.parquet", "set/result/summary.json"]
    for file in (tmp_path / name for name in [*outputs, "sims/differences.csv", "sims/sim2sim.json"]):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("{}")
    found = pe.inspect_motions(tmp_path)
    assert (len(found.clips), found.problems, found.passed_over) == (2, [], [tmp_path / "set"])
    assert pe.inspect_motions([tmp_path, tmp_path / "set"]).passed_over == []


def test_namesakes_get_as_much_of_their_paths_as_tells_them_apart(tmp_path):
    for seed, folder in enumerate(["set/a", "set/b/c"]):
        (tmp_path / folder).mkdir(parents=True)
        writers.write_npz(dancing(seed), tmp_path / folder / "walk.npz")
        pe.pack(tmp_path / folder, tmp_path / f"{seed}.motionlib")
    assert names(pe.load_motions(tmp_path / "set")) == ["a/walk.npz", "b/c/walk.npz"]
    assert names(pe.load_motions(tmp_path / "*.motionlib")) == ["0.motionlib/walk", "1.motionlib/walk"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_is_not_a_clip_is_passed_over_in_a_folder_and_refused_by_name(tmp_path):
    write_dances(tmp_path, 1)
    pe.score(mlp_policy(), tmp_path, out=tmp_path / "results", sim="mujoco", repeats=1)
    (tmp_path / "params").mkdir()
    (tmp_path / "params/env.pkl").write_bytes(pickle.dumps({"seed": 1}))
    torch.save({"model_state_dict": torch.nn.Linear(2, 2).state_dict()}, tmp_path / "model_100.pt")
    torch.jit.script(torch.nn.Linear(2, 2)).save(tmp_path / "policy.pt")
    for name in ("policy.onnx", "config.yaml", "LICENSE", "._dance0.npz"):
        (tmp_path / name).write_text("something else")
    assert names(pe.load_motions(tmp_path)) == ["dance0"]
    for name in ("model_100.pt", "policy.pt", "LICENSE"):
        with pytest.raises(pe.InputError, match=f"{name}: "):
            pe.load_motions([tmp_path, tmp_path / name])


@pytest.mark.slow
def test_reading_on_all_cores_gives_the_same_library_and_needs_no_main_guard(tmp_path):
    for seed, name in enumerate(WRITERS):
        write(dancing(seed, 0.2), tmp_path, name)
    writers.write_protomotions_library([dancing(seed, 0.2) for seed in range(20, 25)], tmp_path / "many.pt")
    (tmp_path / "broken.csv").touch()
    (tmp_path / "script.py").write_text(
        "import sys\nimport protomotions_eval as pe\nfrom motion_lib import reading\n"
        "reading._MIN_PARALLEL_WORK, reading._BYTES_PER_SHARD = 0, 20_000\n"
        f"library = pe.load_motions({str(tmp_path)!r}, fps=50, skip_bad=True)\n"
        "print(library.clips, library.skipped, 'joblib' in sys.modules)"
    )
    finished = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=True)
    library = pe.load_motions(tmp_path, fps=50, skip_bad=True)
    assert finished.stdout == f"{library.clips} {library.skipped} True\n"
    assert len(library) == 19


@pytest.mark.slow
def test_a_few_clips_are_read_without_workers_torch_or_onnx(tmp_path):
    write_dances(tmp_path, 3)
    script = f"import sys, protomotions_eval as pe; pe.load_motions({str(tmp_path)!r}); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert reading.__name__ in loaded
    assert not {"joblib", "torch", "onnx"} & set(loaded)
