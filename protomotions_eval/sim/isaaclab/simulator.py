"""Reads and writes the robots of an Isaac Lab scene, for both the standalone and the attached simulator."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import torch

from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL
from protomotions_eval.runtime.graph import outside_graph
from protomotions_eval.runtime.kernels import floats
from protomotions_eval.sim import Room
from protomotions_eval.sim.isaaclab.backends import backend_of
from protomotions_eval.sim.simulator import COM_X, COM_Z, FRICTION, MASS, MOTOR_STRENGTH, PAYLOAD, Simulator

_XYZW, _WXYZ = [4, 5, 6, 3], [6, 3, 4, 5]  # These columns of a pose convert its quaternion to each order.
_NO_CONTACT_HEIGHT = 100.0  # m


class Properties(NamedTuple):
    """The properties that may differ between envs. Each is [envs, ...], in the scene's joint and body order."""

    stiffness: torch.Tensor
    damping: torch.Tensor
    masses: torch.Tensor
    inertias: torch.Tensor
    coms: torch.Tensor
    friction: torch.Tensor


class Robots:
    """The robots of a scene, one in each env. States and targets are in MuJoCo's layout, relative to each env's origin.

    Args:
        joint_names: The scene's names of our joints, in our order.

    Attributes:
        our_joints: [joints], our index of each of the scene's joints.
    """

    def __init__(self, scene: Any, robot: Any, joint_names: Sequence[str]) -> None:
        self.scene, self.sim, self.robot = scene, scene.sim, robot
        self.backend = backend_of(self.sim, robot)
        self.num_envs: int = robot.num_instances
        self._their_joints = torch.tensor([robot.joint_names.index(name) for name in joint_names], device=robot.device)
        self.our_joints = self._their_joints.argsort()

    def properties(self) -> Properties:
        """Returns the current properties, which may be views of the engine's arrays."""
        data = self.robot.data
        shared = (data.joint_stiffness, data.joint_damping, data.body_mass, data.body_inertia)
        stiffness, damping, masses, inertias = (it.torch for it in shared)
        return Properties(stiffness, damping, masses, inertias, self.backend.centres_of_mass(), self.backend.friction())

    def copy_of_properties(self) -> Properties:
        return Properties(*(it.clone(memory_format=torch.contiguous_format) for it in self.properties()))

    def set_properties(self, wanted: Properties) -> None:
        """Writes only the properties that differ, since each write makes the engine recompute its constants."""
        writers = {
            "stiffness": self.robot.write_joint_stiffness_to_sim_index,
            "damping": self.robot.write_joint_damping_to_sim_index,
            "masses": self.robot.set_masses_index,
            "inertias": self.robot.set_inertias_index,
            "coms": self.robot.set_coms_index,
            "friction": self.backend.set_friction,
        }
        for name, new, old in zip(Properties._fields, wanted, self.properties(), strict=True):
            if not torch.equal(new, old):
                writers[name](**{name: new.contiguous()})

    def write_state(self, qpos: torch.Tensor, qvel: torch.Tensor) -> None:
        """Writes the state. Set the centres of mass first: the engine stores the velocity of the root's centre."""
        rotation = torch.nn.functional.normalize(qpos[:, _XYZW])
        pose = torch.cat([qpos[:, :3] + self.scene.env_origins, rotation], dim=1)
        velocity = torch.cat([qvel[:, :3], _rotate(rotation, qvel[:, 3:ROOT_QVEL])], dim=1)
        self.robot.write_root_link_pose_to_sim_index(root_pose=pose)
        self.robot.write_root_link_velocity_to_sim_index(root_velocity=velocity)
        # Joints are written last, because that also marks the root's cached velocity as stale.
        self.robot.write_joint_state_to_sim_index(
            position=qpos[:, ROOT_QPOS + self.our_joints], velocity=qvel[:, ROOT_QVEL + self.our_joints]
        )

    def read_state(self) -> tuple[torch.Tensor, torch.Tensor]:
        data, joints = self.robot.data, self._their_joints
        pose, velocity = data.root_link_pose_w.torch, data.root_link_vel_w.torch
        inverse = torch.cat([-pose[:, 3:6], pose[:, 6:]], dim=1)
        qpos = [pose[:, :3] - self.scene.env_origins, pose[:, _WXYZ], data.joint_pos.torch[:, joints]]
        qvel = [velocity[:, :3], _rotate(inverse, velocity[:, 3:]), data.joint_vel.torch[:, joints]]
        return torch.cat(qpos, dim=1), torch.cat(qvel, dim=1)

    def step(self, servo_targets: torch.Tensor) -> None:
        """Runs a physics step for each row of `servo_targets` [substeps, envs, joints]."""
        actuators, zeros = self.robot.actuators, torch.zeros_like(servo_targets[0])
        actuators.target_command.set_velocity_index(value=zeros)
        actuators.target_command.set_effort_index(value=zeros)
        for targets in servo_targets:
            actuators.target_command.set_position_index(value=targets[:, self.our_joints])
            # `write_data_to_sim` would also apply, and use up, the external forces of the scene's owner.
            actuators.compute(self.sim.get_physics_dt())
            actuators.submit_commands()
            self.sim.step(render=False)

    def drop_contacts(self) -> None:
        """Clears cached contacts by one step with the robots in the air, since Isaac Lab has no call for it."""
        pose = self.robot.data.root_link_pose_w.torch.clone()
        pose[:, 2] += _NO_CONTACT_HEIGHT
        self.robot.write_root_link_pose_to_sim_index(root_pose=pose)
        self.sim.step(render=False)


