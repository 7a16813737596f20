"""Isaac Lab in a scene that the user owns and goes on stepping."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mujoco
import warp as wp
from isaaclab.actuators import ImplicitActuator
from isaaclab.sim import SimulationContext

from motion_lib.errors import InputError
from protomotions_eval.sim.isaaclab.simulator import IsaacLabSimulator, Properties, Robots
from protomotions_eval.utils.interrupts import ctrl_c_held

_MOVING_KINDS = (
    "articulations",
    "rigid_objects",
    "rigid_object_collections",
    "deformable_objects",
    "cable_objects",
    "surface_grippers",
)


class AttachedSimulator(IsaacLabSimulator):
    """Steps the user's scene and restores it after every control step, so the user always finds it unchanged.

    The model gives the names and the gains. All other physics is the scene's, as it is at that step.
    """

    def __init__(self, *, scene: Any, robot: str, model: mujoco.MjModel, substeps: int, **arguments: Any) -> None:
        _check_running(scene.sim)
        _check_assets(scene, robot)
        joint_names = [model.joint(joint).name for joint in range(1, model.njnt)]
        _check_robot(scene[robot], model, joint_names, arguments["variability"].payload_body)
        self._robots = Robots(scene, scene[robot], joint_names)
        self.name += f"{self._robots.backend.suffix}-attached"
        model, substeps = _with_timestep(model, substeps, scene.sim.get_physics_dt())
        arguments["room"] = self._robots.backend.room() or arguments["room"]
        super().__init__(model, substeps, **arguments)

    def flush_contact_cache(self) -> None:
        super().flush_contact_cache()
        if self._robots.backend.caches_contacts:
            with self._use_scene() as (robots, _):
                robots.drop_contacts()

    @contextmanager
    def _use_scene(self) -> Iterator[tuple[Robots, Properties]]:
        _check_running(self._robots.sim)
        snapshot = _Snapshot(self._robots)
        try:
            yield self._robots, snapshot.properties
        finally:
            with ctrl_c_held():  # Restoring takes much of each step, and Ctrl-C must not leave it half done.
                snapshot.restore()

    def _body_name(self, body: int) -> str:
        return self.model.body(body).name


class _Snapshot:
    """A copy of all that a step changes in the scene, in the engine's own layout, so that restoring it is bit-exact."""

    def __init__(self, robots: Robots) -> None:
        self._robots = robots
        robots.sim.forward()  # This applies the user's pending resets, which clear their envs' warm start.
        data, actuators = robots.robot.data, robots.robot.actuators
        self.properties = robots.copy_of_properties()
        self._state = [wp.clone(it.warp) for it in (data.root_link_pose_w, data.root_com_vel_w)]
        self._state += [wp.clone(it.warp) for it in (data.joint_pos, data.joint_vel)]
        commands = [
            getattr(command, kind)
            for command in (actuators.target_command, actuators.output_command)
            for kind in ("position", "velocity", "effort")
        ]
        readings = [actuators.computed_effort, actuators.applied_effort, data.joint_acc, data.body_com_acc_w]
        live = [*(it.warp for it in commands + readings), *robots.backend.hidden_state()]
        self._arrays = [(array, wp.clone(array)) for array in live]

    def restore(self) -> None:
        robot, (pose, velocity, joint_pos, joint_vel) = self._robots.robot, self._state
        self._robots.set_properties(self.properties)
        robot.write_root_link_pose_to_sim_index(root_pose=pose)
        robot.write_root_com_velocity_to_sim_index(root_velocity=velocity)
        robot.write_joint_state_to_sim_index(position=joint_pos, velocity=joint_vel)
        self._robots.sim.forward()  # It clears the warm start after a write, so the arrays come last.
        for array, saved in self._arrays:
            wp.copy(array, saved)


def _check_running(sim: Any) -> None:
    if sim is not SimulationContext.instance() or not sim.is_playing():
        raise InputError("the simulation of isaac_scene is not running; call its reset() or play() first")


def _check_assets(scene: Any, robot: str) -> None:
    if robot not in scene.articulations:
        raise InputError(
            f"the scene has no robot {robot!r}; set isaac_robot to one of {', '.join(scene.articulations)}"
        )
    if others := [name for kind in _MOVING_KINDS for name in getattr(scene, kind) if name != robot]:
        raise InputError(
            f"the scene also holds {', '.join(others)}, and only the robot may move in it; choose another simulator"
        )


def _check_robot(robot: Any, model: mujoco.MjModel, joint_names: list[str], payload_body: int | None) -> None:
    fix = "pass the scene's robot as `robot`"
    if model.nmocap:
        raise InputError("the isaaclab simulator cannot take a model with props; use mujoco or warp")
    if unmatched := sorted(set(joint_names) ^ set(robot.joint_names)):
        raise InputError(f"only one of the scene's robot and ours has {', '.join(unmatched)}; {fix}")
    if robot.is_fixed_base or robot.backend_body_names[0] != model.body(1).name:
        raise InputError(f"the scene's robot must have {model.body(1).name} as its free root; {fix}")
    if payload_body is not None and model.body(payload_body).name not in robot.body_names:
        raise InputError(f"the scene's robot has no {model.body(payload_body).name} to carry the payload; {fix}")
    # Other actuator types have their own gains and state, and an engine builds no servo for a joint without stiffness.
    servos = [group for group in robot.actuators.values() if type(group) is ImplicitActuator]
    driven = {name for group in servos for name in group.joint_names}
    for name, stiff in zip(robot.joint_names, robot.data.joint_stiffness.torch.any(dim=0).tolist(), strict=True):
        if name not in driven or not stiff:
            raise InputError(f"the scene must drive {name} with an ImplicitActuatorCfg that has stiffness")


def _with_timestep(model: mujoco.MjModel, substeps: int, timestep: float) -> tuple[mujoco.MjModel, int]:
    """Returns the model at the scene's timestep, and the substeps that make the same control step."""
    period = substeps * model.opt.timestep
    if abs(period / timestep - round(period / timestep)) > 1e-6:
        raise InputError(f"the scene's dt of {timestep:g} s must divide the policy's control step of {period:g} s")
    model = copy.copy(model)
    model.opt.timestep = timestep
    return model, round(period / timestep)
