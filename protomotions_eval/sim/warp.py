"""MuJoCo Warp, on a GPU or on Warp's CPU device."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp

from protomotions_eval.model.mjcf import colliding_geoms
from protomotions_eval.runtime.compiling import compile_together, variants_of
from protomotions_eval.runtime.kernels import bind, ints, pack
from protomotions_eval.sim.simulator import COM_X, COM_Y, COM_Z, FRICTION, MASS, MOTOR_STRENGTH, PAYLOAD, Simulator
from protomotions_eval.sim.warp_step import StagedStep, can_stage, has_plain_constraints, report_faults

wp.set_module_options({"enable_backward": False})

_ActuatorParameters = wp.types.vector(mujoco.mjNGAIN, wp.float32)

# The contact pool is sized for this many extra worlds, because a small batch does not average out its peaks.
SPARE_WORLDS = 8
# From this many envs, the batch is split into two lanes on separate streams, which fill each other's idle time.
# A solver launch lasts as long as its slowest world. On an H100, more lanes and lanes of 512 were both slower.
_TWO_LANES_FROM = 4096

_CAN_SORT = hasattr(mjw, "DeterminismType")  # The releases that mjlab and Isaac Lab pin cannot sort contacts.
# With more degrees of freedom, the engine takes a solver whose sums depend on the timing of a GPU's threads.
_MOST_REPEATABLE_DOFS = 48
_PLAIN_SHAPES = [int(getattr(mujoco.mjtGeom, f"mjGEOM_{shape}")) for shape in ("PLANE", "SPHERE", "CAPSULE")]


def repeats_on_a_gpu(model: mujoco.MjModel) -> bool:
    """Returns whether benchmarks/robots_repeat.py has shown models of this kind to repeat with sorted constraints."""
    is_fixed = model.body_dofnum[model.body_weldid[model.geom_bodyid]] == 0
    is_fixed_box = is_fixed & (model.geom_type == mujoco.mjtGeom.mjGEOM_BOX)
    has_plain_shapes = (np.isin(model.geom_type, _PLAIN_SHAPES) | is_fixed_box)[colliding_geoms(model)].all()
    return bool(model.nv <= _MOST_REPEATABLE_DOFS and has_plain_constraints(model) and has_plain_shapes)


class WarpSimulator(Simulator):
    name = "warp"

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self._staged:
            compile_together(variants_of(self._launch, self.device), self.device, self.threads)

    def load_model(self) -> None:
        self._warp_device = wp.device_from_torch(self.device)
        model = copy.copy(self.model)
        # Dense is faster for a humanoid, and the sparse kernels choose their summation order by the number of worlds.
        model.opt.jacobian = mujoco.mjtJacobian.mjJAC_DENSE
        with wp.ScopedDevice(self._warp_device):
            self._warp_model = mjw.put_model(model)
        self._host_model = model
        options = self._warp_model.opt
        # On a CPU, Warp runs a kernel's threads one after another.
        self.repeatable = _CAN_SORT and (self.device.type == "cpu" or repeats_on_a_gpu(model))
        self._staged = _CAN_SORT and can_stage(model)
        if _CAN_SORT:
            options.deterministic = 0 if self._staged else mjw.DeterminismType.CONTACTS | mjw.DeterminismType.CONSTRAINT
            options.run_qacc_smooth = False  # The solver starts from the warm start and never reads it.
        options.warn_overflow = False  # Overflows are reported through `faults`.

    def allocate(self) -> None:
        lanes = 2 if self.device.type == "cuda" and self.num_envs >= _TWO_LANES_FROM else 1
        bounds = [self.num_envs * lane // lanes for lane in range(lanes + 1)]
        self._lanes = [self._make_lane(slice(*bounds[lane : lane + 2])) for lane in range(lanes)]
        self._side_streams = [wp.Stream(self._warp_device) for _ in range(lanes - 1)]
        self._has_run, self._cpu_graph = False, None

    def _make_lane(self, worlds: slice) -> list[Callable[[], None]]:
        """Returns a control step's launches for a slice of the worlds. The engine's data are views of our tensors."""
        count = worlds.stop - worlds.start
        pool = self.room.contacts * (count + SPARE_WORLDS)
        with wp.ScopedDevice(self._warp_device):
            data = mjw.make_data(self._host_model, nworld=count, naconmax=pool, njmax=self.room.constraints)
        data.qpos = wp.from_torch(self.qpos[worlds])
        data.qvel = wp.from_torch(self.qvel[worlds])
        data.qacc_warmstart = wp.from_torch(self.warmstart[worlds])
        if self.model.nmocap:
            data.mocap_pos = wp.from_torch(self.prop_pos[worlds], wp.vec3)
            data.mocap_quat = wp.from_torch(self.prop_quat[worlds], wp.quat)

        model, work = copy.copy(self._warp_model), []
        if self.payload_body is not None:
            for name in _VariedFields.vars:  # type: ignore[attr-defined]
                field = getattr(model, name)
                setattr(model, name, wp.array(field.numpy().repeat(count, axis=0), field.dtype, device=field.device))
            nominal, varied = (pack(_VariedFields, **vars(source)) for source in (self._warp_model, model))
            carries = ints(np.isin(np.arange(self.model.nbody), self._payload_ancestors()), self.device)
            rows = (count, max(self.model.ngeom, self.model.nu, self.model.nbody))
            changes = (self.physics[worlds], self.payload_body, carries)
            work.append(bind(_vary_model, rows, self.device, *changes, nominal, varied))
        step = StagedStep(data) if self._staged else mjw.step
        for targets in self.servo_targets:
            substep = copy.copy(data)
            substep.ctrl = wp.from_torch(targets[worlds])
            work.append(partial(step, model, substep))
        return [*work, bind(report_faults, count, self.device, data.overflow, self.faults[worlds])]

    def advance(self) -> None:
        """Steps the physics. On a GPU the caller captures the whole control step as a graph. On a CPU, where launches
        would take most of a small batch's time, the physics is captured here once its kernels are loaded."""
        if self._has_run and self._cpu_graph is None and self._staged and self.device.type == "cpu":
            with wp.ScopedCapture(self._warp_device, force_module_load=False) as capture:
                self._launch()
            self._cpu_graph = capture.graph
        if self._cpu_graph is None:
            self._launch()
        else:
            wp.capture_launch(self._cpu_graph)
        self._has_run = True

    def _launch(self) -> None:
        with wp.ScopedDevice(self._warp_device):
            # The last lane stays on the caller's stream.
            for stream, lane in zip([*self._side_streams, None], self._lanes, strict=True):
                with wp.ScopedStream(stream):
                    for work in lane:
                        work()
            for stream in self._side_streams:
                wp.wait_stream(stream)


