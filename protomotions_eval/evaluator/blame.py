"""The body at which an episode failed."""

import warp as wp

from protomotions_eval.env.state import StateArrays
from protomotions_eval.evaluator.metrics import (
    Subject,
    farthest_body,
    most_displaced_body,
    worst_aligned_body,
    worst_end_effector,
)

wp.set_module_options({"enable_backward": False})

_ANCHOR, _ROOT, _END_EFFECTOR, _FARTHEST, _MOST_DISPLACED, _WORST_ALIGNED = range(6)
_BY_METRIC = {
    **dict.fromkeys(("anchor_pos_error", "anchor_height_error", "anchor_ori"), _ANCHOR),
    **dict.fromkeys(("root_height_error", "root_rot_error"), _ROOT),
    "end_effector_height_error": _END_EFFECTOR,
    **dict.fromkeys(("global_pos_error", "gt_error", "max_joint_error", "mpjpe_g"), _FARTHEST),
    "relative_body_pos": _MOST_DISPLACED,
}


def blame_of(metric: str) -> int:
    """How to find the body when this metric exceeds its limit."""
    return _BY_METRIC.get(metric, _WORST_ALIGNED)


@wp.func
def blamed_body(blame: int, state: StateArrays, robot: Subject, env: int) -> int:
    body = int(0)
    if blame == _ANCHOR:
        body = robot.anchor
    elif blame == _END_EFFECTOR:
        body = worst_end_effector(state, robot, env).body
    elif blame == _FARTHEST:
        body = farthest_body(state, robot, env).body
    elif blame == _MOST_DISPLACED:
        body = most_displaced_body(state, robot, env).body
    elif blame == _WORST_ALIGNED:
        body = worst_aligned_body(state, robot, env).body
    return body
