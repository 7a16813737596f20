"""What the robots did, streamed to disk and saved as a motion library."""

import tempfile
from pathlib import Path

import numpy as np
import torch

from motion_lib.clip import Clip
from motion_lib.library import MotionLib, StoredClip, Tables
from motion_lib.packed import check_replaceable, save_packed
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.utils.files import prepare_folder, staged


def check_rollouts_path(path: Path, library: MotionLib) -> None:
    """Rollouts may replace earlier rollouts, unless those are the clips that are being played."""
    sources = {*library.inputs, *(clip.source for clip in library.clips if clip.source is not None)}
    check_replaceable(path, "rollouts", sources)


class TrajectoryBuffer:
    """The poses of the last few steps, on the device. `record` is part of the captured step."""

    def __init__(self, env: TrackingEnv, jobs: torch.Tensor, steps: int) -> None:
        self._env, self._jobs = env, jobs
        self._cursor = torch.zeros(1, dtype=torch.long, device=env.device)
        self.qpos = env.state.qpos.repeat(steps, 1, 1)
        self.jobs, self.frames = jobs.repeat(steps, 1), jobs.repeat(steps, 1)

    def record(self) -> None:
        state = self._env.state
        self.qpos.index_copy_(0, self._cursor, state.qpos[None])
        self.frames.index_copy_(0, self._cursor, state.age[None])
        self.jobs.index_copy_(0, self._cursor, torch.where(self._env.sim.faults == 0, self._jobs, -1)[None])
        self._cursor.add_(1).remainder_(len(self.qpos))


class Recording:
    """Each clip's first episode, in a scratch file that is laid out like the library."""

    def __init__(self, env: TrackingEnv, jobs_per_clip: int, path: Path) -> None:
        check_rollouts_path(path, env.motion_lib)
        prepare_folder(path.parent)
        self._env, self._jobs_per_clip, self._path = env, jobs_per_clip, path
        self._frames = np.zeros(len(env.motion_lib), int)
        with tempfile.TemporaryFile(dir=path.parent) as scratch:  # The map outlives the handle.
            # Written out now: a map that meets a full disk later would kill the process without a word.
            scratch.write(np.ascontiguousarray(env.motion_lib.qpos).data)
            scratch.flush()
            self._qpos = np.memmap(scratch, np.float32, "r+", shape=env.motion_lib.qpos.shape)

    def take(self, tape: TrajectoryBuffer) -> None:
        kept = (tape.jobs >= 0) & (tape.jobs % self._jobs_per_clip == 0)
        clips, frames = (tape.jobs[kept] // self._jobs_per_clip).cpu().numpy(), tape.frames[kept].cpu().numpy()
        self._qpos[self._env.motion_lib.starts[clips] + frames] = tape.qpos[kept].cpu().numpy()
        np.maximum.at(self._frames, clips, frames + 1)

    def save(self) -> None:
        """Closes the gaps that failed episodes left, in place, and writes the library."""
        library, played, end, infos = self._env.motion_lib, np.flatnonzero(self._frames), 0, []
        for clip in played:
            start, frames = library.starts[clip], self._frames[clip]
            stored = StoredClip.of(
                Clip(library.clips[clip].name, self._qpos[start : start + frames], library.fps), library.fps
            )
            self._qpos[end : end + frames] = stored.qpos
            end += frames
            infos.append(stored.info)
        if infos:
            count = len(infos)
            tables = Tables(
                self._qpos[:end], library.qvel[:0], self._frames[played] - 1, np.zeros(count, bool), np.ones(count)
            )
            rollouts, name = MotionLib.from_tables(infos, tables, library.fps), self._path.name
            with staged(self._path.parent, [name]) as staging:
                save_packed(rollouts, self._env.robot.joint_names, staging / name, "rollouts")
