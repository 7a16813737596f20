"""The end of a command that gave one result."""

from pathlib import Path

from protomotions_eval.results.report.page import PAGE
from protomotions_eval.results.result import Result
from protomotions_eval.results.terminal import console, print_result
from protomotions_eval.results.webhook import notify_result


def announce(result: Result, folder: str | Path) -> None:
    print_result(result)
    console().print(f"The report is {Path(folder, PAGE)}")
    notify_result(result, Path(folder, PAGE))
