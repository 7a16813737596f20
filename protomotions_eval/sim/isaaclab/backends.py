"""What Isaac Lab's articulation API leaves to each physics back end. All use of its private names is here."""

from typing import Any, Protocol

import torch
import warp as wp

from motion_lib.errors import InputError
from protomotions_eval.sim.simulator import Room
from protomotions_eval.sim.warp import report_faults


class Backend(Protocol):
    """Tensors have a row for each env of the scene."""

    suffix: str
    """For the simulator's name."""
    caches_contacts: bool
    """Whether contacts of the last step outlive a write of the state."""

    def room(self) -> Room | None:
        """None if the engine does not tell."""

    def stop_printing(self) -> None:
        """Turns off the engine's own reports, in a scene that is ours."""

    def centres_of_mass(self) -> torch.Tensor:
        """[envs, bodies, 3 or more], position first, as `set_coms_index` takes them."""

    def friction(self) -> torch.Tensor:
        """[envs, surfaces], sliding friction."""

    def set_friction(self, friction: torch.Tensor) -> None: ...

    def begin(self, warmstart: torch.Tensor) -> None:
        """Between the write of the state and the physics steps."""

    def end(self, warmstart: torch.Tensor, faults: torch.Tensor) -> None:
        """Between the physics steps and the read of the state. Fills both tensors, which may have fewer rows."""

    def hidden_state(self) -> list[wp.array]:
        """The live arrays that a step changes, and that the articulation's writers do not put back."""


def backend_of(sim: Any, robot: Any) -> Backend:
    manager = sim.physics_manager.__name__
    if manager not in _BACKENDS:
        raise InputError(f"the scene runs on {manager}; use Newton with MJWarpSolverCfg, or PhysX")
    return _BACKENDS[manager](sim, robot)


class Newton:
    """Newton with its MuJoCo Warp solver. The warm start is in that solver's order of joints."""

    suffix, caches_contacts = "", False

    def __init__(self, sim: Any, robot: Any) -> None:
        self._manager, self._robot = sim.physics_manager, robot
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
        """The solver's own copy, since only there does each world have a floor of its own."""
        from newton import ModelFlags

        if ModelFlags.SHAPE_PROPERTIES in self._manager._model_changes:  # The next step would overwrite the copy.
            self._solver.notify_model_changed(ModelFlags.SHAPE_PROPERTIES)
            self._manager._model_changes.remove(ModelFlags.SHAPE_PROPERTIES)
        return wp.to_torch(self._solver.mjw_model.geom_friction)[..., 0]

    def set_friction(self, friction: torch.Tensor) -> None:
        self.friction().copy_(friction)

    def begin(self, warmstart: torch.Tensor) -> None:
        self._manager.forward()  # After a write this zeroes the warm start, so it must not be left to the step.
        self._manager.get_state_0().clear_forces()
        self._solver.mjw_data.overflow.zero_()
        wp.to_torch(self._solver.mjw_data.qacc_warmstart).copy_(warmstart)

    def end(self, warmstart: torch.Tensor, faults: torch.Tensor) -> None:
        # `robot.update` is not called: the state's arrays are live, and the robot's clock is its owner's.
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


class PhysX:
    """Written from Isaac Lab's source, and never run. PhysX shows neither its warm start nor its overflows."""

    suffix, caches_contacts = "-physx", True

    def __init__(self, sim: Any, robot: Any) -> None:
        self._sim, self._robot = sim, robot

    def room(self) -> None:
        return None

    def stop_printing(self) -> None:
        pass

    def centres_of_mass(self) -> torch.Tensor:
        return self._robot.data.body_com_pose_b.torch

    def friction(self) -> torch.Tensor:
        return torch.ones(self._robot.num_instances, 1, device=self._robot.device)

    def set_friction(self, friction: torch.Tensor) -> None:
        raise InputError("on PhysX all envs share the floor's material, so `friction` cannot vary; set it to 1")

    def begin(self, warmstart: torch.Tensor) -> None:
        pass

    def end(self, warmstart: torch.Tensor, faults: torch.Tensor) -> None:
        self._robot.update(self._sim.get_physics_dt())  # Its data are fetched again only once its clock has moved.

    def hidden_state(self) -> list[wp.array]:
        return []


_BACKENDS: dict[str, Any] = {"NewtonMJWarpManager": Newton, "PhysxManager": PhysX}
