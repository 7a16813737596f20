"""The pages of the runs that a comparison links to.

A comparison's folder must work when it is copied alone, so it holds a copy of each page that lies outside it, with
that page's videos and pictures.
"""

import hashlib
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from motion_lib.errors import InputError
from protomotions_eval.results import media
from protomotions_eval.results.files import staged, write_atomically
from protomotions_eval.results.report.page import PAGE, has_current_page, media_of
from protomotions_eval.results.report.result import result_page
from protomotions_eval.results.stored import load_result

COPIES = "linked-pages"
_DIGITS = 16  # Of the hash that names a copy's folder.


def place_pages(runs: Iterable[Path], folder: Path) -> dict[Path, Path]:
    """For each run, the folder that holds its page, relative to `folder`. The runs' own folders are only read.

    A run whose metrics or media index cannot be read has no page, and is left out.
    """
    places, root = {}, folder.resolve()
    for run in runs:
        try:
            shown, is_current = media_of(run), has_current_page(run)
            if is_current and run.resolve().is_relative_to(root):
                places[run] = run.resolve().relative_to(root)
                continue
            page = (run / PAGE).read_bytes() if is_current else result_page(run, load_result(run))
        except InputError:
            continue
        # The name follows the content, so the earlier comparison's links stay right until its page is replaced.
        places[run] = Path(COPIES, hashlib.sha256(page).hexdigest()[:_DIGITS])
        if shown:
            _copy_media(run, folder / places[run], [item["file"] for item in shown])
        write_atomically(folder / places[run], {PAGE: page})
    return places


def remove_unlinked_pages(folder: Path, linked: Iterable[Path]) -> None:
    """Removes the copies that earlier comparisons left. Any other file among them stays."""
    for copy in set(folder.glob(f"{COPIES}/{'[0-9a-f]' * _DIGITS}/")) - {folder / place for place in linked}:
        page = copy / PAGE
        if page.is_file() and hashlib.sha256(page.read_bytes()).hexdigest().startswith(copy.name):
            page.unlink()
        media.clear_media(copy)
        for emptied in (copy / media.FOLDER, copy, copy.parent):
            with suppress(OSError):
                emptied.rmdir()


def _copy_media(run: Path, copy: Path, files: list[str]) -> None:
    """The index goes with them, since it tells which files are ours to remove later."""
    names = dict.fromkeys(["index.json", *files])
    with staged(copy / media.FOLDER, names) as staging:
        for name in names:
            shutil.copyfile(run / media.FOLDER / name, staging / name)
