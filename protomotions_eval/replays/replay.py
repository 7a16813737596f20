"""One episode of a stored result, as a video."""

import difflib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from motion_lib.errors import InputError
from motion_lib.paths import user_path
from protomotions_eval.motions import Motions
from protomotions_eval.policies.policy import Policy
from protomotions_eval.rendering.video import check_video_replaceable
from protomotions_eval.replays import inputs
from protomotions_eval.replays.filming import SECONDS, Filmer
from protomotions_eval.replays.rows import Row
from protomotions_eval.replays.takes import Take, play_again
from protomotions_eval.replays.videos import video_path, write_take
from protomotions_eval.results.files import prepare_folder, result_lock
from protomotions_eval.results.media import add_media, check_media, read_media
from protomotions_eval.results.ownership import check_replaceable
from protomotions_eval.results.report import write_report
from protomotions_eval.results.report.page import PAGE
from protomotions_eval.results.staging import staging_folder
from protomotions_eval.results.stored import StoredResult, load_result, load_summary


class ReplayMismatchError(InputError):
    """Playing an episode again gave another one."""


@dataclass(frozen=True)
class Replay:
    video: Path
    caption: str
    clip: str
    repeat: int
    last_step: int
    """The step on which the replay failed the primary rule, or else its last."""
    failure: str
    """The empty string for a success."""
    qpos: np.ndarray
    """[last_step, 7 + joints], the pose after each step. A last one that is not finite is left out."""
    difference: str | None
    """How it departs from the result's row. None: it is the scored episode."""


def replay(
    folder: str | Path,
    clip: str,
    repeat: int | None = None,
    *,
    policy: str | Path | Policy | None = None,
    motions: Motions | None = None,
    meshes: str | Path | None = None,
    seconds: float = SECONDS,
    out: str | Path | None = None,
    allow_different: bool = False,
    **settings: Any,
) -> Replay:
    """Plays an episode of a result again, and adds its video to the result's media and page.

    Args:
        clip: Its name, or its `clip_sha256`.
        repeat: None: the first that failed, or else 0.
        policy, motions: For those that have moved or had no file. They must have the hashes that the result records.
        meshes: A folder of Unitree's STL files for the G1's links.
        seconds: The most that the video shows.
        out: An `.mp4` file to write instead, which leaves the result's folder as it is.
        allow_different: Whether to film a replay that is not the scored episode. Its video says so.
        settings: `robot`, `custom_metrics`, and the keys of `score` that choose the simulator or read clips.

    Raises:
        ReplayMismatchError: If the replay does not end on the row's step, or has other errors on the way.
    """
    folder, out = user_path(folder), None if out is None else user_path(out)
    if not 0 < seconds < math.inf:
        raise InputError(f"seconds is {seconds:g}; give a length above 0")
    if out is not None and (out.suffix.lower() != ".mp4" or out.is_dir()):
        raise InputError(f"{out}: expected the name of a file that ends in .mp4")
    result = load_result(folder)
    origin = result.summary["provenance"]
    if "task" in origin:
        raise InputError(f"{folder}: it is the result of a task, which films its own episodes; give one of `score`")
    row = _find_row(result, clip, repeat)
    prepare_folder(folder if out is None else out.parent)
    if out is None:
        check_replaceable(folder, [PAGE])
        check_media(folder)
        read_media(folder)  # A damaged index is better found before the work than after it.
    else:
        check_video_replaceable(out)

    config = inputs.stored_config(origin, settings)
    robot, policy = inputs.stored_robot(origin, config), inputs.stored_policy(origin, policy)
    library = inputs.library_with(row, origin, motions, policy, robot, config)
    filmer = Filmer(robot, config, library.fps, None if meshes is None else Path(meshes))
    (take,) = play_again(policy, library, robot, config, [row])
    if (difference := row.difference(take.row)) and not allow_different:
        raise ReplayMismatchError(
            f"{row.clip}, repeat {row.repeat}, did not repeat: {difference}. {_likely_cause(origin, take)}; "
            "pass --allow-different to film this other episode"
        )

    video = out or video_path(folder, row, take)
    if out is None:
        # The video waits aside, because a result that has replaced this one may have its own under the same name.
        with staging_folder(prepare_folder(video.parent)) as staging:
            item = write_take(filmer, row, take, staging / video.name, seconds)
            with result_lock(folder):
                if load_summary(folder) != result.summary:
                    raise InputError(f"{folder}: another result has replaced this one; replay the episode again")
                (staging / video.name).replace(video)
                add_media(folder, [item])
                write_report(folder, result)
    else:
        item = write_take(filmer, row, take, video, seconds)
    qpos = take.qpos[1 : take.row.last_step + 1]
    return Replay(video, item.caption, row.clip, row.repeat, take.row.last_step, take.row.failure, qpos, difference)


def _find_row(result: StoredResult, clip: str, repeat: int | None) -> Row:
    columns = result.columns
    scored_as = {alias: name for name, aliases in result.summary["duplicates"].items() for alias in aliases}
    rows = np.flatnonzero((columns["clip"] == clip) | (columns["clip_sha256"] == clip))
    if not len(rows) and clip in scored_as:
        rows = np.flatnonzero(columns["clip"] == scored_as[clip])
    if not len(rows):
        close = difflib.get_close_matches(clip, {*columns["clip"].tolist(), *scored_as}, n=1)
        fix = f"did you mean {close[0]!r}?" if close else "episodes.csv lists the names"
        raise InputError(f"{result.folder}: it has no clip {clip!r}; {fix}")
    if len(set(columns["clip_sha256"][rows])) > 1:
        raise InputError(f"{result.folder}: several clips are named {clip!r}; give the clip_sha256 of one instead")
    if repeat is None:
        return Row.at(columns, rows[columns["success"][rows].argmin()])
    if repeat not in (repeats := columns["repeat"][rows].tolist()):
        raise InputError(f"{result.folder}: {clip!r} has no repeat {repeat}; choose from 0 to {max(repeats)}")
    return Row.at(columns, rows[repeats.index(repeat)])


def _likely_cause(origin: inputs.Provenance, take: Take) -> str:
    then, now = (
        {"the engine": it["engine"], "the device": it["device"], **it.get("versions", {})}
        for it in (origin, take.provenance)
    )
    if changes := [f"{key} was {then[key]} and is {now.get(key)}" for key in then if then[key] != now.get(key)]:
        return f"Episodes repeat only with the same engine, kind of device and versions, and {', '.join(changes)}"
    if not origin["repeatable"]:
        return "The result says that its run is not repeatable to the bit"
    return "The robot's MJCF, this package's code or the result's files may have changed"
