"""Clip names that are short and tell clips apart."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile


def distinct_names(clips: Sequence[tuple[str, tuple[str, ...]]]) -> list[str]:
    """A name for each (wanted name, parts of its path).

    Clips that want one name get as much of their paths as tells them apart, and a number if that is not enough.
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
