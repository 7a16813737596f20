"""The pictures and videos of a task's result: what the policy saw, and a success and a failure."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from protomotions_eval.rendering.video import write_image, write_video
from protomotions_eval.results.media import MediaItem, add_media, media_path
from protomotions_eval.tasks.camera import Camera, brightness, overhead_model
from protomotions_eval.tasks.config import TaskMode
from protomotions_eval.tasks.protocol import FPS
from protomotions_eval.tasks.runner import Episode

_PICTURES = 4
_OVERHEAD_SIZE = (240, 320)
_STEPS_PER_FRAME = 2
_MARGIN = 0.85  # m around the root and the props.


class TaskMedia:
    """Keeps a few episodes of one trial as they end: the first ones, and one success and one failure.

    Those two are the first success and the earliest failure, which come first in the report's table.
    """

    def __init__(self, mode: TaskMode) -> None:
        self._mode = mode
        self._pictured: dict[int, Episode] = {}
        self._filmed: dict[bool, tuple[tuple[int, int], Episode]] = {}

    def offer(self, repeat: int, failure: str, steps: int, fetch: Callable[[], Episode]) -> None:
        """Keeps the episode if it is one of those wanted. Only then is it copied from the device."""
        if repeat < max(_PICTURES, len(self._mode.lighting)):
            self._pictured[repeat] = fetch()
        success, place = not failure, (steps if failure else 0, repeat)
        if success not in self._filmed or place < self._filmed[success][0]:
            self._filmed[success] = place, fetch()

    def write(self, folder: Path) -> None:
        items = [self._picture(episode, folder) for _, episode in sorted(self._pictured.items())]
        for _, (_, episode) in sorted(self._filmed.items(), reverse=True):
            items += self._videos(episode, folder)
        add_media(folder, items)

    def _picture(self, episode: Episode, folder: Path) -> MediaItem:
        image = next(episode.images(every=len(episode.qpos)))
        write_image(path := media_path(folder, f"{episode.name} first sight", ".png"), image)
        light = f", {episode.draws['lighting']} light" if "lighting" in episode.draws else ""
        caption = f"First sight in {self._mode.name}{light}: brightness {brightness(torch.from_numpy(image)):.3f}"
        return MediaItem(file=path.name, caption=caption, clip=episode.name, repeat=0)

    def _videos(self, episode: Episode, folder: Path) -> Iterator[MediaItem]:
        views = {
            "head": episode.images(every=_STEPS_PER_FRAME),
            "overhead": episode.images(_overhead_camera(episode), _STEPS_PER_FRAME),
        }
        for view, frames in views.items():
            write_video(path := media_path(folder, f"{episode.name} {view}", ".mp4"), frames, FPS / _STEPS_PER_FRAME)
            caption = (
                f"{view.capitalize()} camera: {episode.failure or 'success'} after {len(episode.qpos) / FPS:.1f} s"
            )
            yield MediaItem(file=path.name, caption=caption, clip=episode.name, repeat=0, success=episode.success)


def _overhead_camera(episode: Episode) -> Camera:
    """Returns a fixed camera that sees the robot's whole path and every prop that is above the floor."""
    points = np.vstack([episode.qpos[:, :3], episode.prop_pos[episode.prop_pos[:, 2] >= 0]])
    centre = (points.min(axis=0) + points.max(axis=0)) / 2
    radius = float(np.hypot(np.linalg.norm(points - centre, axis=1).max(), _MARGIN))
    model = overhead_model(episode.task, centre, radius)
    return Camera(model, episode.task.scene, _OVERHEAD_SIZE, episode.runner.camera.device)
