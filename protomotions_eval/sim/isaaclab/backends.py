"""The calls that Isaac Lab's articulation API leaves to each physics back end. All use of its private names is here."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import warp as wp

from motion_lib.errors import InputError
from protomotions_eval.sim import Room
from protomotions_eval.sim.warp_step import report_faults


class Backend(ABC):
    """The calls that differ between physics back ends. Tensors have a row for each env of the scene."""

    suffix: str
    """Is appended to the simulator's name."""
    caches_contacts: bool
    """Whether the contacts of the last step persist after the state is written."""

    def __init__(self, sim: Any, robot: Any) -> None:
        self._sim, self._robot = sim, robot

    def room(self) -> Room | None:
        """Returns the sizes of the engine's buffers, or None if the engine does not report them."""
        return None

    def stop_printing(self) -> None:  # noqa: B027
        """Turns off the engine's own warnings. It is called only for a scene that this package built."""

    @abstractmethod
    def centres_of_mass(self) -> torch.Tensor:
        """Returns [envs, bodies, 3 or more], position first, in the form that `set_coms_index` takes."""

    @abstractmethod
    def friction(self) -> torch.Tensor:
        """Returns the sliding friction [envs, surfaces]."""

    @abstractmethod
    def set_friction(self, friction: torch.Tensor) -> None: ...

    def before_steps(self, warmstart: torch.Tensor) -> None:  # noqa: B027
        """Is called after the state is written and before the physics steps."""

    @abstractmethod
    def after_steps(self, warmstart: torch.Tensor, faults: torch.Tensor) -> None:
        """Is called before the state is read back. Fills both tensors, which may have fewer rows than the scene."""

    def hidden_state(self) -> list[wp.array]:
        """Returns the live arrays that a step changes and that the articulation's write methods do not restore."""
        return []


def backend_of(sim: Any, robot: Any) -> Backend:
    manager = sim.physics_manager.__name__
    if manager not in _BACKENDS:
        raise InputError(f"the scene runs on {manager}; use Newton with MJWarpSolverCfg, or PhysX")
    return _BACKENDS[manager](sim, robot)


class Newton(Backend):
    """Newton with its MuJoCo Warp solver. The warm start is in that solver's order of joints."""

    suffix, caches_contacts = "", False

    def __init__(self, sim: Any, robot: Any) -> None:
        super().__init__(sim, robot)
        self._manager = sim.physics_manager
        if self._solver.use_mujoco_cpu or self._solver.update_data_interval != 1:
            raise InputError("the scene's MJWarpSolverCfg needs use_mujoco_cpu=False and update_data_interval=1")

    @property
    def _solver(self) -> Any:
        return self._manager._solver

    def room(self) -> Room:
        data = self._solver.mjw_data
        return Room.model_construct(contacts=data.naconmax // data.nworld, constraints=data.njmax)

    def stop_printing(self) -> None:
        self._solver.mjw_model.opt.warn_overflow = False  # It prints for each iteration limit too, in healthy runs.

    def centres_of_mass(self) -> torch.Tensor:
        return self._robot.data.body_com_pos_b.torch

    def friction(self) -> torch.Tensor:
        """Returns the solver's own array, since only there does each world have its own floor friction."""
        from newton import ModelFlags

        if ModelFlags.SHAPE_PROPERTIES in self._manager._model_changes:  # The next step would overwrite the copy.
            self._solver.notify_model_changed(ModelFlags.SHAPE_PROPERTIES)
            self._manager._model_changes.remove(ModelFlags.SHAPE_PROPERTIES)
        return wp.to_torch(self._solver.mjw_model.geom_friction)[..., 0]

    def set_friction(self, friction: torch.Tensor) -> None:
        self.friction().copy_(friction)

    def before_steps(self, warmstart: torch.Tensor) -> None:
        self._manager.forward()  # After a write this zeroes the warm start, so it must not be left to the step.
        self._manager.get_state_0().clear_forces()
        self._solver.mjw_data.overflow.zero_()
        wp.to_torch(self._solver.mjw_data.qacc_warmstart).copy_(warmstart)

    def after_steps(self, warmstart: torch.Tensor, faults: torch.Tensor) -> None:
        # `robot.update` is not called, because the state's arrays are live and it would advance the user's clock.
        data = self._solver.mjw_data
        warmstart.copy_(wp.to_torch(data.qacc_warmstart)[: len(warmstart)])
        wp.launch(report_faults, len(faults), [data.overflow, wp.from_torch(faults)], device=data.overflow.device)

    def hidden_state(self) -> list[wp.array]:
        manager, data = self._manager, self._solver.mjw_data
        sensors = [
            *manager._newton_contact_sensors.values(),
            *manager._newton_imu_sensors,
            *manager._newton_frame_transform_sensors,
        ]
        owners = [manager.get_state_0(), manager.get_control(), *sensors]
        arrays = [it for owner in owners for it in vars(owner).values() if isinstance(it, wp.array) and it.size]
        return [*arrays, data.qacc_warmstart, data.overflow]


class PhysX(Backend):
    """PhysX, which exposes neither its warm start nor its overflows. It follows Isaac Lab's source and is untested."""

    suffix, caches_contacts = "-physx", True

    def centres_of_mass(self) -> torch.Tensor:
        return self._robot.data.body_com_pose_b.torch

    def friction(self) -> torch.Tensor:
        return torch.ones(self._robot.num_instances, 1, device=self._robot.device)

    def set_friction(self, friction: torch.Tensor) -> None:
        raise InputError("on PhysX all envs share the floor's material, so `friction` cannot vary; set it to 1")

    def after_steps(self, warmstart: torch.Tensor, faults: torch.Tensor) -> None:
        self._robot.update(self._sim.get_physics_dt())  # The robot refreshes its data only when its clock advances.


_BACKENDS: dict[str, Any] = {"NewtonMJWarpManager": Newton, "PhysxManager": PhysX}
