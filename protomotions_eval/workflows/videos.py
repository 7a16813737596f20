"""Films scored episodes, by playing them again."""

import logging
from collections.abc import Iterator
from pathlib import Path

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
from protomotions_eval.sim.engines import choose_device
from protomotions_eval.tasks.config import TrackingConfig
from protomotions_eval.workflows.config import MAX_VIDEOS
from protomotions_eval.workflows.trajectories import SECONDS_AFTER_FAILURE, Columns, Row, Trajectory, play_again

_log = logging.getLogger(__name__)

SECONDS = 8.0
"""The default length of a video, in seconds."""
_VIDEO_FPS = 25


def add_videos(
    policy: Policy,
    motion_lib: MotionLib,
    config: TrackingConfig,
    result: Result,
    folder: str | Path,
    count: int,
    meshes: Path | None = None,
    progress: bool = False,
) -> list[MediaItem]:
    """Films up to `count` failures and `count` successes, and lists them in the media of the result's folder.

    Args:
        config: The config that gave the result. The mode, the seed and the repeats are read from the result itself.
        meshes: A folder of Unitree's STL files for the G1's links.
    """
    if not 0 <= count <= MAX_VIDEOS:
        raise InputError(f"videos is {count}; give a number from 0 to {MAX_VIDEOS:,}")
    if not count:
        return []
    played = result.provenance["evaluator"]
    trial = Trial.model_validate({"mode": played["mode"], "seed": played["seed"]})
    config = config.model_copy(update=dict(trial) | {"repeats": played["repeats"]})
    robot, columns = config.load_robot(), result.episodes.columns()
    rows, items = [Row.at(columns, index) for index in choose(columns, count)], []
    with counting_bar(f"Success {result.success_rate:.1%}. Filming", 0, len(rows), progress) as advance:
        composer = VideoComposer(robot, config, motion_lib.fps, meshes)
        for row, replayed in zip(rows, play_again(policy, motion_lib, config, rows), strict=True):
            if difference := row.difference(replayed.row):
                _log.warning("%s did not repeat, and its video says so: %s", printable(row.clip), difference)
            items.append(write_episode_video(composer, row, replayed, video_path(folder, row, replayed)))
            add_media(folder, items[-1:])
            advance()
    return items


def choose(columns: Columns, count: int) -> list[int]:
    """Returns the indices of the first `count` failures in the report's table, then of the first `count` successes.

    A clip's further episodes are chosen only after every other clip with that outcome.
    """
    order, chosen = table_order(columns), []
    for rows in (order[~columns["success"][order]], order[columns["success"][order]]):
        firsts = np.sort(np.unique(columns["clip_sha256"][rows], return_index=True)[1])
        chosen += np.r_[rows[firsts], np.delete(rows, firsts)][:count].tolist()
    return chosen


def video_path(folder: str | Path, row: Row, replayed: Trajectory) -> Path:
    another = " another" if row.difference(replayed.row) else ""
    return media_path(folder, f"{row.clip} {row.repeat}{another} {row.clip_sha256[:8]}", ".mp4")


def write_episode_video(
    composer: "VideoComposer", row: Row, replayed: Trajectory, path: Path, seconds: float = SECONDS
) -> MediaItem:
    """Writes a video. If the replay is not the row's episode, every frame says so and the item names no row."""
    steps, title = composer.steps_shown(replayed, seconds), composer.title(row)
    caption, difference = composer.caption(replayed, steps), row.difference(replayed.row)
    write_video(
        path,
        composer.frames(replayed, steps, f"NOT THE SCORED EPISODE: {title}" if difference else title),
        composer.fps,
    )
    if difference:
        return MediaItem(file=path.name, caption=f"Another episode of {title}: {difference}. {caption}")
    return MediaItem(
        file=path.name, caption=f"{title}. {caption}", clip=row.clip, repeat=row.repeat, success=not row.failure
    )


class VideoComposer:
    """Draws the frames and captions of videos, for one robot and config.

    Attributes:
        fps: The videos' frame rate, which is the control rate over a whole number. They run in real time.
    """

    def __init__(self, robot: Robot, config: TrackingConfig, control_fps: float, meshes: Path | None = None) -> None:
        self._robot, self._config, self._control_fps = robot, config, control_fps
        self._renderer = ReplayRenderer(robot, choose_device(config), meshes)
        self._stride = max(round(control_fps / _VIDEO_FPS), 1)
        self.fps = control_fps / self._stride

    def steps_shown(self, replayed: Trajectory, seconds: float) -> np.ndarray:
        """Returns the step of each video frame: the end of a failure, or the part of a success that moves most."""
        row, span = replayed.row, max(round(seconds * self._control_fps), 1)
        if row.failure:
            end = row.last_step + min(round(SECONDS_AFTER_FAILURE * self._control_fps), span // 2)
        elif row.steps <= span:
            end = row.steps
        else:
            travel = np.abs(np.diff(replayed.ref_qpos[: row.steps + 1, ROOT_QPOS:], axis=0)).sum(axis=1)
            so_far = np.r_[0, travel.cumsum(dtype=np.float64)]
            end = span + int(np.argmax(so_far[span:] - so_far[:-span]))
        steps = np.arange(max(end - span, 0) + 1, end + 1)
        return steps[(steps - min(row.last_step, end)) % self._stride == 0]

    def frames(self, replayed: Trajectory, steps: np.ndarray, title: str) -> Iterator[np.ndarray]:
        """Yields the images. Once the poses run out the last one stays, so that there is time to read the reason."""
        row, posed = replayed.row, np.minimum(steps, len(replayed.qpos) - 1)
        qpos, ref_qpos = replayed.qpos[posed], replayed.ref_qpos[posed]
        drifts = np.linalg.norm((qpos - ref_qpos)[:, :2], axis=1)
        clip_steps = len(replayed.ref_qpos) - 1
        for step, drift, frame in zip(steps, drifts, self._renderer.render(qpos, ref_qpos, self.fps), strict=True):
            overlay, has_failed = Overlay(frame.image), bool(row.failure) and step >= row.last_step
            if has_failed and row.failure_body:
                overlay.ring(frame.bodies[self._robot.body_index(row.failure_body)], RED)
            overlay.label(title, INK, max_width=0.85)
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

    def caption(self, replayed: Trajectory, steps: np.ndarray) -> str:
        is_whole = steps[0] <= self._stride and steps[-1] >= replayed.row.last_step
        part = "" if is_whole else f" Shown from {self._time(steps[0])} to {self._time(steps[-1])}."
        return f"{self.verdict(replayed.row)}.{part}"

    def _time(self, step: int) -> str:
        return f"{step / self._control_fps:.1f} s"
