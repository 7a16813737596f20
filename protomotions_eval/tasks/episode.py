"""What happened in one episode, for datasets and videos."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from protomotions_eval.runtime.kernels import floats, ints
from protomotions_eval.tasks.camera import Camera
from protomotions_eval.tasks.protocol import encode_states
from protomotions_eval.tasks.staging import Staging
from protomotions_eval.tasks.task import Task

if TYPE_CHECKING:
    from protomotions_eval.tasks.pilot import Pilot


@dataclass(frozen=True, eq=False)
class Episode:
    """Arrays have a row for each control step: the robot before the step, and the action that it then followed.

    It holds no pictures. A picture depends on the pose and the scenery alone, so they are drawn on request.
    """

    job: int
    """Its place in the run, by trial and then repeat. Episodes end in an order that depends on the env count."""
    failure: str
    """`fall`, `timeout`, `non_finite`, or the empty string."""
    qpos: np.ndarray
    qvel: np.ndarray
    actions: np.ndarray
    """float32 [steps, width], as the policy gave them."""
    pilot: "Pilot"

    @property
    def success(self) -> bool:
        return not self.failure

    @property
    def task(self) -> Task:
        return self._staging.task

    @property
    def name(self) -> str:
        """The `clip` of its row in the result."""
        return self._staging.clip(self.job).name

    @property
    def trial(self) -> int:
        return self.job // self._staging.episodes

    @property
    def seed(self) -> int:
        return self._staging.seeds[self.job]

    @property
    def draws(self) -> dict[str, float | str]:
        return self._staging.draws(self.job)

    @property
    def prop_pos(self) -> np.ndarray:
        """[props, 3]"""
        return self._staging.scenery.prop_pos[self.job].cpu().numpy()

    @property
    def states(self) -> np.ndarray:
        """float32 [steps, 64], as a policy is given them."""
        return encode_states(self.task.embodiment.robot, self.qpos, self.qvel)

    def images(self, camera: Camera | None = None, every: int = 1) -> Iterator[np.ndarray]:
        """uint8 [height, width, 3] for each step. By default from the head camera, as a policy is given them."""
        poses = self.qpos[::every]
        if camera is None and self.pilot.blind:
            yield from (np.zeros((*self.pilot.image_size, 3), np.uint8) for _ in poses)
            return
        camera = camera or self.pilot.camera
        for qpos in floats(poses, camera.device).split(camera.batch):
            scenery = self._staging.scenery.rows(ints([self.job] * len(qpos), camera.device))
            yield from camera.draw(qpos, scenery).cpu().numpy()

    @property
    def _staging(self) -> Staging:
        return self.pilot.staging
