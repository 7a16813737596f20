"""Play one episode of a result again, and film it beside its reference."""

import argparse

from protomotions_eval.cli.settings import add_flag, overrides


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from protomotions_eval.tasks.config import ScoreConfig

    parser.add_argument("result", metavar="RESULT_DIR", help="a folder that `score` wrote, or one run of a sweep")
    parser.add_argument("clip", metavar="CLIP", help="its name in episodes.csv")
    parser.add_argument("--repeat", type=int, metavar="R", help="which episode (default: the first that failed, or 0)")
    parser.add_argument("--seconds", type=float, metavar="S", help="the video's maximum length (default: 8)")
    parser.add_argument("--meshes", metavar="DIR", help="folder of Unitree's STL files for the G1's links")
    parser.add_argument("--out", metavar="FILE", help="an .mp4 to write, instead of adding to the result")
    parser.add_argument(
        "--allow-different", action="store_true", help="film a replay that is not the scored episode, and mark it so"
    )
    moved = parser.add_argument_group("in place of what the result records")
    moved.add_argument("--policy", metavar="FILE", help="where the policy is now")
    add_flag(moved, ScoreConfig, "motions", help="where the clip is now")
    add_flag(moved, ScoreConfig, "robot", help="where the robot's MJCF or description is now")
    add_flag(moved, ScoreConfig, "fps")
    add_flag(moved, ScoreConfig, "sim", help="the simulator")
    add_flag(moved, ScoreConfig, "device", help="cpu, cuda or cuda:N")
    moved.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a clip or simulator key")


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.reporting.terminal import console
    from protomotions_eval.workflows.replay import checked, replay

    own = ("repeat", "policy", "meshes", "seconds", "out", "allow_different")
    options = {key: value for key in own if (value := getattr(arguments, key)) is not None}
    replayed = replay(arguments.result, arguments.clip, **checked(overrides(arguments)), **options)
    console().print(replayed.caption)
    if replayed.difference is None:
        console().print("The replay agrees with the episode's row.")
    console().print(f"The video is {replayed.video}")
