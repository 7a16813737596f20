"""The flags that commands share, and the config overrides that they stand for."""

import argparse
from collections.abc import Iterable
from typing import Any

from motion_lib.errors import InputError

_NAMES = {"nargs": "+", "action": "extend", "metavar": "NAME"}
_PATHS_HELP = "clip files, folders, globs, lists or packed libraries"

# A flag sets the config key of its own name.
_CLIP_FLAGS: dict[str, dict[str, Any]] = {
    "fps": {"type": float, "metavar": "N", "help": "frame rate of files that store none, such as CSV"},
    "quat_order": {
        "choices": ["xyzw", "wxyz"],
        "help": "quaternion order of files that leave it open (default: proved from the data)",
    },
    "joint_order": {"choices": ["mujoco", "isaac"], "help": "joint order of files that leave it open"},
    "trim_start": {"type": int, "metavar": "N", "help": "frames to drop from each clip's start (default: a glitch's)"},
    "trim_end": {"type": int, "metavar": "N", "help": "frames to drop from the end of each clip"},
    "only": _NAMES | {"help": "clips to keep: names, patterns such as 'walk*', or lists such as failed_clips.txt"},
    "exclude": _NAMES | {"help": "clips to leave out, given as for --only"},
    "skip_bad": {"action": "store_true", "default": None, "help": "go on without the files that cannot be used"},
}
_ROBOT_FLAG = {"robot": {"metavar": "FILE", "help": "another robot's MJCF or description (default: the G1)"}}
_FLAGS: dict[str, dict[str, Any]] = {
    "contract": {
        "metavar": "FILE|NAME",
        "help": "what the policy observes and outputs: a YAML file, a run's folder, or a name such as twist2 or mjlab",
    },
    **_ROBOT_FLAG,
    "motions": {"nargs": "+", "action": "extend", "metavar": "PATH", "help": _PATHS_HELP},
    **_CLIP_FLAGS,
    "criteria": {
        "metavar": "A,B",
        "help": "rules, the first primary (default: tracking,protomotions-g1); "
        "the others are protomotions, phc, sonic, beyondmimic and fall",
    },
    "mode": {"metavar": "NAME|FILE", "help": "conditions: nominal (default), base_test, execution, or a YAML file"},
    "repeats": {
        "type": int,
        "metavar": "N",
        "help": "episodes of each clip (default: as many as give 32 in all)",
    },
    "sim": {"choices": ["mujoco", "warp", "isaaclab"], "help": "simulator (default: warp on a GPU, mujoco on a CPU)"},
    "device": {"help": "cpu, cuda or cuda:N (default: the GPU if there is one)"},
    "num_envs": {"type": int, "metavar": "N", "help": "envs to run at once (default: 8192 on a GPU, 256 a CPU thread)"},
    "seed": {"type": int, "metavar": "N", "help": "seed of all that is random in an episode (default: 0)"},
    "max_steps": {"type": int, "metavar": "N", "help": "cap on each episode's steps (default: whole clips)"},
}


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, _FLAGS)
    add_config_flags(parser)


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="YAML settings; flags override them")
    _add_set_flag(parser)


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, {key: _FLAGS[key] for key in ("motions", *_CLIP_FLAGS, "sim", "device", "num_envs", "seed")})
    _add_set_flag(parser)


def _add_set_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="any config key; dots reach into sections"
    )


def overrides(arguments: argparse.Namespace, *keywords: str) -> dict[str, Any]:
    """`keywords` are the entry point's own, beside those of `score`. `--set` cannot reach any of them."""
    from protomotions_eval.utils.config import parse_yaml

    settings: dict[str, Any] = {}
    for assignment in arguments.set:
        key, equals, value = assignment.partition("=")
        if not equals or key in ("policy", "out", "config", "progress", "videos", "meshes", *keywords):
            raise InputError(f"--set {assignment}: expected KEY=VALUE with a config key")
        if key in settings:
            raise InputError(f"--set {key} is given twice; give it once, with a list such as [a, b] for several values")
        settings[key] = parse_yaml(value, f"--set {key}")
    return settings | given(arguments, _FLAGS)


def add_clip_arguments(parser: argparse.ArgumentParser) -> None:
    """For commands that read clips without a policy."""
    parser.add_argument("paths", nargs="+", metavar="PATH", help=_PATHS_HELP)
    add_flags(parser, _CLIP_FLAGS | _ROBOT_FLAG)
    parser.add_argument("--control-fps", type=float, default=50.0, metavar="N", help="the policy's rate (default: 50)")


def clip_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `load_motions`."""
    from protomotions_eval.model.robot import Robot

    robot = {} if arguments.robot is None else {"robot": Robot(arguments.robot)}
    return given(arguments, [*_CLIP_FLAGS, "control_fps"]) | robot


def add_flags(parser: argparse.ArgumentParser, flags: dict[str, dict[str, Any]]) -> None:
    for key, options in flags.items():
        parser.add_argument("--" + key.replace("_", "-"), **options)


def given(arguments: argparse.Namespace, keys: Iterable[str]) -> dict[str, Any]:
    return {key: value for key in keys if (value := getattr(arguments, key, None)) is not None}
