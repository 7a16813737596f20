"""The distinct clips of a run, at the control rate."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from motion_lib.clip import Clip
from motion_lib.defects import Defect, check_placement, without_start_glitch
from motion_lib.errors import InputError, error_context
from motion_lib.options import Entry
from motion_lib.skeleton import ROOT_QPOS, Skeleton

# Recentring leaves rounding noise near 1e-14 m, which chaotic dynamics could amplify into another verdict.
# Rounding to this grid (m) gives a translated clip exactly the same frames.
_POSITION_GRID = 2.0**-24


@dataclass(frozen=True)
class ClipInfo:
    """A clip's name, identity and origin, without its frames."""

    name: str
    digest: str
    """SHA-256 of the stored frames: the clip's identity, whatever its file is called."""
    source: Path | None
    aliases: tuple[str, ...]
    """The names of other clips that have the same content."""
    defects: tuple[Defect, ...] = ()
    reading: str = ""
    """Describes the file's format and conventions, and how each convention was determined."""
    entry: Entry | None = None
    """The settings with which a list has to name `source` to give this clip again."""


class StoredClip(NamedTuple):
    """A clip in the form in which a library keeps it."""

    info: ClipInfo
    qpos: np.ndarray
    qvel: np.ndarray | None
    weight: float = 1.0

    @classmethod
    def of(cls, clip: Clip, fps: float, defects: tuple[Defect, ...] = ()) -> Self:
        qpos, qvel = _stored_frames(clip, fps)
        return cls(ClipInfo(clip.name, frames_digest(qpos, qvel), clip.source, (), defects), qpos, qvel)


class Tables(NamedTuple):
    """The arrays that define a `MotionLib`. Its other arrays are derived from them."""

    qpos: np.ndarray
    qvel: np.ndarray
    steps: np.ndarray
    has_qvel: np.ndarray
    weights: np.ndarray


Frames = tuple[np.ndarray, np.ndarray]
"""The `qpos` and `qvel` of a library."""


class MotionLib:
    """Clips resampled to `fps`, moved to start at the origin and packed end to end.

    A clip's motion id is its index in name order, so the order in which clips are given changes nothing.

    Args:
        skeleton: The robot on which each `Clip` is checked for defects and for a glitch at its start.
            None: clips are not checked.

    Attributes:
        qpos: float32 [all frames, 7 + joints].
        qvel: float32 [frames of the clips that bring velocities, 6 + joints].
        starts, qvel_starts: [clips], each clip's first row in `qpos` and in `qvel` (-1: it has none).
        steps: [clips], control steps to play each clip, one less than its frames.
        weights: float64 [clips], initial sampling weights. Duplicates share the largest of theirs.
        skipped: The error message of each file that `skip_bad` left out.
        file: The packed file that holds exactly this library, if any. Its frames are read and checked on first use.
        inputs: Every file that was given for this library, also those whose clips were left out.
    """

    skipped: tuple[str, ...] = ()
    file: Path | None = None
    inputs: tuple[Path, ...] = ()
    _frames: Frames | Callable[[], Frames]

    def __init__(self, clips: Iterable[Clip | StoredClip], fps: float, skeleton: Skeleton | None = None) -> None:
        stored = (clip if isinstance(clip, StoredClip) else _store(clip, fps, skeleton) for clip in clips)
        infos, poses, velocities, weights = zip(*distinct(stored), strict=True)
        if len({qpos.shape[1] for qpos in poses}) > 1:
            raise InputError("the clips differ in their number of joints; give clips of one robot")
        no_qvel = np.empty((0, poses[0].shape[1] - 1), np.float32)
        qvel = np.concatenate([no_qvel if it is None else it for it in velocities])
        steps, has_qvel = np.array([len(qpos) - 1 for qpos in poses]), np.array([it is not None for it in velocities])
        self._set_tables(infos, Tables(np.concatenate(poses), qvel, steps, has_qvel, np.array(weights, float)), fps)

    @classmethod
    def from_tables(
        cls, clips: Sequence[ClipInfo], tables: Tables, fps: float, read_frames: Callable[[], Frames] | None = None
    ) -> Self:
        """Builds a library on existing tables, without copying or checking them.

        Args:
            read_frames: Is called once, when the frames are first needed, in place of the tables' `qpos` and `qvel`.
        """
        library = cls.__new__(cls)
        library._set_tables(clips, tables, fps)
        library._frames = read_frames or library._frames
        return library

    @property
    def qpos(self) -> np.ndarray:
        return self._loaded_frames()[0]

    @property
    def qvel(self) -> np.ndarray:
        return self._loaded_frames()[1]

    @property
    def tables(self) -> Tables:
        return Tables(self.qpos, self.qvel, self.steps, self.qvel_starts >= 0, self.weights)

    def __getstate__(self) -> dict[str, Any]:
        """Pickles the frames themselves, since another process cannot read from this one's open file."""
        return vars(self) | {"_frames": self._loaded_frames()}

    def __len__(self) -> int:
        return len(self.clips)

    def clip(self, motion_id: int) -> Clip:
        """Returns a clip as it is played: resampled and moved to the origin."""
        info, qpos, qvel, _ = self.stored(motion_id)
        return Clip(info.name, qpos, self.fps, qvel, info.source)

    def stored(self, motion_id: int) -> StoredClip:
        """Returns a view of a clip, from which another library can be built with bit-identical frames."""
        frames, start, qvel_start = self.steps[motion_id] + 1, self.starts[motion_id], self.qvel_starts[motion_id]
        qvel = None if qvel_start < 0 else self.qvel[qvel_start : qvel_start + frames]
        return StoredClip(self.clips[motion_id], self.qpos[start : start + frames], qvel, self.weights[motion_id])

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the set of clips, whatever their names."""
        return hashlib.sha256("".join(sorted(clip.digest for clip in self.clips)).encode()).hexdigest()

    def _loaded_frames(self) -> Frames:
        if callable(self._frames):
            self._frames = self._frames()
        return self._frames

    def _set_tables(self, clips: Sequence[ClipInfo], tables: Tables, fps: float) -> None:
        self._frames = tables.qpos, tables.qvel
        self.clips, self.steps, self.weights, self.fps = list(clips), tables.steps, tables.weights, fps
        self.starts, self.qvel_starts = first_rows(tables.steps, tables.has_qvel)


def first_rows(steps: np.ndarray, has_qvel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each clip's first row in `qpos` and in `qvel` (-1: it has none), for clips that are laid end to end."""
    frames = steps + 1
    return np.cumsum(frames) - frames, np.where(has_qvel, np.cumsum(frames * has_qvel) - frames, -1)


