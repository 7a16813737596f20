"""A result's whole folder: its files, its videos and pictures, and its page."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from motion_lib.errors import InputError
from motion_lib.paths import user_path
from protomotions_eval.results.checkpoints import SWEEP_FILE
from protomotions_eval.results.files import prepare_folder, result_files, write_together
from protomotions_eval.results.media import clear_media
from protomotions_eval.results.report import write_report
from protomotions_eval.results.report.comparison import COMPARISON_FILE
from protomotions_eval.results.report.page import PAGE
from protomotions_eval.results.result import Result
from protomotions_eval.runtime.aftermath import what_is_left
from protomotions_eval.runtime.interrupts import ctrl_c_held


def claim_folder(folder: str | Path) -> Path:
    """Call it before the run. Another result there will be replaced, but no page that shows several."""
    if any((user_path(folder) / name).exists() for name in (SWEEP_FILE, COMPARISON_FILE)):
        raise InputError(f"{folder}: it holds a sweep or a comparison, whose report would be replaced; choose another")
    return prepare_folder(folder)


def publish(result: Result, folder: Path, add_media: Callable[[], object] | None = None) -> None:
    publish_together(folder, {folder: result}, {}, add_media)


def publish_together(
    out: Path, results: Mapping[Path, Result], about: Mapping[str, str], add_media: Callable[[], object] | None = None
) -> None:
    """Whatever interrupts it, no page, video or file is left beside a result that it does not show.

    Args:
        results: By folder. That is `out` itself for a single one, and a folder in it for each of several.
        about: Files for `out` that describe several results.
    """
    pages, lacks_media = [folder / PAGE for folder in results], add_media is not None

    def describe() -> str:
        missing = "its report" if not all(map(Path.exists, pages)) else "all of its videos" if lacks_media else None
        return f"The new result is in {out}{f', without {missing}' if missing else ''}."

    with ExitStack() as afterwards:
        with ctrl_c_held():
            write_together({out: about} | {folder: result_files(result) for folder, result in results.items()})
            what_is_left.set(describe)
            for folder, result in results.items():
                (folder / PAGE).unlink(missing_ok=True)
                clear_media(folder)
                afterwards.callback(write_report, folder, result)
        if add_media is not None:
            add_media()
            lacks_media = False
