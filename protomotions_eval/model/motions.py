"""Loading, inspecting and packing clips."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from motion_lib import PACKED_SUFFIX, packed
from motion_lib.clip import Clip, check_fps
from motion_lib.errors import InputError, printable
from motion_lib.library import MotionLib
from motion_lib.options import ReadOptions, ReadSettings, Selection
from motion_lib.options import split as split_by_content
from motion_lib.paths import user_path
from motion_lib.reading import Findings, load_library, read_sources
from motion_lib.sources import Paths, find_sources, names_from
from protomotions_eval.model.config import MotionsConfig
from protomotions_eval.model.robot import Robot, g1
from protomotions_eval.utils.files import prepare_folder, staged

Motions = Paths | MotionLib | list[Clip]

_log = logging.getLogger(__name__)


def load_motions(
    motions: Paths, *, control_fps: float = 50.0, robot: Robot | None = None, **settings: Any
) -> MotionLib:
    """Loads the distinct clips in files, folders, globs and lists, resampled to `control_fps`.

    Args:
        robot: The clips' robot. None: the G1. One that has only some of the G1's joints also takes the G1's clips.
        settings: `MotionsConfig` keys, such as `fps` and `quat_order`.

    Raises:
        InputError: With a line for each file that cannot be used.
    """
    return _load(motions, control_fps, robot, settings)


def inspect_motions(
    motions: Paths, *, control_fps: float = 50.0, robot: Robot | None = None, **settings: Any
) -> Findings:
    """Reads clips as `load_motions` does, but returns the errors of bad files and does not raise them."""
    _, options, defaults = _prepare(control_fps, robot, settings)
    return read_sources(*find_sources(motions, defaults), options)


def pack(
    motions: Paths,
    out: str | Path,
    *,
    split: Mapping[str, float] | None = None,
    seed: int = 0,
    control_fps: float = 50.0,
    robot: Robot | None = None,
    **settings: Any,
) -> dict[Path, MotionLib]:
    """Writes the distinct clips to one library file, and returns each file that it wrote with its clips.

    Args:
        out: A path that ends in `.motionlib`. Only an earlier pack that is not among the inputs is replaced.
        split: Each part's share of the clips. The part `test` of `all.motionlib` goes to `all.test.motionlib`.
        seed: The seed of the split.
        settings: As for `load_motions`.
    """
    out = user_path(out)
    if out.suffix != PACKED_SUFFIX or out.is_dir():
        raise InputError(f"{out}: expected the name of a file that ends in {PACKED_SUFFIX}")
    if odd := [part for part in split or () if not re.fullmatch(r"[\w-]+", part)]:
        raise InputError(f"the split's part {odd[0]!r} goes into a file's name; use letters, digits, - and _")
    files = {part: out.with_suffix(f".{part}{PACKED_SUFFIX}") for part in split or ()}
    prepare_folder(out.parent)
    whole = _load(motions, control_fps, robot, settings, outputs=files.values() if split else [out])
    libraries = {out: whole}
    if split is not None:
        parts = split_by_content([clip.digest for clip in whole.clips], split, seed)
        libraries = {files[part]: MotionLib(map(whole.stored, ids), whole.fps) for part, ids in parts.items()}
    with staged(out.parent, [file.name for file in libraries]) as staging:
        for file, library in libraries.items():
            packed.save_packed(library, (robot or g1()).joint_names, staging / file.name)
    return libraries


def save_library(library: MotionLib, joint_names: Sequence[str], path: Path) -> None:
    with staged(path.parent, [path.name]) as staging:
        packed.save_packed(library, joint_names, staging / path.name)


def is_in_memory(motions: Motions | None) -> bool:
    return isinstance(motions, MotionLib) or (isinstance(motions, list) and any(isinstance(it, Clip) for it in motions))


def as_library(in_memory: Any, control_fps: float, robot: Robot | None = None) -> MotionLib:
    return in_memory if isinstance(in_memory, MotionLib) else MotionLib(in_memory, control_fps, robot)


def _load(
    motions: Paths, control_fps: float, robot: Robot | None, settings: dict[str, Any], outputs: Iterable[Path] = ()
) -> MotionLib:
    """Loads a library. `outputs` are the packs that will be written, which are checked before any clip is read."""
    config, options, defaults = _prepare(control_fps, robot, settings)
    sources, problems = find_sources(motions, defaults)
    for output in outputs:
        packed.check_replaceable(output, "clips", (source.path for source in sources if not source.is_passed_over))
    library = load_library(sources, problems, options, skip_bad=config.skip_bad)
    for problem in library.skipped:
        _log.warning("skipped %s", printable(problem))
    for path in dict.fromkeys(source.path for source in sources if source.is_passed_over):
        _log.warning(
            "passed over %s, which was made from other clips; give its own path to read it", printable(str(path))
        )
    return library


def _prepare(
    control_fps: float, robot: Robot | None, settings: dict[str, Any]
) -> tuple[MotionsConfig, ReadOptions, ReadSettings]:
    check_fps(control_fps)
    config = MotionsConfig.load(overrides=settings)
    selection = Selection(*(None if names is None else names_from(names) for names in (config.only, config.exclude)))
    defaults = ReadSettings(**config.model_dump(include=set(ReadSettings.model_fields)))
    return config, ReadOptions(robot or g1(), control_fps, g1(), selection), defaults
