"""Generates demo clips for the G1 from planned footsteps and gestures, by inverse kinematics."""

from collections.abc import Sequence
from typing import NamedTuple

import mujoco
import numpy as np
from scipy.linalg import solve_banded
from scipy.spatial.transform import Rotation

from motion_lib.clip import Clip
from motion_lib.skeleton import ANKLE_HEIGHT, ROOT_QPOS, Skeleton

FPS = 50.0
IMPOSSIBLE = "levitate"

_SIDES = ("left", "right")
_PELVIS_HEIGHT, _COM_HEIGHT = 0.76, 0.68  # m
_HALF_STANCE, _ANKLE_TO_MIDFOOT, _STEP_HEIGHT = 0.11, 0.03, 0.06  # m
_SHIFT_FRAMES, _SWING_FRAMES, _REST_FRAMES = 8, 20, 30
_REST_POSE = {"hip_pitch": -0.3, "knee": 0.6, "ankle_pitch": -0.3, "shoulder_pitch": 0.2, "elbow": 0.9}
_LEG_JOINTS = 12


class _Plan(NamedTuple):
    feet: np.ndarray
    """[frames, 2, 4]: each ankle's x, y, z and heading."""
    left_load: np.ndarray
    """[frames]: the share of the weight that is on the left foot."""


def demo_clips(skeleton: Skeleton) -> list[Clip]:
    """Returns eleven clips that a G1 can follow, and one that rises into the air."""
    still = _stand(200)
    once, twice = (np.sin(np.linspace(0, turns * np.pi, 200)) ** 2 for turns in (1, 2))
    swing = np.sin(np.linspace(0, 4 * np.pi, 200)) * once
    arms_forward = {f"{side}_shoulder_pitch": -1.0 * twice for side in _SIDES}
    motions = {
        "stand": _solve(skeleton, still),
        "squat": _solve(skeleton, still, crouch=0.16 * twice, gestures=arms_forward),
        "reach_forward": _solve(
            skeleton, still, gestures={"left_shoulder_pitch": -1.6 * once, "left_elbow": 0.5 * once}
        ),
        "reach_up": _solve(skeleton, still, gestures={f"{side}_shoulder_pitch": -2.5 * once for side in _SIDES}),
        "wave": _solve(
            skeleton, still, gestures={"right_shoulder_roll": -1.2 * once, "right_elbow": 0.7 * swing - once}
        ),
        "twist": _solve(skeleton, still, gestures={"waist_yaw": 0.8 * swing}),
        "step_in_place": _solve(skeleton, _walk(6, (0, 0, 0))),
        "step_sideways": _solve(skeleton, _walk(6, (0, 0.06, 0))),
        "turn_left": _solve(skeleton, _walk(8, (0, 0, 0.2))),
        "walk_forward": _solve(skeleton, _walk(8, (0.2, 0, 0))),
        "walk_backward": _solve(skeleton, _walk(6, (-0.13, 0, 0))),
    }
    motions[IMPOSSIBLE] = motions["stand"].copy()
    motions[IMPOSSIBLE][:, 2] += 0.8 * once
    return [Clip(name, qpos, FPS) for name, qpos in motions.items()]


def _stance(place: np.ndarray) -> np.ndarray:
    """Returns both ankle poses [2, 4] of a robot that stands at (x, y, heading)."""
    x, y, heading = place
    sideways = _HALF_STANCE * np.array([-np.sin(heading), np.cos(heading)])
    return np.array([[*((x, y) + sign * sideways), ANKLE_HEIGHT, heading] for sign in (1, -1)])


def _stand(frames: int) -> _Plan:
    return _Plan(np.tile(_stance(np.zeros(3)), (frames, 1, 1)), np.full(frames, 0.5))


