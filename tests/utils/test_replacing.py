"""Commands replace only what this package wrote, clean up after killed writers, and do not mix two results."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import onnx
import pytest

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.rendering.video import check_video_replaceable, write_video
from protomotions_eval.reporting.publishing import claim_folder, publish
from protomotions_eval.results.media import MediaItem, add_media, media_path, read_media
from protomotions_eval.utils.files import remove_unfinished, write_atomically
from protomotions_eval.utils.ownership import has_fixed_name, is_ours
from protomotions_eval.workflows.score import Scorer
from protomotions_eval.workflows.task import TaskScorer
from tests.support.commands import CLIPS, RELEASED, contents

POLICY = RELEASED / "last.safetensors"
QUICK = {"sim": "mujoco", "repeats": 1}
USERS_FILES = {
    "summary.json": '{"accuracy": 0.9}',
    "episodes.csv": "clip,reward\nwalk,3\n",
    "failed_clips.txt": "walk.csv\n",
    "report.html": "<!doctype html><title>Notes on protomotions-eval runs</title>",
    "media/index.json": '{"items": []}',
    "comparison.json": '{"baseline": "mine"}',
    "sim2sim.json": "{}",
    "differences.csv": "a,b\n",
    "differing_clips.txt": "walk.csv\n",
}
OF_A_RESULT = list(USERS_FILES)[:5]


@pytest.fixture(scope="module")
def results():
    return [pe.score(POLICY, CLIPS[1], max_steps=steps, **QUICK) for steps in (20, 3)]


@pytest.fixture
def no_run(monkeypatch):
    """A refusal must come before the long work."""
    monkeypatch.setattr(Scorer, "score", lambda *unused: pytest.fail("it scored"))
    monkeypatch.setattr(TaskScorer, "score", lambda *unused: pytest.fail("it scored"))
    monkeypatch.setattr("protomotions_eval.workflows.replay.stored_policy", lambda *unused: pytest.fail("it replayed"))


def put(folder, name):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(USERS_FILES[name.removeprefix("warp/")])
    return path


def assert_refused(words, path, capsys):
    before = contents(path.parent)
    assert main(list(map(str, words))) == 2
    assert f"{path}: it is not a file that protomotions-eval wrote" in capsys.readouterr().err
    assert contents(path.parent) == before


@pytest.mark.parametrize(
    ("words", "name"),
    [
        *((["score", POLICY, *CLIPS], name) for name in OF_A_RESULT),
        (["task", "touch", "--policy", "expert", "--episodes", 1], "report.html"),
        *((["sim2sim", POLICY, *CLIPS], name) for name in (*list(USERS_FILES)[-3:], "warp/summary.json")),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_a_users_file_is_refused_before_the_run(tmp_path, capsys, no_run, words, name):
    assert_refused([*words, "--out", tmp_path], put(tmp_path, name), capsys)


@pytest.mark.parametrize("name", ["report.html", "comparison.json"])
def test_compare_replaces_its_own_files_and_no_others(tmp_path, capsys, results, name):
    pe.save_result(results[0], tmp_path / "a")
    words = ["compare", str(tmp_path / "a"), "--out", str(out := tmp_path / "out")]
    assert [main(words), main(words)] == [0, 0]
    assert_refused(words, put(out, name), capsys)


def test_the_python_functions_refuse_too(tmp_path, results):
    pe.save_result(results[0], tmp_path)
    put(tmp_path, "report.html")
    before = contents(tmp_path)
    for write in (lambda: pe.write_report(tmp_path), lambda: publish(results[1], tmp_path)):
        with pytest.raises(pe.InputError, match=r"report\.html: it is not a file that"):
            write()
    assert contents(tmp_path) == before

    # A user's collection of our summaries holds all of their keys.
    (tmp_path / "summary.json").write_text(collected := json.dumps({"first": results[0].summary()}))
    with pytest.raises(pe.InputError, match=r"summary\.json: it is not a file that"):
        pe.save_result(results[1], tmp_path)
    assert (tmp_path / "summary.json").read_text() == collected


@pytest.mark.parametrize("make", [Path.mkdir, os.mkfifo, lambda path: path.symlink_to("elsewhere")])
def test_what_is_no_file_is_not_ours(tmp_path, make):
    make(tmp_path / "summary.json")
    with pytest.raises(pe.InputError, match="not a file that"):
        claim_folder(tmp_path)


def test_the_files_of_every_release_are_ours(tmp_path, results):
    stored = [path for path in RELEASED.parent.rglob("*") if has_fixed_name(path)]
    assert stored
    assert [path for path in stored if not is_ours(path)] == []

    # Neither a spreadsheet nor a download that broke off makes them the user's.
    shutil.copytree(RELEASED / "results", tmp_path, dirs_exist_ok=True)
    table, summary = tmp_path / "episodes.csv", tmp_path / "summary.json"
    table.write_text(table.read_text().replace(",", ";"), "utf-8-sig")
    summary.write_bytes(summary.read_bytes()[:200])
    publish(results[1], claim_folder(tmp_path))
    assert pe.load_result(tmp_path).summary["max_steps"] == 3


@pytest.mark.parametrize("key", ["motions", "only", "exclude"])
def test_the_list_that_chose_the_clips_is_not_replaced(tmp_path, results, key):
    pe.save_result(results[0], tmp_path)
    listed, before = tmp_path / "failed_clips.txt", contents(tmp_path)
    settings = {"motions": [CLIPS[1]], key: [str(listed)]}
    again = pe.score(POLICY, max_steps=3, **settings, **QUICK)
    for write in (lambda: pe.save_result(again, tmp_path), lambda: claim_folder(tmp_path, settings)):
        with pytest.raises(pe.InputError, match=rf"failed_clips\.txt: it is an input \({key}\)"):
            write()
    assert contents(tmp_path) == before
    pe.save_result(again, tmp_path / "again")


def test_export_replaces_its_own_file_and_no_other(tmp_path, capsys):
    words = ["export", str(POLICY), "--out", str(out := tmp_path / "policy.onnx")]
    assert [main(words), main(words), main([*words[:-1], f"{tmp_path}/\x1b[2J.onnx"])] == [0, 0, 0]
    assert capsys.readouterr().out.endswith("/\\x1b[2J.onnx\n")
    model = onnx.load(out)
    del model.metadata_props[:]
    onnx.save(model, out)
    assert_refused(words, out, capsys)


def encode(path, size, **options):
    """With no options, as release 0.2.0 did."""
    with av.open(str(path), "w", options={"movflags": "faststart"}) as file:
        stream = file.add_stream("libx264", 25, {"crf": "21", "preset": "veryfast"} | options)
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt, codec.colorspace = *size, "yuv420p", 6
        file.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((*size, 3), np.uint8), format="rgb24")))
        file.mux(stream.encode())


def test_replay_replaces_our_videos_and_no_others(tmp_path, capsys, results, no_run):
    pe.save_result(results[0], tmp_path)
    video = tmp_path / "video.mp4"
    write_video(video, np.zeros((2, 16, 16, 3), np.uint8), 25)
    check_video_replaceable(video)
    check_video_replaceable(next(RELEASED.parent.glob("0.2.0/results/media/*.mp4")))
    encode(video, (360, 640))
    check_video_replaceable(video)

    words = ["replay", tmp_path, results[0].episodes.clips[0].name]
    for make in (
        lambda: encode(video, (360, 640), crf="23"),
        lambda: encode(video, (48, 64)),
        lambda: video.write_text("no video"),
    ):
        make()
        assert_refused([*words, "--out", video], video, capsys)
    assert_refused(words, put(tmp_path, "report.html"), capsys)


@pytest.mark.slow
def test_a_second_result_waits_for_the_firsts_videos_and_then_replaces_all(tmp_path, results):
    filming, may_end = threading.Event(), threading.Event()

    def film():
        filming.set()
        assert may_end.wait(60)
        write_video(video := media_path(tmp_path, "first", ".mp4"), np.zeros((2, 16, 16, 3), np.uint8), 25)
        add_media(tmp_path, [MediaItem(file=video.name, caption="")])

    with ThreadPoolExecutor() as pool:
        first = pool.submit(publish, results[0], tmp_path, film)
        assert filming.wait(60)
        second = pool.submit(publish, results[1], tmp_path)
        threading.Timer(1, may_end.set).start()  # Time for the second to go ahead, if nothing holds it back.
        first.result(), second.result()
    page = (tmp_path / "report.html").read_text()
    assert pe.load_result(tmp_path).summary["max_steps"] == 3
    assert (read_media(tmp_path), list(tmp_path.rglob("*.mp4"))) == ([], [])
    assert pe.write_report(tmp_path, results[1]).read_text() == page


@pytest.mark.slow
def test_a_second_result_does_not_come_between_the_files_of_the_first(tmp_path, results, monkeypatch):
    replace, second = Path.replace, threading.Thread(target=pe.save_result, args=(results[1], tmp_path))

    def let_the_second_try(path, target):
        if path.name == "summary.json" and second.ident is None:
            second.start()
            second.join(1)
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", let_the_second_try)
    pe.save_result(results[0], tmp_path)
    second.join()
    assert pe.load_result(tmp_path).summary["max_steps"] == 3


WRITER = """
import pathlib, sys
from protomotions_eval.utils.files import staging_folder
with staging_folder(pathlib.Path(sys.argv[1])) as staging:
    (staging / "half").write_text("half")
    print(staging, flush=True)
    sys.stdin.read()
