"""The motion library on the device, and the frame of it that each env is following."""

from typing import Any, NamedTuple

import torch
import warp as wp

from motion_lib.library import MotionLib
from motion_lib.skeleton import ROOT_QPOS, ROOT_QVEL
from protomotions_eval.env.kinematics import read_vec3, root_quat, rotation_between
from protomotions_eval.model.state import StateArrays
from protomotions_eval.runtime.kernels import floats, ints, pack

wp.set_module_options({"enable_backward": False})


@wp.struct
class Library:
    """The arrays of `MotionLib`."""

    qpos: wp.array2d[float]
    qvel: wp.array2d[float]
    starts: wp.array[int]
    qvel_starts: wp.array[int]
    steps: wp.array[int]
    fps: float


class Cursor(NamedTuple):
    """Where each env's reference is: a `Library`, and each env's clip and frame in it as int32 [envs]."""

    library: Any
    motion_ids: torch.Tensor
    frames: torch.Tensor


def upload(motion_lib: MotionLib, device: torch.device) -> Any:
    """Copies the library to the device, as a `Library`."""
    return pack(
        Library,
        qpos=floats(motion_lib.qpos, device),
        qvel=floats(motion_lib.qvel, device),
        starts=ints(motion_lib.starts, device),
        qvel_starts=ints(motion_lib.qvel_starts, device),
        steps=ints(motion_lib.steps, device),
        fps=motion_lib.fps,
    )


@wp.kernel
def look_up(
    library: Library,
    motion_ids: wp.array[int],
    frames: wp.array[int],
    lookahead: int,
    selected: wp.array[bool],
    state: StateArrays,
) -> None:
    """Writes `ref_qpos` and `ref_qvel`. Past its end a clip holds its last frame."""
    env = wp.tid()
    if not selected[env]:
        return
    clip = motion_ids[env]
    frame = wp.min(frames[env] + lookahead, library.steps[clip])
    row = library.starts[clip] + frame
    for i in range(library.qpos.shape[1]):
        state.ref_qpos[env, i] = library.qpos[row, i]

    if library.qvel_starts[clip] >= 0:
        for i in range(library.qvel.shape[1]):
            state.ref_qvel[env, i] = library.qvel[library.qvel_starts[clip] + frame, i]
        return

    # Central differences, one-sided at the clip's ends.
    before = row - wp.where(frame > 0, 1, 0)
    after = row + wp.where(frame < library.steps[clip], 1, 0)
    rate = library.fps / float(after - before)
    linear = (read_vec3(library.qpos, after, 0) - read_vec3(library.qpos, before, 0)) * rate
    start = root_quat(library.qpos, before)
    world_angular = wp.quat_rotate(start, rotation_between(start, root_quat(library.qpos, after))) * rate
    angular = wp.quat_rotate_inv(root_quat(library.qpos, row), world_angular)
    for i in range(3):
        state.ref_qvel[env, i] = linear[i]
        state.ref_qvel[env, 3 + i] = angular[i]
    for joint in range(library.qpos.shape[1] - ROOT_QPOS):
        change = library.qpos[after, ROOT_QPOS + joint] - library.qpos[before, ROOT_QPOS + joint]
        state.ref_qvel[env, ROOT_QVEL + joint] = change * rate
