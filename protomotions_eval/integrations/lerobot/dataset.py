"""Writes recorded episodes as a LeRobotDataset, using LeRobot's own writer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from motion_lib.errors import InputError
from motion_lib.paths import user_path
from protomotions_eval.integrations.lerobot import ACTION, importing_lerobot
from protomotions_eval.results.result import Result
from protomotions_eval.results.stored import save_result
from protomotions_eval.utils.files import prepare_folder, staging_folder

G1 = "unitree_g1"
"""The robot's type, as LeRobot calls it."""

_SUCCESS = "next.success"
_MIN_VIDEO_SIDE = 32  # LeRobot's AV1 encoder kills the process on smaller images.

Feature = dict[str, Any]
Features = dict[str, Feature]


class DatasetEpisode(NamedTuple):
    task: str
    success: bool
    actions: np.ndarray
    columns: Mapping[str, Iterable[np.ndarray]]
    """The values, step by step, of each feature other than the action."""


class Recorded(NamedTuple):
    """The result of all episodes that were played, and the numbers of episodes and frames that the dataset kept."""

    result: Result
    episodes: int
    frames: int


def vector_feature(names: Sequence[str]) -> Feature:
    return {"dtype": "float32", "shape": (len(names),), "names": list(names)}


def image_feature(size: tuple[int, int], video: bool) -> Feature:
    if video and min(size) < _MIN_VIDEO_SIDE:
        raise InputError(f"video needs {_MIN_VIDEO_SIDE} pixels a side; raise --image-size, or drop --video")
    return {"dtype": "video" if video else "image", "shape": (*size, 3), "names": ["height", "width", "channels"]}


class DatasetWriter:
    """Builds a dataset in a scratch folder. LeRobot takes one episode at a time, so steps are buffered on disk."""

    def __init__(self, scratch: Path, out: Path) -> None:
        self._scratch, self._out = scratch, out

    def append_steps(self, job: int, rows: np.ndarray, is_start: bool = True) -> None:
        """Appends float32 rows to a job's buffer. With `is_start`, they replace its earlier rows."""
        with (self._scratch / str(job)).open("wb" if is_start else "ab") as file:
            file.write(rows.tobytes())

    def pop_episode(self, job: int, widths: Sequence[int]) -> list[np.ndarray]:
        """Removes a job's buffer, and returns its rows before the first non-finite one as arrays [steps, width]."""
        file = self._scratch / str(job)
        rows = np.fromfile(file, np.float32).reshape(-1, sum(widths))
        file.unlink()
        return np.hsplit(rows[np.logical_and.accumulate(np.isfinite(rows).all(axis=1))], np.cumsum(widths)[:-1])

    def write(
        self, episodes: Iterable[DatasetEpisode], features: Features, fps: int, robot_type: str, result: Result
    ) -> Recorded:
        """Writes the dataset, and moves it to the output folder once it is complete."""
        import datasets
        from lerobot.datasets.lerobot_dataset import LeRobotDataset

        features, root = features | {_SUCCESS: {"dtype": "bool", "shape": (1,), "names": None}}, self._scratch / "new"
        dataset = LeRobotDataset.create("local/recording", fps, features, root, robot_type, video_backend="pyav")
        with ExitStack() as cleanup:
            cleanup.callback(dataset.finalize)
            if datasets.is_progress_bar_enabled():  # LeRobot's writer would draw a bar for each episode.
                datasets.disable_progress_bars()
                cleanup.callback(datasets.enable_progress_bars)
            for episode in episodes:
                _add_episode(dataset, episode)
        if not dataset.meta.total_episodes:
            raise InputError("no episode succeeded, so there is nothing to record; pass --keep-failures to keep all")
        save_result(result, root / "result")
        root.rename(self._out)
        return Recorded(result, dataset.meta.total_episodes, dataset.meta.total_frames)


@contextmanager
def open_dataset_writer(out: str | Path) -> Iterator[DatasetWriter]:
    """Checks before a long run that a dataset can be written to `out`. After an error, no partial dataset is left."""
    out = user_path(out).resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: it exists, and a dataset replaces nothing; choose a new folder")
    if out == Path.cwd() or out.is_mount():
        raise InputError(f"{out}: the dataset would have to take this folder's place; choose a new folder inside it")
    with importing_lerobot():
        import lerobot.datasets  # noqa: F401
    with staging_folder(prepare_folder(out.parent)) as scratch:
        yield DatasetWriter(scratch, out)


def _add_episode(dataset: Any, episode: DatasetEpisode) -> None:
    successes = episode.success & (np.arange(len(episode.actions))[::-1, None] == 0)  # Only the last step can be True.
    columns = {**episode.columns, ACTION: episode.actions, _SUCCESS: successes}
    for values in zip(*columns.values(), strict=True):
        dataset.add_frame(dict(zip(columns, values, strict=True)) | {"task": episode.task})
    dataset.save_episode()
