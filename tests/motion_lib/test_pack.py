"""Packed libraries, subsets, splits and lists of failures."""

import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import protomotions_eval as pe
from motion_lib.defects import Defect
from motion_lib.library import ClipInfo, StoredClip
from motion_lib.lists import list_line
from motion_lib.options import split
from motion_lib.sources import names_from
from protomotions_eval.cli import main
from tests.support import clip_writers as writers
from tests.support.clip_writers import dancing, names, write, write_dances
from tests.support.helpers import mlp_policy, rows


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dances(Path("clips"), 10)


def teleporting(seed):
    clip = dancing(seed, 0.4)
    clip.qpos[10:, 2] += 1
    return clip


def test_a_pack_holds_the_very_library():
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
    assert np.array_equal(pickle.loads(pickle.dumps(pe.load_motions("all.motionlib"))).qpos, direct.qpos)
    assert Path("all.motionlib").stat().st_mode == Path("all.yaml").stat().st_mode
    assert rows(pe.score(mlp_policy(), "all.motionlib", sim="mujoco", repeats=1)) == rows(
        pe.score(mlp_policy(), direct, sim="mujoco", repeats=1)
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


def test_a_bad_file_can_be_excluded():
    Path("clips/notes.csv").write_text("name,comment")
    assert len(pe.load_motions("clips", exclude="notes")) == 10


@pytest.mark.parametrize("sources", [["clips"], ["all.motionlib"], ["all.pt"], ["rest.motionlib", "clips/twin.npz"]])
@pytest.mark.parametrize("trim_end", [0, 1])
@pytest.mark.slow
def test_excluding_a_clip_excludes_its_content_under_every_name(sources, trim_end):
    pe.pack("clips", "rest.motionlib")
    writers.write_npz(dancing(3, 0.26), "clips/twin.npz")
    pe.pack("clips", "all.motionlib")
    clips = [dancing(seed, 0.1) for seed in range(10)]
    writers.write_protomotions_library([*clips, replace(clips[3], name="twin")], "all.pt")
    if trim_end and len(sources) > 1:
        shutil.copy("clips/twin.npz", "twin.npz")
        sources = ["rest.motionlib", *pe.pack("twin.npz", "twin.motionlib")]
    for name in ("twin", "dance3"):
        assert names(pe.load_motions(sources, exclude=name, trim_end=trim_end)) == [
            f"dance{i}" for i in range(10) if i != 3
        ]
    assert names(pe.load_motions(sources, only="dance[34]", exclude="twin", trim_end=trim_end)) == ["dance4"]
    assert pe.load_motions(sources, trim_end=trim_end).clips[3].aliases == ("twin",)


def test_an_empty_list_of_failures_is_a_list_of_no_clips():
    assert pe.score(mlp_policy(), "clips", out="out", sim="mujoco", repeats=1, max_steps=1).success_rate == 1
    empty = "out/failed_clips.txt"
    assert len(pe.load_motions("clips", exclude=empty)) == len(pe.load_motions(["clips", empty])) == 10
    assert names(pe.load_motions("clips", only=[empty, "dance1"])) == ["dance1"]
    with pytest.raises(pe.InputError, match="no clips to score: the lists are empty"):
        pe.load_motions(empty)


AWKWARD_NAMES = ["a\tb", "a\\b", "a\nb", "a\u2028b", ' "a" ', "#a", '{"a"}', "a\x1b[2J", "a.b", "a\udcffb\t"]


def test_a_list_of_failures_replays_any_name():
    Path("odd").mkdir()
    for seed, name in enumerate(AWKWARD_NAMES):
        writers.write_npz(teleporting(seed), f"odd/{name}.npz")
    writers.write_sonic(teleporting(20), Path("odd/folder "))
    first = pe.score(mlp_policy(), "odd", out="out", sim="mujoco", repeats=1)
    assert len(first.failed_clips) == len(AWKWARD_NAMES) + 1
    for library in (pe.load_motions("out/failed_clips.txt"), pe.load_motions("odd", only="out/failed_clips.txt")):
        assert [(it.name, it.digest) for it in library.clips] == [(it.name, it.digest) for it in first.failed_clips]


@given(st.text(min_size=1))
def test_a_list_gives_back_the_name_of_a_clip_that_has_no_file(tmp_path_factory, name):
    file = tmp_path_factory.mktemp("list") / "failed_clips.txt"
    file.write_text(list_line(ClipInfo(name, "", None, ())) + "\n", "utf-8")
    assert names_from([str(file)]).exact == {name}


def test_a_list_of_0_2_with_a_tab_or_a_backslash_in_a_path_is_read():
    for seed, name in enumerate(["a\tb", "a\\b", "c\td"]):
        writers.write_npz(dancing(seed), f"{name}.npz")
    Path("old.txt").write_text('a\tb.npz\na\\b.npz\nc\td.npz\t{"name": "c"}\n')
    assert names(pe.load_motions("old.txt")) == ["a\tb", "a\\b", "c"]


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
    first = pe.score(
        mlp_policy(), ["clips", "more", "more/a.motionlib", "a.yaml"], out="out", sim="mujoco", repeats=1, **settings
    )
    failed = {clip.name for clip in first.failed_clips}
    assert {"more/dance0.csv", "sonic", "dance22", "gmr", "renamed"} <= failed
    assert len(failed) < first.num_evaluated

    expected = {key: row for key, row in rows(first).items() if key[0] in failed}
    assert rows(pe.score(mlp_policy(), "out/failed_clips.txt", sim="mujoco", repeats=1)) == expected
    assert (
        set(
            names(
                pe.load_motions(
                    ["clips", "more", "more/a.motionlib", "a.yaml"], only="out/failed_clips.txt", **settings
                )
            )
        )
        == failed
    )


def rewrite(version="1", **changes):
    save_file(load_file("a.motionlib") | changes, "a.motionlib", {"motionlib_version": version})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: os.truncate("a.motionlib", 5000), "cut short"),
        (lambda: os.truncate("a.motionlib", 0), "cut short"),
        (lambda: rewrite(steps=np.full(10, 1000)), "damaged"),
        (lambda: rewrite(weights=np.full(10, np.nan)), "damaged"),
        (lambda: rewrite(version="2", weights=np.zeros(10)), "damaged"),
        (lambda: rewrite(version="3"), "format version 3"),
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


