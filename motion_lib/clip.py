"""One reference motion, in MuJoCo's coordinates."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from motion_lib.errors import InputError
from motion_lib.skeleton import ROOT_QPOS

MIN_FPS, MAX_FPS = 1.0, 2000.0
MAX_SECONDS = 2 * 3600.0
_MAX_ROOT_HEIGHT = 20.0  # m. A clip in centimetres exceeds this, since its pelvis is at about 80.
_MAX_VALUE = 1e7  # Map coordinates in metres stay below this.
_QUAT_NORM_TOLERANCE = 0.05


@dataclass(frozen=True, eq=False)
class Clip:
    """A motion at a fixed frame rate, in metres and radians, z up. Invalid data is refused on construction."""

    name: str
    qpos: np.ndarray
    """[frames, 7 + joints]: root position, root quaternion (wxyz) and joint angles in the robot's order."""
    fps: float
    qvel: np.ndarray | None = None
    """[frames, 6 + joints] in MuJoCo's layout. None: central differences of the resampled frames are used."""
    source: Path | None = None

    def __post_init__(self) -> None:
        check_frames(self.qpos)
        check_fps(self.fps)
        if self.duration > MAX_SECONDS:
            raise InputError(f"it lasts {self.duration:.0f} s and the limit is {MAX_SECONDS:.0f} s; split it")
        expected = (len(self.qpos), self.qpos.shape[1] - 1)
        if self.qvel is not None and (self.qvel.shape != expected or not np.isfinite(self.qvel).all()):
            raise InputError(f"its velocities must be finite and of shape {expected}")

    @property
    def duration(self) -> float:
        return (len(self.qpos) - 1) / self.fps

    def velocities(self) -> np.ndarray:
        """Returns [frames, 6 + joints]: the clip's own `qvel`, or else central differences at its own rate."""
        if self.qvel is not None:
            return self.qvel
        rotation = root_rotation(self.qpos)
        turned = np.vstack([np.zeros(3), (rotation[:-1].inv() * rotation[1:]).as_rotvec().cumsum(axis=0)])
        return np.gradient(np.hstack([self.qpos[:, :3], turned, self.qpos[:, ROOT_QPOS:]]), 1 / self.fps, axis=0)

    def window(self, start: int, frames: int) -> Self:
        """Returns the clip of up to `frames` frames that begins at frame `start`."""
        rows = slice(start, start + frames)
        qvel = None if self.qvel is None else self.qvel[rows]
        return replace(self, name=f"{self.name}@{start}+{frames}", qpos=self.qpos[rows], qvel=qvel, source=None)

    def resampled(self, fps: float) -> Self:
        """Returns the motion at another rate, interpolated linearly, with slerp for the root's rotation."""
        if fps == self.fps:
            return self
        # The epsilon keeps a last frame that misses the new time grid only by rounding.
        steps = int(self.duration * fps + 1e-6)
        if steps == 0:
            raise InputError(f"it lasts {self.duration:.3f} s, less than one control step; remove it")
        position = np.arange(steps + 1) * self.fps / fps
        before = np.minimum(position.astype(int), len(self.qpos) - 2)
        blend = (position - before)[:, None]
        start, end = self.qpos[before].astype(np.float64), self.qpos[before + 1]
        qpos = start + blend * (end - start)
        qpos[:, 3:ROOT_QPOS] = _slerp(start[:, 3:ROOT_QPOS], end[:, 3:ROOT_QPOS], blend)
        return replace(self, qpos=qpos, fps=fps, qvel=None)


def root_rotation(qpos: np.ndarray) -> Rotation:
    return Rotation.from_quat(qpos[:, 3:ROOT_QPOS], scalar_first=True)


def link_positions(qpos: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Transforms link offsets from the root's frame to world positions [frames, links, 3]."""
    return qpos[:, None, :3] + offsets @ root_rotation(qpos).as_matrix().mT


def spread_frames(frames: int, count: int) -> np.ndarray:
    """Returns the indexes of up to `count` evenly spaced frames, from the first to the last."""
    return np.unique(np.linspace(0, frames - 1, count).astype(int))


def check_fps(fps: float) -> None:
    if not MIN_FPS <= fps <= MAX_FPS:
        raise InputError(f"the frame rate is {fps:g}; expected {MIN_FPS:g} to {MAX_FPS:g} frames a second")


def check_frames(qpos: np.ndarray) -> None:
    """Raises `InputError` for rows that cannot be a humanoid's poses in either quaternion order."""
    if qpos.ndim != 2 or qpos.shape[1] <= ROOT_QPOS:
        raise InputError(f"its poses have shape {qpos.shape}; expected [frames, 7 + joints]")
    if len(qpos) < 2:
        raise InputError(f"it has {len(qpos)} frame(s); a clip needs at least 2")
    _refuse_frames(~np.isfinite(qpos).all(axis=1), "holds NaN or infinity; repair or trim the clip")
    _refuse_frames(np.abs(qpos).max(axis=1) > _MAX_VALUE, f"holds a value over {_MAX_VALUE:g}; repair or trim the clip")
    _refuse_frames(
        np.abs(np.linalg.norm(qpos[:, 3:ROOT_QPOS], axis=1) - 1) > _QUAT_NORM_TOLERANCE,
        "has no unit quaternion for its root; expected position (3), quaternion (4), then joint angles",
    )
    _refuse_frames(
        np.abs(qpos[:, ROOT_QPOS:]).max(axis=1) > 2 * np.pi,
        "has a joint angle beyond a full turn; convert degrees to radians",
    )
    _refuse_frames(
        np.abs(qpos[:, 2]) > _MAX_ROOT_HEIGHT,
        f"has its root over {_MAX_ROOT_HEIGHT:g} m from the floor; convert to metres, z up",
    )


def _refuse_frames(bad: np.ndarray, problem: str) -> None:
    if bad.any():
        raise InputError(f"frame {bad.argmax()} {problem}")


def _slerp(start: np.ndarray, end: np.ndarray, blend: np.ndarray) -> np.ndarray:
    """Interpolates quaternions [frames, 4] along the shorter arc, ten times faster than SciPy's Slerp."""
    start, end = (quat / np.linalg.norm(quat, axis=1, keepdims=True) for quat in (start, end))
    cosine = (start * end).sum(axis=1, keepdims=True)
    turns = np.arccos(np.minimum(np.abs(cosine), 1)) / np.pi
    # The weights are sin(t a) / sin(a), written with sinc so that equal rotations need no special case.
    of_start, of_end = (share * np.sinc(share * turns) / np.sinc(turns) for share in (1 - blend, blend))
    return of_start * start + np.copysign(of_end, cosine) * end
