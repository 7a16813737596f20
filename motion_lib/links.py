"""Symbolic links, followed one step at a time."""

from pathlib import Path

_MAX_LINKS = 40  # As in Linux, which refuses to open a longer chain.


def link_chain(path: Path) -> list[Path]:
    """Every name of a file, from `path` itself to the target of its last link.

    Files that belong together can lie beside any of these names. In Hugging Face's cache, for example, they lie
    beside the link in a snapshot, whose target is a blob with no name of its own. `Path.resolve` would skip that link.
    """
    chain = [path]
    while chain[-1].is_symlink() and len(chain) <= _MAX_LINKS:
        chain.append(chain[-1].parent / chain[-1].readlink())
    return chain