"""


def age(folder):
    for path in (folder, *folder.iterdir()):
        os.utime(path, (0, time.time() - 2 * 24 * 3600))


@pytest.mark.slow
def test_the_next_writer_removes_a_killed_writers_folder_but_no_live_ones(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", WRITER, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as writer:
        staging = Path(writer.stdout.readline().strip())
        age(staging)
        write_atomically(tmp_path, {"a": "text"})
        remove_unfinished(tmp_path)
        assert (staging / "half").exists()
        (staging / "half").touch()
        writer.kill()
    write_atomically(tmp_path, {"a": "text"})
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_folder_whose_lock_proves_nothing_is_removed_once_it_has_been_idle_for_a_day(tmp_path):
    released, remote, users = (tmp_path / f".writing-{name}" for name in ("k3j_2x9a", "k3j_2x9b.tmp", "my-notes"))
    for folder in (released, remote, users):
        folder.mkdir()
    (remote / ".lock").touch()
    (remote / ".host").write_text("another node")
    write_atomically(tmp_path, {"a": "text"})
    assert set(tmp_path.glob(".*")) == {released, remote, users}
    for folder in (released, remote, users):
        age(folder)
    write_atomically(tmp_path, {"a": "text"})
    assert set(tmp_path.glob(".*")) == {users}
