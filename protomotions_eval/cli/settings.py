"""The flags that commands share, and the config overrides that they stand for."""

import argparse
from typing import Any

from motion_lib.errors import InputError

# A flag sets the config key of its own name.
_FLAGS: dict[str, dict[str, Any]] = {
    "motions": {
        "nargs": "+",
        "action": "extend",
        "metavar": "PATH",
        "help": "clip files, folders, globs or .txt lists",
    },
    "fps": {"type": float, "metavar": "N", "help": "frame rate of files that store none, such as CSV"},
    "quat_order": {
        "choices": ["xyzw", "wxyz"],
        "help": "quaternion order of CSV files (default: proved from the data)",
    },
    "criteria": {
        "metavar": "A,B",
        "help": "rules, the first primary: protomotions-g1 (default), protomotions, phc, sonic, beyondmimic, fall",
    },
    "sim": {"choices": ["mujoco", "warp"], "help": "simulator (default: warp on a GPU, mujoco on a CPU)"},
    "device": {"help": "cpu, cuda or cuda:N (default: the GPU if there is one)"},
    "num_envs": {"type": int, "metavar": "N", "help": "envs to run at once (default: 8192 on a GPU, 128 a CPU thread)"},
    "seed": {"type": int, "metavar": "N", "help": "seed of all that is random in an episode (default: 0)"},
    "max_steps": {"type": int, "metavar": "N", "help": "cap on each episode's steps (default: whole clips)"},
}


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    for key, options in _FLAGS.items():
        parser.add_argument("--" + key.replace("_", "-"), **options)
    parser.add_argument("--config", metavar="FILE", help="YAML settings; flags override them")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="any config key, such as stop_at_failure=false"
    )


def overrides(arguments: argparse.Namespace) -> dict[str, Any]:
    from protomotions_eval.config import parse_yaml

    settings = {}
    for assignment in arguments.set:
        key, equals, value = assignment.partition("=")
        if not equals or key in ("policy", "out", "config", "progress"):
            raise InputError(f"--set {assignment}: expected KEY=VALUE with a config key")
        settings[key] = parse_yaml(value, f"--set {key}")
    return settings | {key: value for key in _FLAGS if (value := getattr(arguments, key)) is not None}
