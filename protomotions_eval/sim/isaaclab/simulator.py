"""The `Simulator` on any Isaac Lab scene."""

from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Self

import torch

from protomotions_eval.runtime.graph import outside_graph
from protomotions_eval.runtime.kernels import floats
from protomotions_eval.sim.isaaclab.robots import Properties, Robots
from protomotions_eval.sim.simulator import COM_X, COM_Z, FRICTION, MASS, MOTOR_STRENGTH, PAYLOAD, Room, Simulator


class IsaacLabSimulator(Simulator):
    """Our tensors hold all state. Each control step writes it to the scene and reads it back, so that others can use
    the scene in between. Where the scene has more envs than we do, the spare ones repeat ours."""

    name = "isaaclab"
    resizable = False
    repeatable = False  # Its MuJoCo Warp cannot sort contacts, and env origins change the rounding.

    def resized(self, num_envs: int, room: Room) -> Self:
        raise NotImplementedError("the envs of an Isaac Lab scene are fixed")

    def advance(self) -> None:
        outside_graph(self._advance)

    @abstractmethod
    def _use_scene(self) -> AbstractContextManager[tuple[Robots, Properties]]:
        """The robots, which are ours until the block ends, and their properties before any variation."""

    @abstractmethod
    def _body_name(self, body: int) -> str:
        """What the scene calls a body of the model."""

    def _load_model(self) -> None:
        self._gains = floats([self.model.actuator_gainprm[:, 0], -self.model.actuator_biasprm[:, 2]], self.device)

    def _advance(self) -> None:
        with self._use_scene() as (robots, nominal):
            rows = torch.arange(robots.num_envs, device=self.device) % self.num_envs
            robots.set_properties(self._vary(robots, nominal, self.physics[rows]))
            robots.write_state(self.qpos[rows], self.qvel[rows])
            robots.backend.begin(self.warmstart[rows])
            robots.step(self.servo_targets[:, rows])
            robots.backend.end(self.warmstart, self.faults)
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
