"""Video files, and the index of a result's media."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import protomotions_eval as pe
from protomotions_eval.rendering.video import write_image, write_video
from protomotions_eval.results.media import MediaItem, add_media, clear_media, media_path, read_media
from tests.support.pictures import decoded


@pytest.mark.parametrize(("size", "fps"), [((32, 48), 25), ((33, 47), 50 / 3)])
@pytest.mark.slow
def test_a_video_has_the_frames_the_rate_and_the_format_that_browsers_play(tmp_path, size, fps):
    colours = [(20 * i, 60, 250 - 20 * i) for i in range(12)]
    write_video(path := tmp_path / "new/a:b.mp4", (np.full((*size, 3), it, np.uint8) for it in colours), fps)
    assert decoded(path).mean(axis=(1, 2)) == pytest.approx(np.array(colours), abs=4)
    with av.open(str(path)) as file:
        (stream,) = file.streams
        assert (stream.codec_context.name, stream.codec_context.pix_fmt, file.duration) == (
            "h264",
            "yuv420p",
            round(12e6 / fps),
        )
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


@pytest.mark.slow
def test_a_video_that_breaks_off_leaves_the_earlier_file(tmp_path):
    def frames():
        yield from np.zeros((80, 16, 16, 3), np.uint8)
        raise KeyboardInterrupt

    (path := tmp_path / "a.mp4").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        write_video(path, frames(), 25)
    with pytest.raises(ValueError, match="at least one frame"):
        write_video(path, [], 25)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_picture_keeps_every_pixel(tmp_path):
    image = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
    write_image(tmp_path / "a.png", image)
    assert np.array_equal(Image.open(tmp_path / "a.png"), image)


@given(st.lists(st.text(st.characters()), unique=True))
@pytest.mark.slow
def test_any_label_gets_a_plain_name_of_its_own(labels):
    labels = {*labels, "../../x", "<script>", "Walk", "walk", "-rf", "x" * 999, "\udc80"}
    paths = [media_path("result", label, ".mp4") for label in labels]
    assert all(re.fullmatch(r"result/media/[A-Za-z0-9_][A-Za-z0-9_-]{,99}\.mp4", it.as_posix()) for it in paths)
    assert len({path.name.lower() for path in paths}) == len(labels)


def test_the_index_keeps_every_writers_items_and_each_file_once(tmp_path):
    add_media(tmp_path, [MediaItem(file="0.png", caption="earlier")])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: add_media(tmp_path, [MediaItem(file=f"{i}.png", caption="<b>")]), range(16)))
    index = json.loads((tmp_path / "media/index.json").read_text())
    assert (index["format_version"], len(index["items"])) == (1, 16)
    assert index["items"][0] == {"file": "0.png", "caption": "<b>", "clip": None, "repeat": None, "success": None}


def test_clearing_removes_the_listed_files_that_we_named_and_nothing_else(tmp_path):
    clear_media(tmp_path)
    assert not list(tmp_path.iterdir())
    ours, unlisted = (media_path(tmp_path, label, ".mp4") for label in ("ours", "unlisted"))
    add_media(tmp_path, [MediaItem(file=name, caption="") for name in (ours.name, "theirs.mp4")])
    for file in (ours, unlisted, tmp_path / "media/theirs.mp4", tmp_path / ours.name):
        file.touch()
    clear_media(tmp_path)
    assert read_media(tmp_path) == []

    edited = {"format_version": 1, "items": [{"file": f"../{ours.name}", "caption": ""}]}
    (tmp_path / "media/index.json").write_text(json.dumps(edited))
    with pytest.raises(pe.InputError, match=r"index\.json.*remove it"):
        read_media(tmp_path)
    clear_media(tmp_path)
    assert read_media(tmp_path) == []
    assert set(tmp_path.rglob("*.mp4")) == {unlisted, tmp_path / "media/theirs.mp4", tmp_path / ours.name}

    (tmp_path / "media/index.json").write_text('["theirs.mp4"]')
    clear_media(tmp_path)
    assert (tmp_path / "media/index.json").read_text() == '["theirs.mp4"]'
