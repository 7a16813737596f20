"""What a sweep found, for the caller, the terminal and the webhook."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from rich import box
from rich.table import Column, Table

from motion_lib.wording import counted
from protomotions_eval.results.checkpoints import Pooled
from protomotions_eval.results.terminal import interval_text


class Success(NamedTuple):
    """Under the primary rule, over all seeds and repeats."""

    rate: float
    interval_95: list[float]
    episodes: int

    @classmethod
    def of(cls, pooled: Pooled) -> Self:
        success = pooled.success()
        return cls(success.mean, success.interval, len(pooled.column("repeat")))

    def __str__(self) -> str:
        return f"{self.rate:.1%} ({interval_text(self.interval_95)})"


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
