"""The videos of a result that has just been scored."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from motion_lib.errors import InputError, printable
from motion_lib.library import MotionLib
from motion_lib.skeleton import ROOT_QPOS
from protomotions_eval.env.metrics import METRICS
from protomotions_eval.evaluator.config import Trial
from protomotions_eval.model.robot import Robot
from protomotions_eval.policies.policy import Policy
from protomotions_eval.rendering.replay import GHOST_RGB, GREEN, INK, RED, Overlay, ReplayRenderer
from protomotions_eval.rendering.video import write_video
from protomotions_eval.reporting.report.result import table_order
from protomotions_eval.reporting.terminal import counting_bar
from protomotions_eval.results.media import MediaItem, add_media, media_path
from protomotions_eval.results.result import NON_FINITE_REASON, Result
from protomotions_eval.sim import choose_device
from protomotions_eval.workflows.trajectories import AFTERMATH, Columns, Row, Trajectory, play_again

if TYPE_CHECKING:
    from protomotions_eval.tasks.tracking import ScoreConfig


MAX_VIDEOS = 1000

_log = logging.getLogger(__name__)

SECONDS = 8.0
"""The most that a video shows by default."""
_VIDEO_FPS = 25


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
        composer = VideoComposer(robot, config, motion_lib.fps, meshes)
        for row, take in zip(rows, play_again(policy, motion_lib, robot, config, rows), strict=True):
            if difference := row.difference(take.row):
                _log.warning("%s did not repeat, and its video says so: %s", printable(row.clip), difference)
            items.append(write_take(composer, row, take, video_path(folder, row, take)))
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


def video_path(folder: str | Path, row: Row, take: Trajectory) -> Path:
    another = " another" if row.difference(take.row) else ""
    return media_path(folder, f"{row.clip} {row.repeat}{another} {row.clip_sha256[:8]}", ".mp4")


def write_take(
    composer: "VideoComposer", row: Row, take: Trajectory, path: Path, seconds: float = SECONDS
) -> MediaItem:
    """A take that is not the row's episode says so on every frame, and its item points at no row."""
    steps, title = composer.steps_shown(take, seconds), composer.title(row)
    caption, difference = composer.caption(take, steps), row.difference(take.row)
    write_video(
        path, composer.frames(take, steps, f"NOT THE SCORED EPISODE: {title}" if difference else title), composer.fps
    )
    if difference:
        return MediaItem(file=path.name, caption=f"Another episode of {title}: {difference}. {caption}")
    return MediaItem(
        file=path.name, caption=f"{title}. {caption}", clip=row.clip, repeat=row.repeat, success=not row.failure
    )


class VideoComposer:
    """Films takes of one robot under one config.

    Attributes:
        fps: Of the videos, which run in real time: the control rate over a whole number.
    """

    def __init__(self, robot: Robot, config: "ScoreConfig", control_fps: float, meshes: Path | None = None) -> None:
        self._robot, self._config, self._control_fps = robot, config, control_fps
        self._renderer = ReplayRenderer(robot, choose_device(config), meshes)
        self._stride = max(round(control_fps / _VIDEO_FPS), 1)
        self.fps = control_fps / self._stride

    def steps_shown(self, take: Trajectory, seconds: float) -> np.ndarray:
        """The step of each of the video's frames: the end of a failure, or the liveliest part of a success."""
        row, span = take.row, max(round(seconds * self._control_fps), 1)
        if row.failure:
            end = row.last_step + min(round(AFTERMATH * self._control_fps), span // 2)
        elif row.steps <= span:
            end = row.steps
        else:
            travel = np.abs(np.diff(take.ref_qpos[: row.steps + 1, ROOT_QPOS:], axis=0)).sum(axis=1)
            so_far = np.r_[0, travel.cumsum(dtype=np.float64)]
            end = span + int(np.argmax(so_far[span:] - so_far[:-span]))
        steps = np.arange(max(end - span, 0) + 1, end + 1)
        return steps[(steps - min(row.last_step, end)) % self._stride == 0]

    def frames(self, take: Trajectory, steps: np.ndarray, title: str) -> Iterator[np.ndarray]:
        """Where the take has no more poses, its last one stays, so that there is time to read the reason."""
        row, posed = take.row, np.minimum(steps, len(take.qpos) - 1)
        qpos, ref_qpos = take.qpos[posed], take.ref_qpos[posed]
        drifts = np.linalg.norm((qpos - ref_qpos)[:, :2], axis=1)
        clip_steps = len(take.ref_qpos) - 1
        for step, drift, frame in zip(steps, drifts, self._renderer.film(qpos, ref_qpos, self.fps), strict=True):
            overlay, has_failed = Overlay(frame.image), bool(row.failure) and step >= row.last_step
            if has_failed and row.failure_body:
                overlay.ring(frame.bodies[self._robot.body_index(row.failure_body)], RED)
            overlay.label(title, INK, room=0.85)
            overlay.label("reference", GHOST_RGB, right=True)
            if has_failed:
                overlay.label(self.verdict(row), RED, bottom=True)
            else:
                clock = f"{self._time(step)} of {self._time(clip_steps)}, drift {drift:.2f} m"
                overlay.label(clock, INK, bottom=True)
            if not row.failure:
                overlay.label("success", GREEN, bottom=True, right=True)
            overlay.progress(min(step, row.last_step) / clip_steps, RED if has_failed else INK)
            yield overlay.image

    def title(self, row: Row) -> str:
        config = self._config
        mode = [config.mode.name] * config.mode.varies
        return ", ".join([row.clip, *mode, *[f"repeat {row.repeat}"] * (config.repeats != 1)])

    def verdict(self, row: Row) -> str:
        if not row.failure:
            return f"Succeeded for {self._time(row.steps)}" + (", up to the cap" if row.capped else "")
        if row.failure == NON_FINITE_REASON:
            reason = "an action or the physics is not finite"
        else:
            unit = METRICS[row.failure].unit if row.failure in METRICS else ""
            reason = f"{row.failure} above {self._config.criteria[0].limits[row.failure]:g} {unit}".strip()
        body = f" at {row.failure_body}" if row.failure_body else ""
        return f"Failed at {self._time(row.last_step)} (step {row.last_step}): {reason}{body}"

    def caption(self, take: Trajectory, steps: np.ndarray) -> str:
        is_whole = steps[0] <= self._stride and steps[-1] >= take.row.last_step
        part = "" if is_whole else f" Shown from {self._time(steps[0])} to {self._time(steps[-1])}."
        return f"{self.verdict(take.row)}.{part}"

    def _time(self, step: int) -> str:
        return f"{step / self._control_fps:.1f} s"
