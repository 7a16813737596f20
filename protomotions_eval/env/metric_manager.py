"""Computes the chosen metrics for every env, once a step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import warp as wp

from protomotions_eval.env.history import BodyHistory, jerk_window
from protomotions_eval.env.metrics import JERK_WINDOW, METRICS, MetricInputs, locator_of, worst_body
from protomotions_eval.env.observations import call_on_state
from protomotions_eval.env.protocol import Measures, MetricInfo
from protomotions_eval.model.robot import Robot
from protomotions_eval.model.state import StateArrays, TrackingState
from protomotions_eval.runtime.kernels import bind, floats, ints, pack
from protomotions_eval.sim.simulator import MOTOR_STRENGTH, Simulator
from protomotions_eval.utils.config import StateFunction

wp.set_module_options({"enable_backward": False})

_FUNCTIONS = [metric.function for metric in METRICS.values()]


def metric_infos(control_fps: float) -> dict[str, MetricInfo]:
    """Describes the built-in metrics at this control rate."""
    return {
        name: MetricInfo(unit, jerk_window(control_fps) if first_step == JERK_WINDOW else first_step, default)
        for name, (_, unit, first_step, default) in METRICS.items()
    }


class MetricManager:
    """Computes the built-in metrics and the user's for one batch."""

    def __init__(self, robot: Robot, sim: Simulator, state: TrackingState, tree: Any, history: BodyHistory) -> None:
        self._sim, self._state, self._history = sim, state, history
        self._inputs = pack(StateArrays, **state._asdict()), _metric_inputs(robot, sim, tree, history)

    def measures(
        self, names: Sequence[str], custom: Mapping[str, StateFunction], located: Sequence[str], done: torch.Tensor
    ) -> Measures:
        """See `EvalEnv.make_measures`. Names that are not built in come last, and the caller fills their columns."""
        envs, device = self._sim.num_envs, self._sim.device
        values = torch.zeros(envs, len(names) + len(custom), device=device)
        bodies = torch.zeros(envs, len(located), dtype=torch.int32, device=device)
        kinds = ints([*(list(METRICS).index(it) for it in names if it in METRICS), *map(locator_of, located)], device)
        measure = bind(_measure, (len(kinds), envs), device, kinds, *self._inputs, values, bodies)
        calls = [
            call_on_state(f"metric {name!r}", function, self._state, values[:, column])
            for column, (name, function) in enumerate(custom.items(), len(names))
        ]

        def update() -> None:
            self._history.extend()
            measure()
            for call in calls:
                call()

        return Measures(
            values, done, update, self._sim.faults, bodies=bodies, history=self._history.tensors, calls=calls
        )


def _metric_inputs(robot: Robot, sim: Simulator, tree: Any, history: BodyHistory) -> Any:
    model, described = sim.model, robot.description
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
        tree=tree,
        history=history.arrays,
        anchor=robot.body_index(described.anchor),
        soles=floats(robot.soles, sim.device),
        servos=floats(np.stack(servos, axis=1), sim.device),
        motor_strength=sim.physics[:, MOTOR_STRENGTH],
        servo_targets=sim.servo_targets[-1],
        **{field: ints(robot.body_indices(names), sim.device) for field, names in body_sets.items()},
    )


@wp.kernel
def _measure(
    kinds: wp.array[int], state: StateArrays, robot: MetricInputs, values: wp.array2d[float], bodies: wp.array2d[int]
) -> None:
    """`kinds` holds each metric's index in `METRICS`, followed by a locator for each column of `bodies`."""
    column, env = wp.tid()
    metrics = kinds.shape[0] - bodies.shape[1]
    if column >= metrics:
        bodies[env, column - metrics] = worst_body(kinds[column], state, robot, env)
        return
    for candidate in range(wp.static(len(_FUNCTIONS))):
        if kinds[column] == candidate:
            values[env, column] = wp.static(_FUNCTIONS[candidate])(state, robot, env)
