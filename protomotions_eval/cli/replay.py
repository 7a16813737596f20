"""Play one episode of a result again, and film it beside its reference."""

import argparse

from protomotions_eval.cli.settings import overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("result", metavar="RESULT_DIR", help="a folder that `score` wrote, or one run of a sweep")
    parser.add_argument("clip", metavar="CLIP", help="its name in episodes.csv")
    parser.add_argument("--repeat", type=int, metavar="R", help="which episode (default: the first that failed, or 0)")
    parser.add_argument("--seconds", type=float, metavar="S", help="the most that the video shows (default: 8)")
    parser.add_argument("--meshes", metavar="DIR", help="folder of Unitree's STL files for the G1's links")
    parser.add_argument("--out", metavar="FILE", help="an .mp4 to write, instead of adding to the result")
    parser.add_argument(
        "--allow-different", action="store_true", help="film a replay that is not the scored episode, and mark it so"
    )
    moved = parser.add_argument_group("in place of what the result records")
    moved.add_argument("--policy", metavar="FILE", help="where the policy is now")
    moved.add_argument("--motions", nargs="+", action="extend", metavar="PATH", help="where the clip is now")
    moved.add_argument("--robot", metavar="FILE", help="where the robot's MJCF or description is now")
    moved.add_argument("--fps", type=float, metavar="N", help="frame rate of files that store none, such as CSV")
    moved.add_argument("--sim", metavar="NAME", help="simulator")
    moved.add_argument("--device", help="cpu, cuda or cuda:N")
    moved.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a clip or simulator key")


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.reporting.terminal import console
    from protomotions_eval.workflows.replay import checked, replay

    flags = {
        key: getattr(arguments, key) for key in ("repeat", "policy", "meshes", "seconds", "out", "allow_different")
    }
    options = checked(overrides(arguments)) | {key: value for key, value in flags.items() if value is not None}
    replayed = replay(arguments.result, arguments.clip, **options)
    console().print(replayed.caption)
    if replayed.difference is None:
        console().print("The replay agrees with the episode's row.")
    console().print(f"The video is {replayed.video}")
