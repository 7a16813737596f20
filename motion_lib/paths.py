"""Paths as users type them, and searches that end however folders are linked."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path


def user_path(path: str | Path) -> Path:
    """With `~` as the home folder. Unlike `Path.expanduser`, it takes a name such as `~old.csv` for a file's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder at or under `top` with the names of its files. Hidden ones, such as macOS's "._", are left out.

    A link to a folder is followed once, and not at all if it leads to a folder that the search is already inside.
    """
    followed: set[Path] = set()
    real_top = top.resolve()

    def is_searched(folder: Path) -> bool:
        if not folder.is_symlink():
            return True
        link = folder.parent.resolve() / folder.name
        is_new = link not in followed
        followed.add(link)
        return is_new and not _leads_back(folder) and not real_top.is_relative_to(folder.resolve())

    for parent, folders, files in os.walk(top, followlinks=True):
        folders[:] = [name for name in sorted(folders) if not name.startswith(".") and is_searched(Path(parent, name))]
        yield Path(parent), [name for name in files if not name.startswith(".")]


def matching(pattern: Path) -> Iterator[Path]:
    """The paths that match a shell pattern. `glob`'s own `**` would follow links in circles, so it is a `walk`.

    A `**` at the end gives only the folder before it, which stands for all that it holds.
    """
    if "**" not in pattern.parts:
        found = map(Path, glob.iglob(str(pattern)))  # noqa: PTH207
        yield from (path for path in found if not (path.is_symlink() and _leads_back(path)))
        return
    place = pattern.parts.index("**")
    before, after = pattern.parts[:place], pattern.parts[place + 1 :]
    for top in map(Path, glob.iglob(str(Path(*before)))):  # noqa: PTH207
        if not after:
            yield top
            continue
        for folder, _ in walk(top):
            yield from matching(Path(glob.escape(str(folder)), *after))


def _leads_back(link: Path) -> bool:
    """Whether a link's target is a folder that holds the link."""
    return link.is_dir() and link.parent.resolve().is_relative_to(link.resolve())
