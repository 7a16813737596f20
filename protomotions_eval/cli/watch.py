"""Score each new checkpoint in a trainer's folder, write TensorBoard curves and name the best."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from motion_lib.errors import InputError, counted
from protomotions_eval.cli.settings import add_score_flags, overrides

if TYPE_CHECKING:
    from protomotions_eval.workflows.scoreboard import Scoreboard, Scored


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN_DIR", help="the folder in which the trainer saves its checkpoints")
    parser.add_argument("--out", metavar="DIR", help="folder for the results and curves (default: RUN_DIR/watch)")
    parser.add_argument(
        "--pattern",
        metavar="GLOB",
        help="the checkpoints in RUN_DIR (default: the first of model_*.pt, *.safetensors, *.onnx, *.pt to match)",
    )
    parser.add_argument("--once", action="store_true", help="score the checkpoints that are there, and exit")
    parser.add_argument(
        "--interval",
        type=float,
        default=2.0,
        metavar="SECONDS",
        help="time between polls; a file is read once two polls find it unchanged (default: 2)",
    )
    add_score_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.reporting.terminal import cap_note, console
    from protomotions_eval.workflows.watch import watch

    screen, broken = console(), set()
    latest: Scoreboard | None = None

    def show(scored: "Scored", board: "Scoreboard") -> None:
        nonlocal latest
        latest = board
        screen.print(_line(scored) + ("; the best so far" if scored is board.best else ""))

    def report(path: Path, error: InputError) -> None:
        broken.add(path)
        console(stderr=True).print(f"not scored: {error}")

    own = {"out": arguments.out, "pattern": arguments.pattern, "once": arguments.once, "interval": arguments.interval}
    settings = overrides(arguments, *own, "run", "on_scored", "on_broken")
    if not arguments.once:
        screen.print(f"Watching {arguments.folder}. Ctrl-C stops; a restart carries on.")
    try:
        latest = watch(arguments.folder, on_scored=show, on_broken=report, config=arguments.config, **own, **settings)
    finally:  # Without --once, the watch ends only by Ctrl-C.
        if latest is not None and latest.best is not None:
            screen.print(f"Best of {len(latest.scored):,}: {_line(latest.best)}")
            if (cap := latest.settings["max_steps"]) is not None:
                screen.print(cap_note(cap))
            screen.print(f"The best is kept as {latest.best_checkpoint}")
            screen.print(f"For the curves: tensorboard --logdir {latest.folder}")
    if broken:
        raise InputError(f"{counted(len(broken), 'checkpoint')} could not be scored; see above")


def _line(scored: "Scored") -> str:
    error = "" if scored.local_pos_error is None else f", local_pos_error {scored.local_pos_error:.4f} m"
    return (
        f"{scored.checkpoint} (iteration {scored.iteration:,}): "
        f"success {scored.success_rate:.1%}, progress {scored.progress:.1%}{error}"
    )