@wp.struct
class _VariedFields:
    """The model's arrays that get a row per world."""

    geom_friction: wp.array2d[wp.vec3]
    actuator_gainprm: wp.array2d[_ActuatorParameters]
    actuator_biasprm: wp.array2d[_ActuatorParameters]
    body_mass: wp.array2d[float]
    body_subtreemass: wp.array2d[float]
    body_inertia: wp.array2d[wp.vec3]
    body_ipos: wp.array2d[wp.vec3]


@wp.kernel
def _vary_model(
    physics: wp.array2d[float], payload_body: int, carries: wp.array[int], nominal: _VariedFields, varied: _VariedFields
) -> None:
    """Applies `physics` to geom, servo and body `i`. `carries` [bodies] marks the payload's body and ancestors."""
    world, i = wp.tid()
    changes = physics[world]
    if i < nominal.geom_friction.shape[1]:
        friction = nominal.geom_friction[0, i]
        varied.geom_friction[world, i] = wp.vec3(friction[0] * changes[FRICTION], friction[1], friction[2])
    if i < nominal.actuator_gainprm.shape[1]:
        varied.actuator_gainprm[world, i] = nominal.actuator_gainprm[0, i] * changes[MOTOR_STRENGTH]
        varied.actuator_biasprm[world, i] = nominal.actuator_biasprm[0, i] * changes[MOTOR_STRENGTH]
    if i < nominal.body_mass.shape[1]:
        carried = wp.where(carries[i] != 0, changes[PAYLOAD], 0.0)
        varied.body_mass[world, i] = nominal.body_mass[0, i] * changes[MASS] + wp.where(i == payload_body, carried, 0.0)
        varied.body_subtreemass[world, i] = nominal.body_subtreemass[0, i] * changes[MASS] + carried
        varied.body_inertia[world, i] = nominal.body_inertia[0, i] * changes[MASS]
    if i == payload_body:
        varied.body_ipos[world, i] = nominal.body_ipos[0, i] + wp.vec3(changes[COM_X], changes[COM_Y], changes[COM_Z])
