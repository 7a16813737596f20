"""From a take to a video: the part to show, and the words on it."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from motion_lib.skeleton import ROOT_QPOS
from protomotions_eval.evaluator.metrics import METRICS
from protomotions_eval.rendering.overlay import GREEN, INK, RED, Overlay
from protomotions_eval.rendering.studio import GHOST_RGB, Studio
from protomotions_eval.replays.rows import Row
from protomotions_eval.replays.takes import AFTERMATH, Take
from protomotions_eval.results.result import NON_FINITE_REASON
from protomotions_eval.robot.robot import Robot
from protomotions_eval.sim import choose_device

if TYPE_CHECKING:
    from protomotions_eval.scoring import ScoreConfig

SECONDS = 8.0
"""The most that a video shows by default."""
_VIDEO_FPS = 25


class Filmer:
    """Films takes of one robot under one config.

    Attributes:
        fps: Of the videos, which run in real time: the control rate over a whole number.
    """

    def __init__(self, robot: Robot, config: "ScoreConfig", control_fps: float, meshes: Path | None = None) -> None:
        self._robot, self._config, self._control_fps = robot, config, control_fps
        self._studio = Studio(robot, choose_device(config), meshes)
        self._stride = max(round(control_fps / _VIDEO_FPS), 1)
        self.fps = control_fps / self._stride

    def steps_shown(self, take: Take, seconds: float) -> np.ndarray:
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

    def frames(self, take: Take, steps: np.ndarray, title: str) -> Iterator[np.ndarray]:
        """Where the take has no more poses, its last one stays, so that there is time to read the reason."""
        row, posed = take.row, np.minimum(steps, len(take.qpos) - 1)
        qpos, ref_qpos = take.qpos[posed], take.ref_qpos[posed]
        drifts = np.linalg.norm((qpos - ref_qpos)[:, :2], axis=1)
        clip_steps = len(take.ref_qpos) - 1
        for step, drift, frame in zip(steps, drifts, self._studio.film(qpos, ref_qpos, self.fps), strict=True):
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

    def caption(self, take: Take, steps: np.ndarray) -> str:
        is_whole = steps[0] <= self._stride and steps[-1] >= take.row.last_step
        part = "" if is_whole else f" Shown from {self._time(steps[0])} to {self._time(steps[-1])}."
        return f"{self.verdict(take.row)}.{part}"

    def _time(self, step: int) -> str:
        return f"{step / self._control_fps:.1f} s"
