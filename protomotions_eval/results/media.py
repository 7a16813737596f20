"""The videos and pictures of a result: files in its `media/` folder, and the index that lists them for its page.

Write a file to `media_path(...)`, then list it with `add_media`. A file that is not listed is not shown.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from motion_lib.errors import InputError
from protomotions_eval.utils.config import Config, explain
from protomotions_eval.utils.files import remove_abandoned, result_lock, write_atomically
from protomotions_eval.utils.ownership import check_replaceable, is_ours

FOLDER, _INDEX = "media", "index.json"
_OWN_NAME = re.compile(r"[\w-]+-[0-9a-f]{8}\.(mp4|png)")  # Matches the names that `media_path` makes.


class MediaItem(Config):
    file: str = Field(pattern=r"^\w[\w.-]*\.(mp4|png)$")
    """The file's name in `media/`."""
    caption: str
    clip: str | None = None
    repeat: int | None = None
    success: bool | None = None


class _Index(Config):
    format_version: Literal[1] = 1
    items: list[MediaItem]


def media_path(folder: str | Path, label: str, suffix: Literal[".mp4", ".png"]) -> Path:
    """Returns a path in the result's `media/` whose name is unique to the label, and safe on disk and in a URL."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", label)[:80].strip("-") or "media"
    digest = hashlib.sha256(label.encode("utf-8", "surrogatepass")).hexdigest()
    return Path(folder, FOLDER, f"{readable}-{digest[:8]}{suffix}")


def read_media(folder: str | Path) -> list[MediaItem]:
    index = Path(folder, FOLDER, _INDEX)
    if not index.is_file():
        return []
    try:
        return _Index.model_validate(json.loads(index.read_bytes())).items
    except ValueError as error:
        problem = explain(error) if isinstance(error, ValidationError) else error
        raise InputError(f"{index}: not an index that this version reads ({problem}); remove it") from None


def add_media(folder: str | Path, items: Iterable[MediaItem]) -> None:
    """Appends to the index. An item whose file is listed already takes the earlier one's place."""
    with result_lock(Path(folder)):  # Several replays of one result may end at once.
        by_file = {item.file: item for item in (*read_media(folder), *items)}
        text = json.dumps(_Index(items=list(by_file.values())).model_dump(), indent=2) + "\n"
        write_atomically(Path(folder, FOLDER), {_INDEX: text})


def check_media(folder: Path) -> None:
    """Refuses a folder in which a file of the user's is in the way of the media or their index."""
    if (folder / FOLDER).is_file():
        raise InputError(f"{folder / FOLDER}: a result needs this name for a folder; move it, or choose another --out")
    check_replaceable(folder / FOLDER, [_INDEX])


def clear_media(folder: str | Path) -> None:
    """Removes our index and the listed files that `media_path` named. Any other file is the user's, even if listed."""
    media, items = Path(folder, FOLDER), []
    remove_abandoned(media)
    if is_ours(media / _INDEX):
        with suppress(InputError):
            items = read_media(folder)
        for name in (_INDEX, *filter(_OWN_NAME.fullmatch, (item.file for item in items))):
            (media / name).unlink(missing_ok=True)
