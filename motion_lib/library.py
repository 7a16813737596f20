"""The distinct clips of a run, at the control rate."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from motion_lib.clip import Clip
from motion_lib.defects import Defect, find_defects
from motion_lib.errors import InputError, blamed_on
from motion_lib.options import Entry
from motion_lib.skeleton import ROOT_QPOS, Skeleton

# Recentring leaves rounding noise near 1e-14 m, and chaotic dynamics would turn its last bit into another verdict.
# Snapping to this grid (m) gives a moved clip the very same frames.
_POSITION_GRID = 2.0**-24


@dataclass(frozen=True)
class ClipInfo:
    name: str
    digest: str
    """SHA-256 of the stored frames: the clip's identity, whatever its file is called."""
    source: Path | None
    aliases: tuple[str, ...]
    """The names of other clips that have the same content."""
    defects: tuple[Defect, ...] = ()
    reading: str = ""
    """The file's format and conventions, each with its basis."""
    entry: Entry | None = None
    """What a list has to say about `source` to give this clip again."""


class StoredClip(NamedTuple):
    """A clip in the form in which a library keeps it."""

    info: ClipInfo
    qpos: np.ndarray
    qvel: np.ndarray | None
    weight: float = 1.0

    @classmethod
    def of(cls, clip: Clip, fps: float, defects: tuple[Defect, ...] = ()) -> Self:
        qpos, qvel = _stored_frames(clip, fps)
        digest = hashlib.sha256(qpos.tobytes() + (b"" if qvel is None else qvel.tobytes())).hexdigest()
        return cls(ClipInfo(clip.name, digest, clip.source, (), defects), qpos, qvel)


class Tables(NamedTuple):
    """The arrays from which all others of a `MotionLib` follow."""

    qpos: np.ndarray
    qvel: np.ndarray
    steps: np.ndarray
    has_qvel: np.ndarray
    weights: np.ndarray


class MotionLib:
    """Clips resampled to `fps`, moved to start at the origin and packed end to end.

    A clip's motion id is its place in name order, so the order in which clips are given changes nothing.

    Args:
        skeleton: The robot on which to look for defects in a `Clip`. None: they are not looked for.

    Attributes:
        qpos: float32 [all frames, 7 + joints].
        qvel: float32 [frames of the clips that bring velocities, 6 + joints].
        starts, qvel_starts: [clips], each clip's first row in `qpos` and in `qvel` (-1: it has none).
        steps: [clips], control steps to play each clip, one less than its frames.
        weights: float64 [clips], initial sampling weights. Duplicates share the largest of theirs.
        skipped: Why each file that the user chose to go on without could not be used.
        file: The packed library whose frames these are, mapped and not read. None: they are in memory.
    """

    skipped: tuple[str, ...] = ()
    file: Path | None = None

    def __init__(self, clips: Iterable[Clip | StoredClip], fps: float, skeleton: Skeleton | None = None) -> None:
        stored = (clip if isinstance(clip, StoredClip) else _store(clip, fps, skeleton) for clip in clips)
        infos, poses, velocities, weights = zip(*distinct(stored), strict=True)
        if len({qpos.shape[1] for qpos in poses}) > 1:
            raise InputError("the clips differ in their number of joints; give clips of one robot")
        no_qvel = np.empty((0, poses[0].shape[1] - 1), np.float32)
        tables = Tables(
            qpos=np.concatenate(poses),
            qvel=np.concatenate([no_qvel if qvel is None else qvel for qvel in velocities]),
            steps=np.array([len(qpos) - 1 for qpos in poses]),
            has_qvel=np.array([qvel is not None for qvel in velocities]),
            weights=np.array(weights, np.float64),
        )
        self._adopt(infos, tables, fps)

    @classmethod
    def from_tables(cls, clips: Sequence[ClipInfo], tables: Tables, fps: float) -> Self:
        """Takes the `tables` of an earlier library as they are, so that mapped frames stay on disk."""
        library = cls.__new__(cls)
        library._adopt(clips, tables, fps)
        return library

    def __len__(self) -> int:
        return len(self.clips)

    def clip(self, motion_id: int) -> Clip:
        """A clip as it is played."""
        info, qpos, qvel, _ = self.stored(motion_id)
        return Clip(info.name, qpos, self.fps, qvel, info.source)

    def stored(self, motion_id: int) -> StoredClip:
        """A view of a clip, from which another library can be made without changing a bit of it."""
        frames, start, qvel_start = self.steps[motion_id] + 1, self.starts[motion_id], self.qvel_starts[motion_id]
        qvel = None if qvel_start < 0 else self.qvel[qvel_start : qvel_start + frames]
        return StoredClip(self.clips[motion_id], self.qpos[start : start + frames], qvel, self.weights[motion_id])

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the set of clips, whatever their names."""
        return hashlib.sha256("".join(sorted(clip.digest for clip in self.clips)).encode()).hexdigest()

    def _adopt(self, clips: Sequence[ClipInfo], tables: Tables, fps: float) -> None:
        self.clips, self.tables, self.fps = list(clips), tables, fps
        self.qpos, self.qvel, self.steps, has_qvel, self.weights = tables
        frames = self.steps + 1
        self.starts = np.cumsum(frames) - frames
        self.qvel_starts = np.where(has_qvel, np.cumsum(frames * has_qvel) - frames, -1)


def distinct(clips: Iterable[StoredClip]) -> list[StoredClip]:
    """One of each content, in a library's order."""
    by_content = defaultdict(list)
    for clip in clips:
        by_content[clip.info.digest].append(clip)
    if not by_content:
        raise InputError("there are no clips to score; give at least one")
    return sorted(map(_merged, by_content.values()), key=lambda clip: (clip.info.name, clip.info.digest))


def _store(clip: Clip, fps: float, skeleton: Skeleton | None) -> StoredClip:
    with blamed_on(clip.source or clip.name):
        if skeleton is None:
            return StoredClip.of(clip, fps)
        if (joints := clip.qpos.shape[1] - ROOT_QPOS) != len(skeleton.joint_names):
            raise InputError(f"it has {joints} joints and the robot has {len(skeleton.joint_names)}; retarget it")
        return StoredClip.of(clip, fps, find_defects(clip, skeleton))


def _merged(twins: list[StoredClip]) -> StoredClip:
    """Clips of the same content as one, under the first of their names."""
    first = min(twins, key=lambda clip: clip.info.name)
    if len(twins) == 1:
        return first
    names = {name for twin in twins for name in (twin.info.name, *twin.info.aliases)}
    info = replace(first.info, aliases=tuple(sorted(names - {first.info.name})))
    return first._replace(info=info, weight=max(twin.weight for twin in twins))


def _stored_frames(clip: Clip, fps: float) -> tuple[np.ndarray, np.ndarray | None]:
    """The one float32 form of a motion: recentred, with unit quaternions of one sign."""
    clip = clip.resampled(fps)
    qpos = clip.qpos.astype(np.float64)
    qpos[:, :2] = np.round((qpos[:, :2] - qpos[0, :2]) / _POSITION_GRID) * _POSITION_GRID
    quat = qpos[:, 3:ROOT_QPOS]
    largest = np.take_along_axis(quat, np.abs(quat).argmax(axis=1, keepdims=True), axis=1)
    quat /= np.copysign(np.linalg.norm(quat, axis=1, keepdims=True), largest)
    # Adding zero turns -0.0 into 0.0, which would otherwise hash apart.
    return (qpos + 0.0).astype(np.float32), None if clip.qvel is None else clip.qvel.astype(np.float32)
