"""Writes a result's whole folder: its files, its videos and pictures, and its page."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from motion_lib.errors import InputError
from motion_lib.paths import user_path
from protomotions_eval.reporting.checkpoints import SWEEP_FILE
from protomotions_eval.reporting.report import write_report
from protomotions_eval.reporting.report.comparison import COMPARISON_FILE
from protomotions_eval.reporting.report.page import PAGE
from protomotions_eval.reporting.terminal import console, print_result
from protomotions_eval.reporting.webhook import notify_result
from protomotions_eval.results.media import check_media, clear_media
from protomotions_eval.results.result import Result
from protomotions_eval.results.stored import RESULT_FILES, result_files
from protomotions_eval.utils.exits import state_on_disk
from protomotions_eval.utils.files import prepare_folder, result_lock, staging_folder, write_together
from protomotions_eval.utils.interrupts import ctrl_c_held
from protomotions_eval.utils.ownership import check_replaceable, is_ours, refuse_inputs


def claim_folder(folder: str | Path, settings: Mapping[str, Any] | None = None) -> Path:
    """Creates the folder, and checks before the run that a result can be written there. See `check_folder`."""
    check_folder(user_path(folder), settings)
    with staging_folder(folder := prepare_folder(folder)):  # This also shows that the file system has locks.
        return folder


def check_folder(folder: Path, settings: Mapping[str, Any] | None = None) -> None:
    """Refuses if a result here would replace a sweep, a comparison, a user's file or a clip list of `settings`."""
    if any(is_ours(folder / name) for name in (SWEEP_FILE, COMPARISON_FILE)):
        raise InputError(f"{folder}: it holds a sweep or a comparison, whose report would be replaced; choose another")
    check_replaceable(folder, (*RESULT_FILES, PAGE))
    check_media(folder)
    refuse_inputs(folder, RESULT_FILES, settings or {})


def publish(result: Result, folder: Path, add_media: Callable[[], object] | None = None) -> None:
    publish_together(folder, {folder: result}, {}, add_media)


def publish_together(
    out: Path, results: Mapping[Path, Result], about: Mapping[str, str], add_media: Callable[[], object] | None = None
) -> None:
    """Writes results with their media and pages. Even if interrupted, it leaves no page or video of an earlier result.

    Another process that writes to these folders waits until all is written.

    Args:
        results: The results by folder, which is `out` itself or a folder in it.
        about: Files for `out` that describe several results.
    """
    pages, lacks_media = [folder / PAGE for folder in results], add_media is not None

    def describe() -> str:
        missing = "its report" if not all(map(Path.exists, pages)) else "all of its videos" if lacks_media else None
        return f"The new result is in {out}{f', without {missing}' if missing else ''}."

    with ExitStack() as afterwards:
        for folder in (out, *results):
            afterwards.enter_context(result_lock(folder))
        for folder in results:  # The folders may have changed during the run.
            check_folder(folder)
        with ctrl_c_held():
            write_together({out: about} | {folder: result_files(result) for folder, result in results.items()})
            state_on_disk.set(describe)
            for folder, result in results.items():
                (folder / PAGE).unlink(missing_ok=True)
                clear_media(folder)
                afterwards.callback(write_report, folder, result)
        if add_media is not None:
            add_media()
            lacks_media = False


def announce(result: Result, folder: str | Path) -> None:
    """Prints the result, and posts it to the webhook if there is one."""
    print_result(result)
    console().print(f"The report is {Path(folder, PAGE)}")
    notify_result(result, Path(folder, PAGE))
