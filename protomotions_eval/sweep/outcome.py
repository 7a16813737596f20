"""What a sweep found, for the caller, the terminal and the webhook."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

from rich import box
from rich.table import Column, Table

from motion_lib.wording import counted
from protomotions_eval.results.statistics import wilson_interval
from protomotions_eval.sweep.folder import Done


class Success(NamedTuple):
    """Under the primary rule, over all seeds and repeats."""

    rate: float
    interval_95: list[float]
    episodes: int

    @classmethod
    def over(cls, runs: Sequence[Done]) -> Self:
        """Seeds and repeats play the same clips again, so the clip is the unit. A task has other episodes each seed."""
        rate = fmean(run.success_rate for run in runs)
        clips = sum({run.library: run.num_clips for run in runs}.values())
        return cls(rate, wilson_interval(rate, clips), sum(run.num_episodes for run in runs))

    def __str__(self) -> str:
        return "{:.1%} ({:.1%} to {:.1%})".format(self.rate, *self.interval_95)


@dataclass(frozen=True)
class SweepResult:
    report: Path
    modes: list[str]
    success: dict[str, dict[str, Success]]
    """By label and mode. A mode is left out unless all of its seeds were scored."""
    errors: dict[str, str]
    """By label, why a checkpoint could not be scored."""
    num_scored: int
    """Runs that this call scored."""
    num_kept: int
    """Runs that it found done."""

    def table(self) -> Table:
        """Mode by mode, the best first. A column for each mode would not fit a terminal."""
        names = Column("Mode", overflow="fold"), Column("Checkpoint", overflow="fold")
        table = Table(*names, Column("Success (95% interval)", no_wrap=True), box=box.SIMPLE_HEAD, show_edge=False)
        for mode in self.modes:
            rates = {label: by_mode[mode].rate if mode in by_mode else -1 for label, by_mode in self.success.items()}
            for place, label in enumerate(sorted(rates, key=rates.__getitem__, reverse=True)):
                table.add_row("" if place else mode, label, str(self.success[label].get(mode, "error")))
        return table

    def lines(self) -> list[str]:
        """Errors first, then the best checkpoints first, since a long post is cut."""
        whole = {label: by_mode for label, by_mode in self.success.items() if label not in self.errors}
        ranked = sorted(whole, key=lambda label: -sum(success.rate for success in whole[label].values()))
        return [
            f"Sweep of {counted(len(self.success), 'checkpoint')}: success with its 95% interval",
            *(f"{label}: error: {message}" for label, message in self.errors.items()),
            *(f"{label}: " + ", ".join(f"{mode} {it}" for mode, it in whole[label].items()) for label in ranked),
        ]
