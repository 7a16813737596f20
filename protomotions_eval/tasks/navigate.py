"""Walk to a marked zone, past boxes of which one stands in the way."""

import math

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from motion_lib.clip import root_rotation
from motion_lib.skeleton import ROOT_QPOS
from protomotions_eval.tasks.expert import CHUNK_STEPS, Expert, pace_of, walk
from protomotions_eval.tasks.protocol import FPS, heading_of
from protomotions_eval.tasks.task import Goal, Look, Prop, Scene, Stage, Task, World

_RADIUS = 0.45  # m
_AHEAD, _ASIDE = (3.0, 3.6), 2.0  # m
_BOX = (0.16, 0.16, 0.2)  # Half lengths, m.
_OBSTACLES = {"box": 0.0, "left_box": 1.8, "right_box": -1.8}  # m to the left of the first.
_DECOYS = {"blue_zone": (0.15, 0.45, 0.85), "yellow_zone": (0.8, 0.75, 0.1)}
_FEET = ("left_ankle_roll_link", "right_ankle_roll_link")


def _arrange(stage: Stage) -> None:
    x, y = stage.uniform("zone_x", *_AHEAD), stage.uniform("zone_y", -_ASIDE, _ASIDE)
    stage.put("zone", (x, y, 0))
    share = stage.uniform("box_along", 0.4, 0.5)
    offset, heading = stage.uniform("box_aside", -0.25, 0.25), stage.uniform("box_heading", -math.pi / 4, math.pi / 4)
    for box, aside in _OBSTACLES.items():
        stage.put(box, (share * x, share * y + offset + aside, _BOX[2]), heading)
    for i, decoy in enumerate(_DECOYS if stage.mode.distractors else (), start=1):
        # Evenly spaced around the zone's own range, so that position does not reveal which zone is the goal.
        stage.put(decoy, (x, (y + _ASIDE + 2 * _ASIDE * i / 3) % (2 * _ASIDE) - _ASIDE, 0))


def _distance(world: World) -> torch.Tensor:
    left, right = ((world.body(foot) - world.prop("zone"))[:, :2].norm(dim=1) for foot in _FEET)
    return torch.maximum(left, right) - _RADIUS


_CLEARANCE = 0.75  # m from the centre of a box.
_TURN_GAIN, _MAX_TURN = 2.0, 1.0  # 1/s, rad/s
_LAG_SHARE = 0.4  # The share of its lag behind the reference's heading that a tracker is trusted to make up.
_MAX_SPEED, _BRAKING = 0.7, 0.7  # m/s, and m/s for each metre that is left.
_PACE_GAIN, _PACES = 0.6, (-0.2, 1.2)  # Per chunk, for each m/s that the robot is too slow.


class NavigateExpert(Expert):
    """Walks towards the zone, or along the tangent of the box that is in the way. It slows down for turns.

    Trackers make different speeds of one walk, so it raises or lowers its pace by what it measures.
    """

    def plan(self, world: World) -> np.ndarray:
        qpos, qvel, last = (tensor.numpy() for tensor in (world.state.qpos, world.state.qvel, world.state.ref_qpos))
        heading, ahead = heading_of(qpos), np.arange(1, CHUNK_STEPS + 1)
        error = _wrapped(self._course(world) - heading)
        lag = _wrapped(heading_of(last) - heading)
        turn = (_TURN_GAIN * (error - _LAG_SHARE * lag)).clip(-_MAX_TURN, _MAX_TURN)
        headings = heading_of(last)[:, None] + turn[:, None] * ahead / FPS

        way_left = np.linalg.norm(world.prop("zone").numpy()[:, :2] - qpos[:, :2], axis=1)
        wanted = np.minimum(_BRAKING * way_left, _MAX_SPEED) * np.maximum(np.cos(error), 0) ** 2
        speed, pace = qvel[:, 0] * np.cos(heading) + qvel[:, 1] * np.sin(heading), pace_of(last)
        paces = (pace[:, None] + _PACE_GAIN * (wanted - speed)[:, None] * ahead / CHUNK_STEPS).clip(*_PACES)

        frames = walk(self.task.embodiment, world.state.age.numpy()[:, None] + ahead, paces)
        directions = np.stack([np.cos(headings), np.sin(headings)], axis=-1)
        frames[..., :2] = last[:, None, :2] + (frames[..., :1] * directions).cumsum(axis=1)
        turns = Rotation.from_rotvec(headings.reshape(-1, 1) * [0, 0, 1]) * root_rotation(np.concatenate(frames))
        frames[..., 3:ROOT_QPOS] = turns.as_quat(scalar_first=True).reshape(*headings.shape, 4)
        return frames

    def _course(self, world: World) -> np.ndarray:
        root = world.state.qpos[:, :2].numpy().astype(np.float64)
        to_zone, to_box = (world.prop(name)[:, :2].numpy() - root for name in ("zone", "box"))
        course, bearing = (np.arctan2(way[:, 1], way[:, 0]) for way in (to_zone, to_box))
        clearance = np.arcsin(np.minimum(_CLEARANCE / np.linalg.norm(to_box, axis=1), 1))
        # The side is the one that was shorter from the start, so that swaying cannot change it.
        zone, box = world.prop("zone").numpy(), world.prop("box").numpy()
        side = np.where(box[:, 0] * zone[:, 1] > box[:, 1] * zone[:, 0], 1, -1)
        is_blocked = np.abs(_wrapped(course - bearing)) < clearance
        return np.where(is_blocked, bearing + side * clearance, course)


def _wrapped(angles: np.ndarray) -> np.ndarray:
    return (angles + np.pi) % (2 * np.pi) - np.pi


_ZONE = {
    "disc": Look("cylinder", (_RADIUS, 0.003), (0.1, 0.75, 0.15)),
    "square": Look("box", (0.4, 0.4, 0.003), (0.05, 0.55, 0.2)),
    "mat": Look("box", (0.35, 0.45, 0.003), (0.3, 0.8, 0.25)),
}
_BOXES = {
    "cardboard": Look("box", _BOX, (0.7, 0.45, 0.22)),
    "red": Look("box", _BOX, (0.7, 0.15, 0.12)),
    "white": Look("box", _BOX, (0.8, 0.8, 0.8)),
}
NAVIGATE = Task(
    name="navigate",
    instruction="Walk past the boxes and stand in the green zone.",
    scene=Scene(
        {"zone": Prop(_ZONE)}
        | dict.fromkeys(_OBSTACLES, Prop(_BOXES, solid=True))
        | {decoy: Prop({"disc": Look("cylinder", (_RADIUS, 0.003), colour)}) for decoy, colour in _DECOYS.items()},
        _arrange,
    ),
    goal=Goal(_distance),
    seconds=12.0,
    expert=NavigateExpert,
)