def score_saving(motions, rollouts):
    return pe.score(mlp_policy(), motions, sim="mujoco", repeats=1, save_rollouts=rollouts)


@pytest.mark.parametrize("paths", ["clips", "clips/*", "clips/**"])
@pytest.mark.slow
def test_rollouts_and_packs_in_a_folder_of_clips_are_not_scored_as_clips(paths, caplog):
    pe.pack("clips", "clips/packs/all.motionlib")
    Path("clips/dance3.npz").unlink()
    first, second = (score_saving(paths, "clips/rollouts.motionlib") for _ in range(2))
    assert (rows(first), first.num_evaluated) == (rows(second), 9)
    assert "rollouts.motionlib" in caplog.text
    assert [path.name for path in pe.inspect_motions(paths).passed_over] == ["all.motionlib", "rollouts.motionlib"]
    assert len(pe.load_motions([paths, "clips/rollouts.motionlib"])) == 18


def test_a_folder_of_nothing_but_libraries_gives_the_packed_clips_and_not_the_rollouts():
    pe.pack("clips", "packs/all.motionlib")
    score_saving("packs", "packs/rollouts.motionlib")
    writers.write_version_1(pe.MotionLib([dancing(20)], 50.0), "packs/old_rollouts.motionlib", reading="")
    assert pe.load_motions("packs").digest == pe.load_motions("clips").digest
    assert len(pe.load_motions("packs/*.motionlib")) == 21
    Path("packs/all.motionlib").unlink()
    with pytest.raises(pe.InputError, match=r"to read .*old_rollouts\.motionlib, give its own path"):
        pe.load_motions("packs")


def packed_in(version):
    if version == 1:
        writers.write_version_1(pe.load_motions("clips"), "a.motionlib")
    else:
        pe.pack("clips", "a.motionlib")
    return Path("a.motionlib")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("settings", [{}, {"exclude": "dance0"}, {"trim_end": 1}])
