"""Takes every chosen metric on every env, once a step."""

from typing import Any

import numpy as np
import torch
import warp as wp

from protomotions_eval.env.history import BodyHistory
from protomotions_eval.env.metrics import METRICS, MetricInputs
from protomotions_eval.env.observations import call_on_state
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.config import EvaluatorConfig
from protomotions_eval.model.state import StateArrays
from protomotions_eval.runtime.kernels import bind, floats, ints, pack
from protomotions_eval.sim.simulator import MOTOR_STRENGTH

wp.set_module_options({"enable_backward": False})


_FUNCTIONS = [metric.function for metric in METRICS.values()]


class MetricManager:
    """`values` [envs, metrics] holds the latest step, in the order of `config.metric_names`."""

    def __init__(self, env: TrackingEnv, config: EvaluatorConfig, trail: BodyHistory) -> None:
        names = config.metric_names
        self.trail = trail
        self.values = torch.zeros(env.num_envs, len(names), device=env.device)
        kinds = ints([list(METRICS).index(name) for name in names if name in METRICS], env.device)
        self.subject = subject = _subject(env, trail)
        self._measure = bind(_measure, (len(kinds), env.num_envs), env.device, kinds, env.arrays, subject, self.values)
        self.calls = [
            call_on_state(f"metric {name!r}", function, env.state, self.values[:, names.index(name)])
            for name, function in config.custom_metrics.items()
        ]

    def measure(self) -> None:
        self.trail.extend()
        self._measure()
        for call in self.calls:
            call()


def _subject(env: TrackingEnv, trail: BodyHistory) -> Any:
    robot, model, described = env.robot, env.sim.model, env.robot.description
    body_sets = {
        "bodies": robot.body_names,
        "links": robot.link_names,
        "tracked": described.tracked_bodies,
        "end_effectors": described.feet + described.hands,
        "feet": described.feet,
    }
    servos = [model.actuator_gainprm[:, 0], -model.actuator_biasprm[:, 2], model.actuator_forcerange[:, 1]]
    return pack(
        MetricInputs,
        tree=env.tree,
        trail=trail.arrays,
        anchor=robot.body_index(described.anchor),
        soles=floats(robot.soles, env.device),
        servos=floats(np.stack(servos, axis=1), env.device),
        motor_strength=env.sim.physics[:, MOTOR_STRENGTH],
        servo_targets=env.sim.servo_targets[-1],
        **{field: ints(robot.body_indices(names), env.device) for field, names in body_sets.items()},
    )


@wp.kernel
def _measure(kinds: wp.array[int], state: StateArrays, subject: MetricInputs, values: wp.array2d[float]) -> None:
    column, env = wp.tid()
    for candidate in range(wp.static(len(_FUNCTIONS))):
        if kinds[column] == candidate:
            values[env, column] = wp.static(_FUNCTIONS[candidate])(state, subject, env)
