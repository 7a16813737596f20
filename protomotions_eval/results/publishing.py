"""A result's whole folder: its files, its videos and pictures, and its page."""

from collections.abc import Callable
from pathlib import Path

from protomotions_eval.results.files import save_result
from protomotions_eval.results.media import clear_media
from protomotions_eval.results.report import write_report
from protomotions_eval.results.report.page import PAGE
from protomotions_eval.results.result import Result


def publish(result: Result, folder: Path, add_media: Callable[[], object] | None = None) -> None:
    """Whatever interrupts it, no page or video is left beside a result that it does not show."""
    save_result(result, folder)
    (folder / PAGE).unlink(missing_ok=True)
    clear_media(folder)
    try:
        if add_media is not None:
            add_media()
    finally:
        write_report(folder, result)
