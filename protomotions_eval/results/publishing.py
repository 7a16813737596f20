"""A result's whole folder: its files, its videos and pictures, and its page."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from motion_lib.errors import InputError
from motion_lib.paths import user_path
from protomotions_eval.results.checkpoints import SWEEP_FILE
from protomotions_eval.results.files import prepare_folder, save_result
from protomotions_eval.results.media import clear_media
from protomotions_eval.results.report import write_report
from protomotions_eval.results.report.comparison import COMPARISON_FILE
from protomotions_eval.results.report.page import PAGE
from protomotions_eval.results.result import Result
from protomotions_eval.runtime.interrupts import ctrl_c_held


def claim_folder(folder: str | Path) -> Path:
    """Call it before the run. Another result there will be replaced, but no page that shows several."""
    if any((user_path(folder) / name).exists() for name in (SWEEP_FILE, COMPARISON_FILE)):
        raise InputError(f"{folder}: it holds a sweep or a comparison, whose report would be replaced; choose another")
    return prepare_folder(folder)


def publish(result: Result, folder: Path, add_media: Callable[[], object] | None = None) -> None:
    """Whatever interrupts it, no page or video is left beside a result that it does not show."""
    with ExitStack() as afterwards:
        with ctrl_c_held():
            save_result(result, folder)
            afterwards.enter_context(_saying_what_is_left(folder, add_media is not None))
            (folder / PAGE).unlink(missing_ok=True)
            clear_media(folder)
            afterwards.callback(write_report, folder, result)
        if add_media is not None:
            add_media()


@contextmanager
def _saying_what_is_left(folder: Path, has_media: bool) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        missing = "its report" if not (folder / PAGE).exists() else "all of its videos" if has_media else None
        error.add_note(f"The new result is in {folder}{f', without {missing}' if missing else ''}.")
        raise