def test_a_zeroed_block_is_an_error_and_no_other_score(version, settings):
    with packed_in(version).open("r+b") as file:
        file.seek(8192)
        file.write(bytes(512))
    with pytest.raises(pe.InputError, match=r"a\.motionlib: the frames of clip dance\d do not match their hash"):
        pe.score(mlp_policy(), "a.motionlib", sim="mujoco", repeats=1, **settings)
    assert main(["inspect", "a.motionlib"]) == 2


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("change", ["replaced", "removed", "rewritten", "emptied"])
@pytest.mark.slow
def test_a_pack_that_changes_while_open_never_gives_other_frames(version, is_used, change):
    file, expected = packed_in(version), pe.load_motions("clips").qpos
    library = pe.load_motions(file)
    if is_used:
        assert np.array_equal(library.qpos, expected)
    other = file.read_bytes().replace(expected[20].tobytes(), expected[21].tobytes())
    if change in ("replaced", "removed"):
        file.unlink()
    if change != "removed":
        file.write_bytes(b"" if change == "emptied" else other)
    if is_used or change in ("replaced", "removed"):
        assert np.array_equal(library.qpos, expected)
    else:
        with pytest.raises(pe.InputError, match=r"a\.motionlib: .*rewritten while open"):
            pe.score(mlp_policy(), library, sim="mujoco", repeats=1)


def test_a_pack_of_version_1_is_checked_for_what_its_release_missed():
    glitched = dancing(1)
    glitched.qpos[0, 0] += 0.1
    writers.write_version_1(pe.MotionLib([dancing(0), glitched], 50.0), "a.motionlib")
    library = pe.load_motions("a.motionlib")
    assert [list(dict(clip.defects)) for clip in library.clips] == [[], ["start_glitch"]]
    assert np.array_equal(library.clip(0).qpos, writers.reference(dancing(0)))
    np.testing.assert_allclose(library.clip(1).qpos, writers.reference(dancing(1).window(1, 99)), atol=1e-6)
    assert pe.load_motions("a.motionlib", only="dance*").clips == library.clips
    assert pe.load_motions("a.motionlib", trim_start=0).digest == pe.MotionLib([dancing(0), glitched], 50.0).digest

    buried = StoredClip.of(writers.y_up(dancing(2)), 50.0, (Defect("under_floor", ""),))
    writers.write_version_1(pe.MotionLib([dancing(0), buried], 50.0), "b.motionlib")
    with pytest.raises(pe.InputError, match="clip dance2: its up axis is y"):
        pe.load_motions("b.motionlib")


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("writer", ["pack", "save_rollouts"])
@pytest.mark.slow
def test_an_input_is_never_overwritten(link, writer):
    write_to = {"pack": pe.pack, "save_rollouts": score_saving}[writer]
    write_to("clips", "a.motionlib")
    write_to("clips", "a.motionlib")  # What was written for the same purpose may be replaced.
    before, out = Path("a.motionlib").read_bytes(), "a.motionlib" if link is None else "link.motionlib"
    if link is not None:
        link("a.motionlib", out)
    shutil.copy("a.motionlib", "0.motionlib")  # Its clips stand in for their duplicates in the other file.
    Path("list.txt").write_text("a.motionlib")
    for inputs in ("a.motionlib", "list.txt", "[0a].motionlib"):
        with pytest.raises(pe.InputError, match="would overwrite its own input"):
            write_to(inputs, out)
    assert Path(out).read_bytes() == before


def test_a_file_that_was_written_for_something_else_is_refused_before_the_work(monkeypatch):
    Path("notes.motionlib").write_text("mine")
    pe.pack("clips", "packed.motionlib")
    writers.write_version_1(pe.load_motions("clips"), "old.motionlib")
    score_saving("clips", "set.test.motionlib")
    before = {file: file.read_bytes() for file in Path().glob("*.motionlib")}
    monkeypatch.setattr(pe.Simulator, "step", None)  # Any simulation would raise a TypeError.
    for name in ("notes", "packed", "old"):
        with pytest.raises(pe.InputError, match=f"{name}.motionlib: .*not known to be written by save_rollouts"):
            score_saving("clips", f"{name}.motionlib")
    Path("clips/broken.csv").touch()  # Reading the clips would give another error.
    for out, shares in (("notes.motionlib", None), ("set.motionlib", {"train": 1, "test": 1})):
        with pytest.raises(pe.InputError, match="not known to be written by `pack`"):
            pe.pack("clips", out, split=shares)
    assert {file: file.read_bytes() for file in Path().glob("*.motionlib")} == before
    pe.pack("clips/dance0.npz", "old.motionlib")
    assert len(pe.load_motions("old.motionlib")) == 1


def test_a_failed_write_leaves_the_earlier_pack(monkeypatch):
    pe.pack("clips", "a.motionlib")

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    assert main(["pack", "clips/dance0.npz", "--out", "a.motionlib"]) == 1
    assert len(pe.load_motions("a.motionlib")) == 10
    assert sorted(path.name for path in Path().iterdir()) == ["a.motionlib", "clips"]