def _rotate(xyzw: torch.Tensor, vector: torch.Tensor) -> torch.Tensor:
    axis, scalar = xyzw[:, :3], xyzw[:, 3:]
    return vector + 2 * axis.cross(axis.cross(vector, dim=1) + scalar * vector, dim=1)


class IsaacLabSimulator(Simulator):
    """Keeps all state in its own tensors. Each control step writes it to the scene and reads it back, so others can use
    the scene in between. If the scene has more envs than the simulator, the extra ones copy its envs."""

    name = "isaaclab"
    resizable = False
    repeatable = False  # Its MuJoCo Warp cannot sort contacts, and env origins change the rounding.

    def resized(self, num_envs: int, room: Room) -> Self:
        raise NotImplementedError("the envs of an Isaac Lab scene are fixed")

    def advance(self) -> None:
        outside_graph(self._advance)

    @abstractmethod
    def _use_scene(self) -> AbstractContextManager[tuple[Robots, Properties]]:
        """Returns a context that gives exclusive use of the robots, and their nominal properties."""

    @abstractmethod
    def _body_name(self, body: int) -> str:
        """Returns the scene's name for a body of the model."""

    def load_model(self) -> None:
        self._gains = floats([self.model.actuator_gainprm[:, 0], -self.model.actuator_biasprm[:, 2]], self.device)

    def _advance(self) -> None:
        with self._use_scene() as (robots, nominal):
            rows = torch.arange(robots.num_envs, device=self.device) % self.num_envs
            robots.set_properties(self._vary(robots, nominal, self.physics[rows]))
            robots.write_state(self.qpos[rows], self.qvel[rows])
            robots.backend.before_steps(self.warmstart[rows])
            robots.step(self.servo_targets[:, rows])
            robots.backend.after_steps(self.warmstart, self.faults)
            for ours, theirs in zip((self.qpos, self.qvel), robots.read_state(), strict=True):
                ours.copy_(theirs[: self.num_envs])

    def _vary(self, robots: Robots, nominal: Properties, physics: torch.Tensor) -> Properties:
        stiffness, damping = self._gains[:, None, robots.our_joints].expand(-1, len(physics), -1)
        if self.payload_body is None:
            return nominal._replace(stiffness=stiffness, damping=damping)
        body = robots.robot.body_names.index(self._body_name(self.payload_body))
        masses, coms = nominal.masses * physics[:, MASS, None], nominal.coms.clone()
        masses[:, body] += physics[:, PAYLOAD]
        coms[:, body, :3] += physics[:, COM_X : COM_Z + 1]
        return Properties(
            stiffness=stiffness * physics[:, MOTOR_STRENGTH, None],
            damping=damping * physics[:, MOTOR_STRENGTH, None],
            masses=masses,
            inertias=nominal.inertias * physics[:, MASS, None, None],
            coms=coms,
            friction=nominal.friction * physics[:, FRICTION, None],
        )
