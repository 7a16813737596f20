"""Expands, walks and matches users' paths, follows links, and gives files distinct names."""

import glob
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

_MAX_LINKS = 40  # Linux refuses to open a longer chain of links.


def user_path(path: str | Path) -> Path:
    """Expands `~` to the home folder. Unlike `Path.expanduser`, it leaves a file name such as `~old.csv` alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder at or under `top` with its file names, without hidden ones such as macOS's "._" files.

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
        return is_new and not _points_to_ancestor(folder) and not real_top.is_relative_to(folder.resolve())

    for parent, folders, files in os.walk(top, followlinks=True):
        folders[:] = [name for name in sorted(folders) if not name.startswith(".") and is_searched(Path(parent, name))]
        yield Path(parent), [name for name in files if not name.startswith(".")]


def matching(pattern: Path) -> Iterator[Path]:
    """Yields the paths that match a shell pattern. `**` uses `walk`, because `glob` would follow cyclic links.

    A `**` at the end gives only the folder before it, which stands for all that it holds.
    """
    if "**" not in pattern.parts:
        found = map(Path, glob.iglob(str(pattern)))  # noqa: PTH207
        yield from (path for path in found if not (path.is_symlink() and _points_to_ancestor(path)))
        return
    place = pattern.parts.index("**")
    before, after = pattern.parts[:place], pattern.parts[place + 1 :]
    for top in map(Path, glob.iglob(str(Path(*before)))):  # noqa: PTH207
        if not after:
            yield top
            continue
        for folder, _ in walk(top):
            yield from matching(Path(glob.escape(str(folder)), *after))


def _points_to_ancestor(link: Path) -> bool:
    """Returns whether a link's target is a folder that holds the link."""
    return link.is_dir() and link.parent.resolve().is_relative_to(link.resolve())


def link_chain(path: Path) -> list[Path]:
    """Returns every name of a file, from `path` itself to the target of its last link.

    Files that belong together can lie beside any of these names. In Hugging Face's cache, for example, they lie
    beside the link in a snapshot, whose target is a blob with no name of its own. `Path.resolve` would skip that link.
    """
    chain = [path]
    while chain[-1].is_symlink() and len(chain) <= _MAX_LINKS:
        chain.append(chain[-1].parent / chain[-1].readlink())
    return chain


def distinct_names(clips: Sequence[tuple[str, tuple[str, ...]]]) -> list[str]:
    """Returns a distinct name for each pair of (preferred name, path parts).

    Clips that share a name get as much of their paths as tells them apart, and a number if that is not enough.
    """
    paths = defaultdict(set)
    for wanted, parts in clips:
        paths[wanted].add(parts)
    shared = {wanted: _shared_folders(parts) for wanted, parts in paths.items()}
    names = [wanted if len(paths[wanted]) == 1 else "/".join(parts[shared[wanted] :]) for wanted, parts in clips]
    seen: Counter[str] = Counter()
    for index, name in enumerate(names):
        seen[name] += 1
        if seen[name] > 1:
            names[index] = f"{name}#{seen[name]}"
    return names


def _shared_folders(paths: set[tuple[str, ...]]) -> int:
    levels = zip(*(parts[:-1] for parts in paths), strict=False)
    return sum(1 for _ in takewhile(lambda folders: len(set(folders)) == 1, levels))
