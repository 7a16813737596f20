"""The points at which feet can touch the floor."""

from collections.abc import Sequence
from itertools import product

import mujoco
import numpy as np

from motion_lib.errors import InputError

_ROUND = (mujoco.mjtGeom.mjGEOM_SPHERE, mujoco.mjtGeom.mjGEOM_CAPSULE)


def sole_spheres(model: mujoco.MjModel, feet: Sequence[str]) -> np.ndarray:
    """[feet, spheres, 4]: centre in the foot's frame, and radius. A foot with fewer spheres repeats some."""
    soles = [_spheres(model, foot) for foot in feet]
    return np.stack([np.resize(sole, (max(map(len, soles)), 4)) for sole in soles])


def _spheres(model: mujoco.MjModel, foot: str) -> list[list[float]]:
    """The two ends of each capsule, and the corners of the box around any other shape."""
    collides = (model.geom_contype | model.geom_conaffinity) != 0
    collides[np.r_[model.pair_geom1, model.pair_geom2]] = True
    spheres = []
    for geom in np.flatnonzero(collides & (model.geom_bodyid == model.body(foot).id)):
        if mujoco.mjtGeom(model.geom_type[geom]) in _ROUND:
            radius, half_length, _ = model.geom_size[geom]
            points = np.array([[0, 0, -half_length], [0, 0, half_length]])
        else:
            centre, half_size = model.geom_aabb[geom].reshape(2, 3)
            radius, points = 0, centre + half_size * list(product((-1, 1), repeat=3))
        for point in points:
            turned = np.empty(3)
            mujoco.mju_rotVecQuat(turned, point, model.geom_quat[geom])
            spheres.append([*(model.geom_pos[geom] + turned), radius])
    if not spheres:
        raise InputError(f"the foot {foot!r} has no geom that collides; name the bodies that carry the soles")
    return spheres
