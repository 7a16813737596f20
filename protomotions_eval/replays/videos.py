"""The videos of a result that has just been scored."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from motion_lib.errors import InputError
from motion_lib.library import MotionLib
from motion_lib.wording import printable
from protomotions_eval.evaluator.config import Trial
from protomotions_eval.policies.policy import Policy
from protomotions_eval.rendering.video import write_video
from protomotions_eval.replays.filming import SECONDS, Filmer
from protomotions_eval.replays.rows import Columns, Row
from protomotions_eval.replays.takes import Take, play_again
from protomotions_eval.results.media import MediaItem, add_media, media_path
from protomotions_eval.results.report.result import table_order
from protomotions_eval.results.result import Result
from protomotions_eval.results.terminal import counting_bar

if TYPE_CHECKING:
    from protomotions_eval.scoring import ScoreConfig

MAX_VIDEOS = 1000

_log = logging.getLogger(__name__)


def add_videos(
    policy: Policy,
    motion_lib: MotionLib,
    config: "ScoreConfig",
    result: Result,
    folder: str | Path,
    count: int,
    meshes: Path | None = None,
    progress: bool = False,
) -> list[MediaItem]:
    """Films up to `count` failures and `count` successes, and lists them in the media of the result's folder.

    Args:
        config: The one that gave the result. The mode, the seed and the repeats are read from the result itself.
        meshes: A folder of Unitree's STL files for the G1's links.
    """
    if not 0 <= count <= MAX_VIDEOS:
        raise InputError(f"videos is {count}; give a number from 0 to {MAX_VIDEOS:,}")
    if not count:
        return []
    played = result.provenance["evaluator"]
    trial = Trial.model_validate({key: played[key] for key in Trial.model_fields})
    config = config.model_copy(update=dict(trial) | {"repeats": played["repeats"]})
    robot, columns = config.load_robot(), result.episodes.columns()
    rows, items = [Row.at(columns, index) for index in choose(columns, count)], []
    with counting_bar(f"Success {result.success_rate:.1%}. Filming", 0, len(rows), progress) as advance:
        filmer = Filmer(robot, config, motion_lib.fps, meshes)
        for row, take in zip(rows, play_again(policy, motion_lib, robot, config, rows), strict=True):
            if difference := row.difference(take.row):
                _log.warning("%s did not repeat, and its video says so: %s", printable(row.clip), difference)
            items.append(write_take(filmer, row, take, video_path(folder, row, take)))
            add_media(folder, items[-1:])
            advance()
    return items


def choose(columns: Columns, count: int) -> list[int]:
    """The indices of the first `count` failures in the page's table, and then of the first `count` successes.

    A clip's further episodes are taken only once every other clip with that outcome has been.
    """
    order, chosen = table_order(columns), []
    for rows in (order[~columns["success"][order]], order[columns["success"][order]]):
        firsts = np.sort(np.unique(columns["clip_sha256"][rows], return_index=True)[1])
        chosen += np.r_[rows[firsts], np.delete(rows, firsts)][:count].tolist()
    return chosen


def video_path(folder: str | Path, row: Row, take: Take) -> Path:
    another = " another" if row.difference(take.row) else ""
    return media_path(folder, f"{row.clip} {row.repeat}{another} {row.clip_sha256[:8]}", ".mp4")


def write_take(filmer: Filmer, row: Row, take: Take, path: Path, seconds: float = SECONDS) -> MediaItem:
    """A take that is not the row's episode says so on every frame, and its item points at no row."""
    steps, title = filmer.steps_shown(take, seconds), filmer.title(row)
    caption, difference = filmer.caption(take, steps), row.difference(take.row)
    write_video(
        path, filmer.frames(take, steps, f"NOT THE SCORED EPISODE: {title}" if difference else title), filmer.fps
    )
    if difference:
        return MediaItem(file=path.name, caption=f"Another episode of {title}: {difference}. {caption}")
    return MediaItem(
        file=path.name, caption=f"{title}. {caption}", clip=row.clip, repeat=row.repeat, success=not row.failure
    )
