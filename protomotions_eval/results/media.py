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

from filelock import FileLock
from pydantic import Field, ValidationError

from motion_lib.errors import InputError
from protomotions_eval.config import Config, explain
from protomotions_eval.results import files

FOLDER, _INDEX = "media", "index.json"


class MediaItem(Config):
    file: str = Field(pattern=r"^\w[\w.-]*\.(mp4|png)$")
    """A name in `media/`."""
    caption: str
    clip: str | None = None
    repeat: int | None = None
    success: bool | None = None


class _Index(Config):
    format_version: Literal[1] = 1
    items: list[MediaItem]


def media_path(folder: str | Path, label: str, suffix: Literal[".mp4", ".png"]) -> Path:
    """A place in the result `folder`. Whatever the label holds, the name is safe on any disk and in a URL, and is
    another for each label."""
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
    media = Path(folder, FOLDER)
    files.prepare_folder(media)
    with FileLock(media / ".lock"):  # Several replays of one result may end at once.
        by_file = {item.file: item for item in (*read_media(folder), *items)}
        text = json.dumps(_Index(items=list(by_file.values())).model_dump(), indent=2) + "\n"
        files.write_atomically(media, {_INDEX: text})


def clear_media(folder: str | Path) -> None:
    """Call this before a new result replaces the folder's. Files that the index does not list are the user's own."""
    items = []
    with suppress(InputError):
        items = read_media(folder)
    if Path(folder, FOLDER).is_dir():
        for name in (_INDEX, *(item.file for item in items)):
            Path(folder, FOLDER, name).unlink(missing_ok=True)
