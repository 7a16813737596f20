"""Writes videos and images that browsers show. An image is uint8 RGB [height, width, 3], with row 0 at the top."""

from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from protomotions_eval.utils.files import staged
from protomotions_eval.utils.ownership import refuse_foreign

_SMPTE170M = 6  # FFmpeg's number for the matrix with which it converts RGB. Without the tag, players guess by size.
_COMMENT = "Written by protomotions-eval"
# Release 0.2.0 wrote no comment. Its replays have one of these sizes, and x264 notes these options in the first frame.
_UNMARKED_SIZES, _UNMARKED_OPTIONS = ((640, 360), (1280, 720)), (b" subme=2 ", b" rc_lookahead=10 ", b" crf=21.0 ")


def write_video(path: str | Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """Writes an H.264 MP4. Each frame is encoded as it comes, and the file appears only when it is complete."""
    import av

    path, images = Path(path), map(_with_even_sides, frames)
    if (first := next(images, None)) is None:
        raise ValueError(f"{path}: a video needs at least one frame")
    with (
        staged(path.parent, [path.name]) as staging,
        # With its index at the front, a file plays before all of it has arrived.
        av.open(str(staging.absolute() / path.name), "w", format="mp4", options={"movflags": "faststart"}) as file,
    ):
        file.metadata["comment"] = _COMMENT
        stream = file.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"crf": "21", "preset": "veryfast"})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt, codec.colorspace = *first.shape[:2], "yuv420p", _SMPTE170M
        for image in chain([first], images):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        file.mux(stream.encode())


def check_video_replaceable(path: Path) -> None:
    """Raises `InputError` for a file that `write_video` did not write. Call it first on a user's path."""
    refuse_foreign(path, _is_our_video)


def write_image(path: str | Path, image: np.ndarray) -> None:
    """Writes a PNG."""
    path = Path(path)
    with staged(path.parent, [path.name]) as staging:
        Image.fromarray(image).save(staging / path.name, format="png")


def _is_our_video(path: Path) -> bool:
    import av

    # The format is fixed, so that a playlist with this suffix cannot make FFmpeg open other files.
    with suppress(av.FFmpegError, UnicodeError), av.open(str(path.absolute()), format="mp4") as file:
        if "comment" in file.metadata or len(file.streams) != 1 or not file.streams.video:
            return file.metadata.get("comment") == _COMMENT
        codec, first = file.streams.video[0].codec_context, bytes(next(file.demux()))
        has_our_format = (codec.width, codec.height) in _UNMARKED_SIZES and codec.colorspace == _SMPTE170M
        return has_our_format and all(option in first for option in _UNMARKED_OPTIONS)
    return False


def _with_even_sides(image: np.ndarray) -> np.ndarray:
    """Pads an image to even sides. Browsers play only 4:2:0 video, which stores one colour for each 2 x 2 pixels."""
    height, width, _ = image.shape
    return np.pad(image, [(0, height % 2), (0, width % 2), (0, 0)], mode="edge")