def frames_digest(qpos: np.ndarray, qvel: np.ndarray | None) -> str:
    digest = hashlib.sha256(np.ascontiguousarray(qpos).data)
    if qvel is not None:
        digest.update(np.ascontiguousarray(qvel).data)
    return digest.hexdigest()


def distinct(clips: Iterable[StoredClip]) -> list[StoredClip]:
    """Merges clips of equal content, and sorts the result by name."""
    by_content = defaultdict(list)
    for clip in clips:
        by_content[clip.info.digest].append(clip)
    if not by_content:
        raise InputError("there are no clips to score; give at least one")
    return sorted(map(_merged, by_content.values()), key=lambda clip: (clip.info.name, clip.info.digest))


def _store(clip: Clip, fps: float, skeleton: Skeleton | None) -> StoredClip:
    with error_context(clip.source or clip.name):
        if skeleton is None:
            return StoredClip.of(clip, fps)
        if (joints := clip.qpos.shape[1] - ROOT_QPOS) != len(skeleton.joint_names):
            raise InputError(f"it has {joints} joints and the robot has {len(skeleton.joint_names)}; retarget it")
        check_placement([clip.qpos], skeleton)
        clip, defects = without_start_glitch(clip, skeleton, None)
        return StoredClip.of(clip, fps, defects)


def _merged(duplicates: list[StoredClip]) -> StoredClip:
    """Merges clips of equal content into one, under the first of their names."""
    first = min(duplicates, key=lambda clip: clip.info.name)
    if len(duplicates) == 1:
        return first
    names = {name for clip in duplicates for name in (clip.info.name, *clip.info.aliases)}
    info = replace(first.info, aliases=tuple(sorted(names - {first.info.name})))
    return first._replace(info=info, weight=max(clip.weight for clip in duplicates))


def _stored_frames(clip: Clip, fps: float) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns a motion's canonical float32 frames: resampled, recentred, with unit quaternions of a fixed sign."""
    clip = clip.resampled(fps)
    qpos = clip.qpos.astype(np.float64)
    qpos[:, :2] = np.round((qpos[:, :2] - qpos[0, :2]) / _POSITION_GRID) * _POSITION_GRID
    quat = qpos[:, 3:ROOT_QPOS]
    largest = np.take_along_axis(quat, np.abs(quat).argmax(axis=1, keepdims=True), axis=1)
    quat /= np.copysign(np.linalg.norm(quat, axis=1, keepdims=True), largest)
    # Adding zero turns -0.0 into 0.0, which would otherwise give another hash.
    return (qpos + 0.0).astype(np.float32), None if clip.qvel is None else clip.qvel.astype(np.float32)
