"""Put a hand on a marker that floats within reach."""

from functools import cache
from itertools import product

import mujoco
import numpy as np
import torch
from scipy.interpolate import RegularGridInterpolator

from motion_lib.clip import root_rotation
from motion_lib.skeleton import ROOT_QPOS
from protomotions_eval.tasks.expert import CHUNK_STEPS, Expert, ease
from protomotions_eval.tasks.task import Goal, Look, Prop, Scene, Stage, Task, World

_RADIUS, _TOUCHING = 0.05, 0.08  # m. The second is from the marker's centre to the hand's.
_AHEAD, _ASIDE, _HEIGHT = (0.36, 0.46), 0.24, (0.8, 1.08)  # m
_DECOYS = {"blue_ball": (0.15, 0.45, 0.85), "yellow_ball": (0.8, 0.75, 0.1)}
_HANDS = ("left_rubber_hand", "right_rubber_hand")


def _arrange(stage: Stage) -> None:
    x, y = stage.uniform("marker_x", *_AHEAD), stage.uniform("marker_y", -_ASIDE, _ASIDE)
    stage.put("marker", (x, y, stage.uniform("marker_z", *_HEIGHT)))
    for i, decoy in enumerate(_DECOYS if stage.mode.distractors else (), start=1):
        # Evenly spaced around the marker's own range, so that position does not reveal which is the goal.
        aside = (y + _ASIDE + 2 * _ASIDE * i / 3) % (2 * _ASIDE) - _ASIDE
        stage.put(decoy, (x, aside, stage.uniform(f"{decoy}_z", *_HEIGHT)))


def _distance(world: World) -> torch.Tensor:
    left, right = ((world.body(hand) - world.prop("marker")).norm(dim=1) for hand in _HANDS)
    return torch.minimum(left, right) - _TOUCHING


_REACH_STEPS = 2 * CHUNK_STEPS
_ARM = ("waist_yaw", "right_shoulder_pitch", "right_shoulder_roll", "right_shoulder_yaw", "right_elbow")
_GRID = np.linspace(0.25, 0.55, 7), np.linspace(-0.4, 0.4, 9), np.linspace(-0.1, 0.5, 7)  # m from the root.


class TouchExpert(Expert):
    """Turns its waist and reaches with the right arm, and then corrects its aim by the hand's remaining error."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._columns = ROOT_QPOS + np.array([self.robot.joint_names.index(f"{joint}_joint") for joint in _ARM])
        self._angles_for = _inverse_kinematics(
            self.robot.model, tuple(task.embodiment.start_qpos), tuple(self._columns)
        )

    def plan(self, world: World) -> np.ndarray:
        last, age = world.state.ref_qpos.numpy().astype(np.float64), world.state.age.numpy()[:, None]
        miss = (world.prop("marker") - world.body(_HANDS[1])).numpy()
        aim = np.where(age < _REACH_STEPS, world.prop("marker").numpy(), world.ref_body(_HANDS[1]).numpy() + miss)
        aim = root_rotation(last).apply(aim - last[:, :3], inverse=True)
        goal = self._angles_for(aim.clip([axis[0] for axis in _GRID], [axis[-1] for axis in _GRID]))

        ahead = np.arange(1, CHUNK_STEPS + 1)
        done = ease(np.minimum(age, _REACH_STEPS - 1) / _REACH_STEPS)
        reaching = (ease((age + ahead) / _REACH_STEPS) - done) / (1 - done)
        share = np.where(age < _REACH_STEPS, reaching, ease(ahead / CHUNK_STEPS))
        frames = np.repeat(last[:, None], CHUNK_STEPS, axis=1)
        frames[..., self._columns] += share[..., None] * (goal - last[:, self._columns])[:, None]
        return frames


@cache
def _inverse_kinematics(
    model: mujoco.MjModel, start_qpos: tuple[float, ...], columns: tuple[int, ...]
) -> RegularGridInterpolator:
    """Maps a position in the root's frame to the arm's angles. A pull towards one posture keeps the map smooth."""
    data, hand, jacobian = mujoco.MjData(model), model.site(_HANDS[1]).id, np.zeros((3, model.nv))
    posture, pull, joints = np.array([0.0, -0.7, -0.2, 0.0, 0.6]), 1e-3, np.array(columns)
    data.qpos[:], table = start_qpos, []
    for place in product(*_GRID):
        data.qpos[joints] = posture
        for _ in range(25):
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            mujoco.mj_jacSite(model, data, jacobian, None, hand)
            arm = jacobian[:, joints - 1]
            slope = arm.T @ (data.qpos[:3] + place - data.site_xpos[hand]) + pull * (posture - data.qpos[joints])
            data.qpos[joints] += np.linalg.solve(arm.T @ arm + 0.02 * np.eye(len(joints)), slope)
        table.append(data.qpos[joints])
    return RegularGridInterpolator(_GRID, np.reshape(table, (*map(len, _GRID), -1)))


_MARKER = {
    "ball": Look("sphere", (_RADIUS,), (0.1, 0.75, 0.15)),
    "cube": Look("box", (0.04, 0.04, 0.04), (0.05, 0.55, 0.2)),
    "can": Look("cylinder", (0.04, 0.05), (0.3, 0.8, 0.25)),
}
TOUCH = Task(
    name="touch",
    instruction="Put a hand on the green marker.",
    scene=Scene(
        {"marker": Prop(_MARKER)}
        | {decoy: Prop({"ball": Look("sphere", (_RADIUS,), colour)}) for decoy, colour in _DECOYS.items()},
        _arrange,
    ),
    goal=Goal(_distance, hold_seconds=0.3),
    seconds=2.0,
    expert=TouchExpert,
)
