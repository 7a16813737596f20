"""MuJoCo on the CPU, through its threaded rollout."""

import copy

import mujoco
import numpy as np
import torch
from mujoco import rollout

from protomotions_eval.model.state import NON_FINITE
from protomotions_eval.sim.simulator import COM_X, COM_Z, FRICTION, MASS, MOTOR_STRENGTH, PAYLOAD, Simulator

_CONTROLS = int(mujoco.mjtState.mjSTATE_CTRL | mujoco.mjtState.mjSTATE_MOCAP_POS | mujoco.mjtState.mjSTATE_MOCAP_QUAT)


class MujocoSimulator(Simulator):
    """Steps in float64 and keeps float32 between control steps. MuJoCo sizes its own buffers, so `room` is unused."""

    name = "mujoco"

    def load_model(self) -> None:
        self.model = copy.copy(self.model)
        # MuJoCo would otherwise silently reset a world that blew up.
        self.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_AUTORESET
        self._pool = rollout.Rollout(nthread=self.threads)
        self._scratch = [mujoco.MjData(self.model) for _ in range(self.threads)]

    def allocate(self) -> None:
        # A row of rollout's state is time, qpos, qvel.
        width = mujoco.mj_stateSize(self.model, mujoco.mjtState.mjSTATE_FULLPHYSICS)
        self._qpos_columns = slice(1, 1 + self.model.nq)
        self._qvel_columns = slice(1 + self.model.nq, 1 + self.model.nq + self.model.nv)
        self._start = np.zeros((self.num_envs, width))
        self._states = np.empty((self.num_envs, self.substeps, width))
        self._controls = np.empty((self.num_envs, self.substeps, mujoco.mj_stateSize(self.model, _CONTROLS)))
        self._models = [self.model] * self.num_envs
        self._applied_physics = self.physics.numpy().copy()

    def _vary_models(self) -> None:
        """Brings each world's own model up to date with its row of `physics`."""
        physics, nominal, body = self.physics.numpy(), self.model, self.payload_body
        for env in np.flatnonzero((physics != self._applied_physics).any(axis=1)):
            if self._models[env] is nominal:
                self._models[env] = copy.copy(nominal)
            model, changes, ancestors = self._models[env], physics[env].astype(np.float64), self._payload_ancestors()
            model.geom_friction[:, 0] = nominal.geom_friction[:, 0] * changes[FRICTION]
            model.actuator_gainprm[:] = nominal.actuator_gainprm * changes[MOTOR_STRENGTH]
            model.actuator_biasprm[:] = nominal.actuator_biasprm * changes[MOTOR_STRENGTH]
            for field in ("body_mass", "body_subtreemass", "body_inertia"):
                getattr(model, field)[:] = getattr(nominal, field) * changes[MASS]
            model.body_mass[body] += changes[PAYLOAD]
            model.body_subtreemass[ancestors] += changes[PAYLOAD]
            model.body_ipos[body] = nominal.body_ipos[body] + changes[COM_X : COM_Z + 1]
        self._applied_physics[:] = physics

    def advance(self) -> None:
        if self.payload_body is not None:
            self._vary_models()
        qpos, qvel, warmstart = self.qpos.numpy(), self.qvel.numpy(), self.warmstart.numpy()
        self._start[:, self._qpos_columns] = qpos
        self._start[:, self._qvel_columns] = qvel
        self._controls[..., : self.model.nu] = self.servo_targets.numpy().swapaxes(0, 1)
        props = torch.cat([self.prop_pos.flatten(1), self.prop_quat.flatten(1)], dim=1)
        self._controls[..., self.model.nu :] = props.numpy()[:, None]
        self._pool.rollout(
            self._models,
            self._scratch,
            self._start,
            self._controls,
            control_spec=_CONTROLS,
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
