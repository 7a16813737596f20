"""The distinct clips of a run, at the control rate."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from motion_lib.clip import Clip
from motion_lib.errors import InputError, blamed_on
from motion_lib.skeleton import ROOT_QPOS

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


class MotionLib:
    """Clips resampled to `fps`, moved to start at the origin and packed end to end.

    A clip's motion id is its place in name order, so the order in which clips are given changes nothing.

    Attributes:
        qpos: float32 [all frames, 7 + joints].
        qvel: float32 [frames of the clips that bring velocities, 6 + joints].
        starts, qvel_starts: [clips], each clip's first row in `qpos` and in `qvel` (-1: it has none).
        steps: [clips], control steps to play each clip, one less than its frames.
    """

    def __init__(self, clips: Iterable[Clip], fps: float) -> None:
        stored: dict[str, tuple[np.ndarray, np.ndarray | None]] = {}
        origins: dict[str, dict[str, Path | None]] = {}
        for clip in clips:
            qpos, qvel = _stored_frames(clip, fps)
            digest = hashlib.sha256(qpos.tobytes() + (b"" if qvel is None else qvel.tobytes())).hexdigest()
            stored.setdefault(digest, (qpos, qvel))
            origins.setdefault(digest, {})[clip.name] = clip.source
        if not stored:
            raise InputError("there are no clips to score; give at least one")

        self.fps = fps
        self.clips = sorted((_describe(*item) for item in origins.items()), key=lambda clip: (clip.name, clip.digest))
        poses, velocities = zip(*(stored[clip.digest] for clip in self.clips), strict=True)
        if len({qpos.shape[1] for qpos in poses}) > 1:
            raise InputError("the clips differ in their number of joints; give clips of one robot")
        frames = np.array([len(qpos) for qpos in poses])
        has_qvel = np.array([qvel is not None for qvel in velocities])
        self.qpos = np.concatenate(poses)
        no_qvel = np.empty((0, self.qpos.shape[1] - 1), np.float32)
        self.qvel = np.concatenate([no_qvel if qvel is None else qvel for qvel in velocities])
        self.starts = np.cumsum(frames) - frames
        self.qvel_starts = np.where(has_qvel, np.cumsum(frames * has_qvel) - frames, -1)
        self.steps = frames - 1

    def __len__(self) -> int:
        return len(self.clips)

    def clip(self, motion_id: int) -> Clip:
        """A clip as it is played."""
        frames, start, qvel_start = self.steps[motion_id] + 1, self.starts[motion_id], self.qvel_starts[motion_id]
        qvel = None if qvel_start < 0 else self.qvel[qvel_start : qvel_start + frames]
        info = self.clips[motion_id]
        return Clip(info.name, self.qpos[start : start + frames], self.fps, qvel, info.source)

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the set of clips, whatever their names."""
        return hashlib.sha256("".join(sorted(clip.digest for clip in self.clips)).encode()).hexdigest()


def _describe(digest: str, sources: dict[str, Path | None]) -> ClipInfo:
    name, *aliases = sorted(sources)
    return ClipInfo(name, digest, sources[name], tuple(aliases))


def _stored_frames(clip: Clip, fps: float) -> tuple[np.ndarray, np.ndarray | None]:
    """The one float32 form of a motion: recentred, with unit quaternions of one sign."""
    with blamed_on(clip.source or clip.name):
        clip = clip.resampled(fps)
    qpos = clip.qpos.astype(np.float64)
    qpos[:, :2] = np.round((qpos[:, :2] - qpos[0, :2]) / _POSITION_GRID) * _POSITION_GRID
    quat = qpos[:, 3:ROOT_QPOS]
    largest = np.take_along_axis(quat, np.abs(quat).argmax(axis=1, keepdims=True), axis=1)
    quat /= np.copysign(np.linalg.norm(quat, axis=1, keepdims=True), largest)
    # Adding zero turns -0.0 into 0.0, which would otherwise hash apart.
    return (qpos + 0.0).astype(np.float32), None if clip.qvel is None else clip.qvel.astype(np.float32)
