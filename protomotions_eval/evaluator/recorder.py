"""Records the steps of scored episodes, and saves a tracker's poses as a motion library."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from motion_lib.clip import Clip
from motion_lib.errors import InputError
from motion_lib.library import MotionLib, StoredClip, Tables
from motion_lib.packed import check_replaceable, save_packed
from protomotions_eval.env.protocol import NO_JOB, WAITING
from protomotions_eval.evaluator.rollout import STEPS_PER_READ, Rollout, StepHook
from protomotions_eval.runtime.state import State
from protomotions_eval.utils.files import prepare_folder, staged


class Recorder(StepHook):
    """Appends a row for each scored step to a buffer on the device.

    Args:
        read: Runs on the host after each stretch of steps. It takes rows with `drain`, or reads and clears `counts`.
        before, after: The env's tensors [envs, width] that make up a row, as they are before and after the step.
        capacity: The most rows that an env may hold. None: those of one stretch of the default length.

    Attributes:
        rows: [envs, capacity + 1, width]. The last row of each env takes what is not kept.
        labels: int32 [envs, capacity + 1, 3], each row's job, its step counted from 1, and the step's faults.
        counts: [envs], the rows that each env holds.
    """

    def __init__(
        self,
        rollout: Rollout,
        read: Callable[["Recorder", Rollout], None],
        before: Sequence[torch.Tensor] = (),
        after: Sequence[torch.Tensor] = (),
        capacity: int | None = None,
    ) -> None:
        envs, device = rollout.env.num_envs, rollout.env.device
        self._read, self._before, self._after = read, list(before), list(after)
        self._capacity, self._split = capacity or STEPS_PER_READ[device.type], sum(it.shape[1] for it in before)
        self.rows = torch.zeros(envs, self._capacity + 1, sum(it.shape[1] for it in (*before, *after)), device=device)
        self.labels = rollout.jobs.new_zeros(envs, self._capacity + 1, 3)
        self._envs = torch.arange(envs, device=device)
        self.counts = torch.zeros_like(self._envs)

    def drain(self, faultless: bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Empties the buffer. Returns the jobs, steps and rows, env by env and in order of time.

        Args:
            faultless: Whether to leave out the steps on which the world overflowed or was not finite.
        """
        kept = torch.arange(self._capacity + 1, device=self.counts.device) < self.counts[:, None]
        if faultless:
            kept &= self.labels[..., 2] == 0
        self.counts.zero_()
        jobs, steps, _ = self.labels[kept].cpu().numpy().T
        return jobs, steps, self.rows[kept].cpu().numpy()

    def reset(self, rollout: Rollout) -> None:
        self.counts.zero_()

    def before_steps(self, rollout: Rollout) -> int:
        return self._capacity

    def before_step(self, rollout: Rollout) -> None:
        if self._before:
            self.rows[self._envs, self.counts, : self._split] = torch.hstack(self._before)

    def after_step(self, rollout: Rollout) -> None:
        if self._after:
            self.rows[self._envs, self.counts, self._split :] = torch.hstack(self._after)
        self.labels[self._envs, self.counts] = torch.stack([rollout.jobs, rollout.steps + 1, rollout.faults], dim=1)
        self.counts += (rollout.jobs != NO_JOB) & (rollout.outcomes != WAITING)

    def after_steps(self, rollout: Rollout) -> None:
        self._read(self, rollout)

    def live_state(self) -> State:
        return {"rows": self.rows, "labels": self.labels, "counts": self.counts}


class RolloutWriter:
    """Saves the poses of each clip's first episode as a packed library, for `save_rollouts`.

    The poses go to a scratch file that is laid out like the library, so memory does not grow with them.

    Args:
        env: An env with a `motion_lib`, a `robot` and `state.qpos`, as the tracking env has.
    """

    def __init__(self, env: Any, jobs_per_clip: int, path: Path) -> None:
        if not hasattr(env, "motion_lib"):
            raise InputError(f"{type(env).__name__} has no motion library to save rollouts like; remove save_rollouts")
        self._library: MotionLib = env.motion_lib
        self._joint_names, self._jobs_per_clip, self._path = env.robot.joint_names, jobs_per_clip, path
        self._check_path()  # A failed evaluation does not stop training, so a bad path must be refused before it.

    def make_hook(self, rollout: Any) -> Recorder:
        return Recorder(rollout, self._store, after=[rollout.env.state.qpos])

    def begin(self) -> None:
        self._check_path()
        self._frames = np.zeros(len(self._library), int)
        with tempfile.TemporaryFile(dir=prepare_folder(self._path.parent)) as scratch:  # The map outlives the handle.
            # The whole file is written now, because a memory map that meets a full disk kills the process.
            scratch.write(np.ascontiguousarray(self._library.qpos).data)
            scratch.flush()
            self._qpos = np.memmap(scratch, np.float32, "r+", shape=self._library.qpos.shape)

    def save(self) -> None:
        """Closes the gaps that failed episodes left, in place, and writes the library."""
        library, qpos, played, end, infos = self._library, self._qpos, np.flatnonzero(self._frames), 0, []
        del self._qpos
        for clip in played:
            start, frames = library.starts[clip], self._frames[clip]
            stored = StoredClip.of(Clip(library.clips[clip].name, qpos[start:][:frames], library.fps), library.fps)
            qpos[end : end + frames] = stored.qpos
            end += frames
            infos.append(stored.info)
        if infos:
            count, name = len(infos), self._path.name
            tables = Tables(
                qpos[:end], library.qvel[:0], self._frames[played] - 1, np.zeros(count, bool), np.ones(count)
            )
            with staged(self._path.parent, [name]) as staging:
                rollouts = MotionLib.from_tables(infos, tables, library.fps)
                save_packed(rollouts, self._joint_names, staging / name, "rollouts")

    def _check_path(self) -> None:
        """Rollouts may replace earlier rollouts, unless those are the clips that are being played."""
        sources = {*self._library.inputs, *(clip.source for clip in self._library.clips if clip.source is not None)}
        check_replaceable(self._path, "rollouts", sources)

    def _store(self, recorder: Recorder, rollout: Rollout) -> None:
        jobs, frames, qpos = recorder.drain()
        first = jobs % self._jobs_per_clip == 0
        clips = jobs[first] // self._jobs_per_clip
        self._qpos[self._library.starts[clips] + frames[first]] = qpos[first]
        np.maximum.at(self._frames, clips, frames[first] + 1)
