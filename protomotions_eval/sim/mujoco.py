"""MuJoCo on the CPU, through its threaded rollout."""

import copy

import mujoco
import numpy as np
from mujoco import rollout

from protomotions_eval.sim.simulator import NON_FINITE, Room, Simulator


class MujocoSimulator(Simulator):
    """Steps in float64 and keeps float32 between control steps. Its arena always has room, so `room` is unused."""

    name = "mujoco"

    def _load_model(self) -> None:
        self.model = copy.copy(self.model)
        # MuJoCo would quietly put a world that blew up back on its feet.
        self.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_AUTORESET
        self._pool = rollout.Rollout(nthread=self.threads)
        self._scratch = [mujoco.MjData(self.model) for _ in range(self.threads)]

    def _allocate(self, num_envs: int, room: Room) -> None:
        super()._allocate(num_envs, room)
        # A row of rollout's state is time, qpos, qvel.
        width = mujoco.mj_stateSize(self.model, mujoco.mjtState.mjSTATE_FULLPHYSICS)
        self._qpos_columns = slice(1, 1 + self.model.nq)
        self._qvel_columns = slice(1 + self.model.nq, 1 + self.model.nq + self.model.nv)
        self._start = np.zeros((num_envs, width))
        self._states = np.empty((num_envs, self.substeps, width))
        self._controls = np.empty((num_envs, self.substeps, self.model.nu))

    def advance(self) -> None:
        qpos, qvel, warmstart = self.qpos.numpy(), self.qvel.numpy(), self.warmstart.numpy()
        self._start[:, self._qpos_columns] = qpos
        self._start[:, self._qvel_columns] = qvel
        self._controls[:] = self.targets.numpy()[:, None]
        self._pool.rollout(
            [self.model] * self.num_envs,
            self._scratch,
            self._start,
            self._controls,
            nstep=self.substeps,
            initial_warmstart=warmstart.astype(np.float64),
            state=self._states,
            skip_checks=True,
        )
        end = self._states[:, -1]
        before_end = self._states[:, -2] if self.substeps > 1 else self._start
        timestep = self.model.opt.timestep
        with np.errstate(over="ignore", invalid="ignore"):
            qpos[:] = end[:, self._qpos_columns]
            qvel[:] = end[:, self._qvel_columns]
            # Rollout does not return the solver's last acceleration. The last change of velocity is close to it.
            warmstart[:] = (end - before_end)[:, self._qvel_columns] / timestep
        # Rollout stops the clock of a world that blew up.
        self.faults.numpy()[end[:, 0] < (self.substeps - 0.5) * timestep] |= NON_FINITE
