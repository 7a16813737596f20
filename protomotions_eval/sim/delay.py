"""Targets that reach the servos late."""

import torch
import warp as wp

from protomotions_eval.runtime.kernels import bind

wp.set_module_options({"enable_backward": False})


class DelayLine:
    """Delays `targets` [envs, joints] by each env's `seconds` [envs], up to `max_delay`.

    Attributes:
        past: [envs, control steps back, joints], the earlier targets, newest first.
        output: [substeps, envs, joints], what the servos hold on each physics step. `advance` fills it.
    """

    def __init__(
        self, targets: torch.Tensor, seconds: torch.Tensor, max_delay: float, timestep: float, substeps: int
    ) -> None:
        depth = int(max_delay / timestep) // substeps + 1
        self.past = targets[:, None].repeat(1, depth, 1)
        self.output = targets.repeat(substeps, 1, 1)
        self.advance = bind(_advance, targets.shape, targets.device, targets, seconds, timestep, self.past, self.output)


@wp.kernel
def _advance(
    targets: wp.array2d[float],
    seconds: wp.array[float],
    timestep: float,
    past: wp.array3d[float],
    output: wp.array3d[float],
) -> None:
    env, joint = wp.tid()
    delay, substeps = int(wp.round(seconds[env] / timestep)), output.shape[0]
    for substep in range(substeps):
        output[substep, env, joint] = targets[env, joint]
        if substep < delay:
            output[substep, env, joint] = past[env, (delay - substep - 1) // substeps, joint]
    for back in range(past.shape[1] - 1, 0, -1):
        past[env, back, joint] = past[env, back - 1, joint]
    past[env, 0, joint] = targets[env, joint]
