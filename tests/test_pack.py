"""Packed libraries, subsets, splits and lists of failures."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import protomotions_eval as pe
from motion_lib.selection import split
from protomotions_eval.cli import main
from tests import clip_writers as writers
from tests.clip_writers import dancing, names, write, write_dances
from tests.helpers import mlp_policy, rows


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dances(Path("clips"), 10)


def teleporting(seed):
    clip = dancing(seed, 0.4)
    clip.qpos[10:, 2] += 1
    return clip


def test_a_pack_holds_the_very_library_and_is_mapped():
    write(dancing(20), Path(), "beyondmimic.onnx")
    write(teleporting(21), Path(), "gmr.pkl")
    entries = "[clips, beyondmimic.onnx, {file: gmr.pkl, weight: 3}, {file: clips/dance1.npz, name: twin}]"
    Path("all.yaml").write_text(entries)
    assert main(["pack", "all.yaml", "--out", "all.motionlib"]) == 0
    direct, opened = pe.load_motions("all.yaml"), pe.load_motions("all.motionlib")

    for table in ("qpos", "qvel", "starts", "qvel_starts", "steps", "weights"):
        assert np.array_equal(getattr(direct, table), getattr(opened, table))
    placeless = [[replace(clip, source=None, entry=None) for clip in library.clips] for library in (direct, opened)]
    assert placeless[0] == placeless[1]
    assert (opened.clips[2].aliases, opened.weights[-1], len(opened.clips[-1].defects)) == (("twin",), 3, 1)
    assert np.array_equal(load_file("all.motionlib")["qpos"], direct.qpos)
    owner = opened.qpos
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    assert isinstance(owner, np.memmap)
    assert Path("all.motionlib").stat().st_mode == Path("all.yaml").stat().st_mode
    assert rows(pe.score(mlp_policy(), "all.motionlib", sim="mujoco")) == rows(
        pe.score(mlp_policy(), direct, sim="mujoco")
    )


def test_the_same_clips_give_the_same_bytes():
    pe.pack("clips", "a.motionlib")
    pe.pack(sorted(Path("clips").iterdir(), reverse=True), "elsewhere/b.motionlib")
    pe.pack(["a.motionlib", "elsewhere"], "c.motionlib")
    assert len({Path(name).read_bytes() for name in ("a.motionlib", "elsewhere/b.motionlib", "c.motionlib")}) == 1


def test_packing_into_the_clips_own_folder_forgets_removed_clips():
    pe.pack("clips", "clips/all.motionlib")
    Path("clips/dance3.npz").unlink()
    (library,) = pe.pack("clips", "clips/all.motionlib").values()
    assert len(library) == 9


@pytest.mark.parametrize("source", ["clips", "all.motionlib", "all.pt"])
def test_subsets_by_name_pattern_and_list(source):
    pe.pack("clips", "all.motionlib")
    writers.write_protomotions_library([dancing(seed, 0.1) for seed in range(10)], "all.pt")
    Path("hard.txt").write_text("dance8\nanywhere/dance9.csv\n")
    arguments = ["--only", "dance0", "*[3-5]", "hard.txt", "--exclude", "dance4"]
    assert main(["pack", source, "--out", "part.motionlib", *arguments]) == 0
    assert names(pe.load_motions("part.motionlib")) == ["dance0", "dance3", "dance5", "dance8", "dance9"]
    for key, name in (("only", "dance"), ("exclude", "walk*")):
        with pytest.raises(pe.InputError, match=f"--{key}: no clip is named"):
            pe.load_motions(source, **{key: name})
    with pytest.raises(pe.InputError, match="leave no clips"):
        pe.load_motions(source, exclude="*")


def test_an_excluded_file_is_not_read():
    Path("clips/notes.csv").write_text("name,comment")
    assert len(pe.load_motions("clips", exclude="notes")) == 10


def test_a_split_is_seeded_and_keeps_duplicates_together():
    writers.write_npz(dancing(0, 0.2), "clips/twin.npz")

    def parts(seed):
        assert main(["pack", "clips", "--out", "a.motionlib", "--split", "train=0.7,test=0.3", "--seed", seed]) == 0
        return [names(pe.load_motions(f"a.{part}.motionlib")) for part in ("train", "test")]

    train, test = parts("1")
    assert (len(test), sorted(train + test)) == (3, names(pe.load_motions("clips")))
    assert parts("1") == [train, test] != parts("2")


@given(st.integers(30, 200), st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers())
def test_a_split_has_its_shares_whatever_the_order_of_the_clips(count, weights, seed):
    digests, shares = [f"{i:x}" for i in range(count)], {f"part{i}": weight for i, weight in enumerate(weights)}
    parts, mirrored = split(digests, shares, seed), split(digests[::-1], shares, seed)
    assert sorted(i for part in parts.values() for i in part) == list(range(count))
    for name, part in parts.items():
        assert abs(len(part) - count * shares[name] / sum(weights)) <= 1
        assert part == sorted(count - 1 - i for i in mirrored[name])


def test_the_failures_of_every_kind_of_source_are_scored_again_without_flags():
    Path("more").mkdir()
    writers.write_csv(teleporting(20), "more/dance0.csv")
    write(teleporting(21), Path("more"), "sonic")
    writers.write_protomotions_library([teleporting(22), dancing(23)], "more/library.pt")
    pe.pack([write(teleporting(24), Path(), "gmr.pkl"), "clips/dance1.npz"], "more/a.motionlib")
    write(teleporting(25), Path(), "bones.csv")
    Path("a.yaml").write_text("[{file: bones.csv, fps: 60, name: renamed, trim_end: 2}]")
    settings = {"fps": 40, "quat_order": "xyzw", "trim_start": 1}
    first = pe.score(mlp_policy(), ["clips", "more", "a.yaml"], out="out", sim="mujoco", **settings)
    failed = {clip.name for clip in first.failed_clips}
    assert {"more/dance0.csv", "sonic", "dance22", "gmr", "renamed"} <= failed
    assert len(failed) < first.num_evaluated

    expected = {key: row for key, row in rows(first).items() if key[0] in failed}
    assert rows(pe.score(mlp_policy(), "out/failed_clips.txt", sim="mujoco")) == expected
    assert set(names(pe.load_motions(["clips", "more", "a.yaml"], only="out/failed_clips.txt", **settings))) == failed


def rewrite(version="1", **changes):
    save_file(load_file("a.motionlib") | changes, "a.motionlib", {"motionlib_version": version})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.truncate("a.motionlib", 5000), "cut short"),
        (lambda: os.truncate("a.motionlib", 0), "cut short"),
        (lambda: rewrite(steps=np.full(10, 1000)), "damaged"),
        (lambda: rewrite(weights=np.full(10, np.nan)), "damaged"),
        (lambda: rewrite(version="2"), "format version 2"),
        (lambda: pe.pack("clips", "a.motionlib", control_fps=60), "pack its clips again with --control-fps 50"),
    ],
)
def test_a_pack_that_cannot_be_used_says_why(damage, message):
    pe.pack("clips", "a.motionlib")
    rewrite()
    assert len(pe.load_motions("a.motionlib")) == 10
    damage()
    with pytest.raises(pe.InputError, match=f"a.motionlib: .*{message}"):
        pe.load_motions("a.motionlib")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "clips/dance0.npz"], "ends in .motionlib"),
        (["--split", "train"], "expected distinct names with shares"),
        (["--split", "a=1,b=-1"], "must be positive"),
        (["--split", "a=99,b=1"], "leave none for 'b'"),
        (["--split", "../a=1"], "goes into a file's name"),
        (["--control-fps", "0"], "the frame rate is 0"),
        (["--trim-start", "-1"], "trim_start"),
    ],
)
def test_bad_arguments_get_one_line_and_write_nothing(capsys, arguments, message):
    assert main(["pack", "clips", "--out", "a.motionlib", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in Path().iterdir()] == ["clips"]


def test_a_failed_write_leaves_the_earlier_pack(monkeypatch):
    pe.pack("clips", "a.motionlib")

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    assert main(["pack", "clips/dance0.npz", "--out", "a.motionlib"]) == 1
    assert len(pe.load_motions("a.motionlib")) == 10
    assert sorted(path.name for path in Path().iterdir()) == ["a.motionlib", "clips"]
