"""Score a camera policy on a task, on top of a tracker."""

import argparse
from typing import Any

from protomotions_eval.cli.settings import add_config_flags, add_flags, given, overrides

# A flag sets the config key of its own name.
_FLAGS: dict[str, dict[str, Any]] = {
    "mode": {"metavar": "NAME|FILE", "help": "base_test (default), execution, vision, semantic, or a YAML file"},
    "episodes": {"type": int, "metavar": "N", "help": "episodes to play (default: 60)"},
    "seed": {"type": int, "metavar": "N", "help": "seed of the episodes (default: 0, or 1000000 to record)"},
    "tracker": {"metavar": "FILE", "help": "the tracker that follows the policy's actions (default: the shipped one)"},
    "decoder": {"metavar": "FILE", "help": "an ONNX decoder in SONIC's layout, for latent64 actions"},
    "contract": {"metavar": "FILE|NAME", "help": "the tracker's or decoder's contract, if its file does not say"},
    "lookahead": {"choices": ["chunk", "hold"], "help": "what a tracker gets for frames to come (default: chunk)"},
    "image_size": {"metavar": "HxW", "help": "of the head camera (default: the policy's, or else 224x224)"},
    "blind": {"action": "store_true", "default": None, "help": "give the policy black images, as a control"},
    "stateless": {
        "action": "store_true",
        "default": None,
        "help": "a HumanoidArena server may serve many envs at once",
    },
    "sim": {"choices": ["mujoco", "warp"], "help": "simulator (default: warp on a GPU, mujoco on a CPU)"},
    "device": {"help": "cpu, cuda or cuda:N (default: the GPU if there is one)"},
    "num_envs": {"type": int, "metavar": "N", "help": "envs to run at once (default: 1024 on a GPU, 256 a CPU thread)"},
    "max_steps": {"type": int, "metavar": "N", "help": "cap on each episode's steps (default: the task's time)"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", metavar="NAME", help="touch, navigate, or a task that another package has registered")
    parser.add_argument(
        "--policy",
        required=True,
        nargs="+",
        action="extend",
        metavar="PATH|URL|expert",
        help="a LeRobot checkpoint's folder, the URLs of its servers, or the task's scripted expert",
    )
    parser.add_argument("--out", required=True, metavar="DIR", help="folder for the result files")
    add_task_flags(parser)


def add_task_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, _FLAGS)
    add_config_flags(parser)


def task_settings(arguments: argparse.Namespace, *keywords: str) -> dict[str, Any]:
    """The keywords for `score_task`."""
    return overrides(arguments, "task", "on_episode", *keywords) | given(arguments, _FLAGS)


def run(arguments: argparse.Namespace) -> None:
    from protomotions_eval.reporting.publishing import announce
    from protomotions_eval.reporting.webhook import posting_errors
    from protomotions_eval.workflows.task import score_task

    settings = task_settings(arguments) | {"out": arguments.out, "config": arguments.config}
    with posting_errors("task", arguments.out):
        result = score_task(arguments.task, arguments.policy, progress=True, **settings)
    announce(result, arguments.out)