def _walk(steps: int, stride: Sequence[float]) -> _Plan:
    """Plans steps of alternate feet, each `stride` (x, y, heading) further. The last step brings the feet together."""
    feet, loads = (list(part) for part in _stand(_REST_FRAMES))
    phase = np.arange(1, _SWING_FRAMES + 1) / _SWING_FRAMES
    for step in range(steps):
        swinging, start = step % 2, feet[-1]
        feet += [start] * _SHIFT_FRAMES
        loads += [*np.linspace(loads[-1], swinging, _SHIFT_FRAMES), *[swinging] * _SWING_FRAMES]
        goal = _stance(np.multiply(stride, min(step + 1, steps - 1)))[swinging]
        swing = np.tile(start, (_SWING_FRAMES, 1, 1))
        swing[:, swinging] += (goal - start[swinging]) * np.sin(phase * np.pi / 2)[:, None] ** 2
        swing[:, swinging, 2] += _STEP_HEIGHT * np.sin(phase * np.pi) ** 2
        feet += list(swing)
    feet += [feet[-1]] * (_SHIFT_FRAMES + _REST_FRAMES)
    loads += [*np.linspace(loads[-1], 0.5, _SHIFT_FRAMES), *[0.5] * _REST_FRAMES]
    return _Plan(np.array(feet), np.array(loads))


def _centre_of_mass(plan: _Plan) -> np.ndarray:
    """Solves the inverted pendulum x - (h / g) x'' = p for the path x [frames, 2], given the centre of pressure p."""
    headings = plan.feet[..., 3:]
    midfeet = plan.feet[..., :2] + _ANKLE_TO_MIDFOOT * np.concatenate([np.cos(headings), np.sin(headings)], axis=-1)
    pressure = plan.left_load[:, None] * midfeet[:, 0] + (1 - plan.left_load[:, None]) * midfeet[:, 1]
    coupling = _COM_HEIGHT / 9.81 * FPS**2
    bands = np.tile([[-coupling], [1 + 2 * coupling], [-coupling]], len(pressure))
    bands[1, [0, -1]] -= coupling  # The centre of mass is at rest at both ends.
    return solve_banded((1, 1), bands, pressure)


def _solve(
    skeleton: Skeleton, plan: _Plan, crouch: np.ndarray | float = 0.0, gestures: dict[str, np.ndarray] | None = None
) -> np.ndarray:
    """Returns `qpos` whose legs and pelvis put the feet and the centre of mass on the plan, by Newton's method."""
    qpos = np.zeros((len(plan.feet), skeleton.model.nq))
    qpos[:, 2] = _PELVIS_HEIGHT - crouch - 0.02 * (plan.left_load != 0.5).any()
    qpos[:, 3:ROOT_QPOS] = _facing(plan.feet[..., 3].mean(axis=1))
    angles = {f"{side}_{joint}": angle for side in _SIDES for joint, angle in _REST_POSE.items()}
    for moves in (angles, {"left_shoulder_roll": 0.25, "right_shoulder_roll": -0.25}, gestures or {}):
        for joint, angle in moves.items():
            qpos[:, ROOT_QPOS + skeleton.joint_names.index(f"{joint}_joint")] += angle

    model, data = skeleton.model, mujoco.MjData(skeleton.model)
    ankles = [model.body(f"{side}_ankle_roll_link").id for side in _SIDES]
    free_dofs = np.r_[0, 1, 6 : 6 + _LEG_JOINTS]
    free_columns = np.r_[0, 1, ROOT_QPOS : ROOT_QPOS + _LEG_JOINTS]
    jacobian, error, solved = np.zeros((15, model.nv)), np.zeros(15), qpos[0, free_columns]
    turns = _facing(plan.feet[..., 3].ravel()).reshape(-1, 2, 4)
    for pose, feet, foot_turns, centre in zip(qpos, plan.feet, turns, _centre_of_mass(plan), strict=True):
        pose[free_columns] = solved
        for _ in range(4):
            data.qpos[:] = pose
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            for row, ankle, foot, turn in zip((0, 6), ankles, feet, foot_turns, strict=True):
                mujoco.mj_jacBody(model, data, jacobian[row : row + 3], jacobian[row + 3 : row + 6], ankle)
                error[row : row + 3] = foot[:3] - data.xpos[ankle]
                mujoco.mju_subQuat(error[row + 3 : row + 6], turn, data.xquat[ankle])
                error[row + 3 : row + 6] = data.xmat[ankle].reshape(3, 3) @ error[row + 3 : row + 6]
            mujoco.mj_jacSubtreeCom(model, data, jacobian[12:], 1)
            error[12:14] = centre - data.subtree_com[1, :2]
            pose[free_columns] += np.linalg.solve(jacobian[:14, free_dofs], error[:14])
        solved = pose[free_columns]
    return qpos


def _facing(headings: np.ndarray) -> np.ndarray:
    return Rotation.from_rotvec(headings[:, None] * [0, 0, 1]).as_quat(scalar_first=True)
