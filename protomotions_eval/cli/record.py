"""Record a task's or a tracker's episodes as a LeRobot dataset."""

import argparse

from motion_lib.errors import counted
from protomotions_eval.cli.settings import add_score_flags, overrides
from protomotions_eval.cli.task import add_task_flags, task_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True, metavar="task|tracker")
    task = kinds.add_parser("task", help="a camera task's images, states and semantic_v3 actions")
    task.epilog = "--seed defaults to 1000000 here, so that the recorded episodes differ from the scored ones."
    task.add_argument("task", metavar="NAME", help="touch, navigate, or a task that another package has registered")
    task.add_argument("--policy", nargs="+", default="expert", metavar="PATH|URL", help="default: the task's expert")
    task.add_argument("--video", action="store_true", help="store lossy video instead of PNG images")
    tracker = kinds.add_parser("tracker", help="a tracker's observations, actions and poses on clips")
    tracker.add_argument("policy", metavar="POLICY", help="a tracker, as for score")
    for kind, add_flags in ((task, add_task_flags), (tracker, add_score_flags)):
        kind.add_argument("--out", required=True, metavar="DIR", help="a new folder for the dataset")
        kind.add_argument("--keep-failures", action="store_true", help="record the failed episodes too")
        add_flags(kind)


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.reporting.terminal import console, print_result
    from protomotions_eval.workflows.record import record_task, record_tracker

    settings = (task_settings if arguments.kind == "task" else overrides)(arguments, "keep_failures", "video")
    settings |= {key: getattr(arguments, key) for key in ("out", "keep_failures", "config")}
    if arguments.kind == "task":
        recorded = record_task(arguments.task, arguments.policy, video=arguments.video, progress=True, **settings)
    else:
        recorded = record_tracker(arguments.policy, progress=True, **settings)
    print_result(recorded.result)
    console().print(f"{arguments.out} has {counted(recorded.episodes, 'episode')} and {recorded.frames:,} frames")
