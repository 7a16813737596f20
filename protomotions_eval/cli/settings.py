"""Flags that are generated from the configs' fields, and the config overrides that they stand for."""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from motion_lib.errors import InputError

if TYPE_CHECKING:
    from pydantic import BaseModel
    from pydantic.fields import FieldInfo

CLIP_KEYS = ("fps", "quat_order", "joint_order", "trim_start", "trim_end", "only", "exclude", "skip_bad")
RUN_KEYS = ("sim", "device", "num_envs", "seed")
SCORE_KEYS = ("contract", "robot", "motions", *CLIP_KEYS, "criteria", "mode", "repeats", *RUN_KEYS, "max_steps")
PATHS_HELP = "clip files, folders, globs, lists or packed libraries"
KEY_PREFIX = "config."
"""Marks the parsed arguments that set a config key."""


def add_flag(parser: Any, config: type["BaseModel"], key: str, *aliases: str, **options: Any) -> None:
    """Adds a config key's flag to a parser or group. `options` override the generated arguments of `add_argument`."""
    field = config.model_fields[key]
    options = {"dest": KEY_PREFIX + key, "default": None, "help": _help(field)} | _value_options(key, field) | options
    parser.add_argument("--" + key.replace("_", "-"), *aliases, **options)


def add_flags(parser: Any, config: type["BaseModel"], keys: Iterable[str]) -> None:
    for key in keys:
        add_flag(parser, config, key)


def add_override_flags(parser: Any, config_file: bool = True) -> None:
    """Adds `--config` and `--set`, which reach the keys that have no flag of their own."""
    if config_file:
        parser.add_argument("--config", metavar="FILE", help="YAML settings; flags override them")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="any config key; dots reach into sections"
    )


def add_score_flags(parser: argparse.ArgumentParser) -> None:
    from protomotions_eval.tasks.config import ScoreConfig

    add_flags(parser, ScoreConfig, SCORE_KEYS)
    add_override_flags(parser)


def add_clip_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of a command that reads clips without a policy."""
    from protomotions_eval.model.config import MotionsConfig

    parser.add_argument("paths", nargs="+", metavar="PATH", help=PATHS_HELP)
    add_flags(parser, MotionsConfig, CLIP_KEYS)
    parser.add_argument("--robot", metavar="FILE", help="another robot's MJCF or description (default: the G1)")
    parser.add_argument("--control-fps", type=float, default=50.0, metavar="N", help="the policy's rate (default: 50)")


def flag_values(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the config keys that were set by their own flags."""
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    return {name.removeprefix(KEY_PREFIX): value for name, value in given.items() if name.startswith(KEY_PREFIX)}


def overrides(arguments: argparse.Namespace, *keywords: str) -> dict[str, Any]:
    """Returns the config keys from `--set` and the flags. `keywords` are other parameters that `--set` may not name."""
    from protomotions_eval.utils.config import parse_yaml

    settings: dict[str, Any] = {}
    for assignment in arguments.set:
        key, equals, value = assignment.partition("=")
        if not equals or key in ("policy", "out", "config", "progress", "videos", "meshes", *keywords):
            raise InputError(f"--set {assignment}: expected KEY=VALUE with a config key")
        if key in settings:
            raise InputError(f"--set {key} is given twice; give it once, with a list such as [a, b] for several values")
        settings[key] = parse_yaml(value, f"--set {key}")
    return settings | flag_values(arguments)


def clip_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the keywords for `load_motions` from the arguments of `add_clip_arguments`."""
    from protomotions_eval.model.robot import Robot

    robot = None if arguments.robot is None else Robot(arguments.robot)
    return flag_values(arguments) | {"control_fps": arguments.control_fps, "robot": robot}


def _value_options(key: str, field: "FieldInfo") -> dict[str, Any]:
    """Chooses how a flag takes its value. Anything but a number stays text, which the config then validates."""
    from protomotions_eval.utils.config import CommaSeparated, OneOrMore, OneOrMoreNames

    types = list(_nested_types(field.annotation))
    if CommaSeparated in field.metadata:
        return {"metavar": "A,B"}
    if OneOrMore in field.metadata or OneOrMoreNames in field.metadata:
        return {"nargs": "+", "action": "extend", "metavar": "PATH" if Path in types else "NAME"}
    if choices := [choice for it in types if get_origin(it) is Literal for choice in get_args(it)]:
        return {"choices": choices}
    if bool in types:
        return {"action": "store_true"}
    if (int in types or float in types) and not any(get_origin(it) is tuple for it in types):
        return {"type": float if float in types else int, "metavar": "N"}
    return {"metavar": "PATH" if Path in types else key.upper()}


def _nested_types(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _nested_types(argument)


def _help(field: "FieldInfo") -> str:
    """Returns the first paragraph of the field's docstring, followed by its default."""
    text = (field.description or "").partition("\n\n")[0].replace("None: ", "Default: ").replace("`", "")
    if field.default is not None and field.default is not False and not field.is_required():
        values = field.default if isinstance(field.default, tuple) else [field.default]
        text += f" Default: {','.join(str(getattr(value, 'name', value)) for value in values)}."
    return text.replace("%", "%%")
