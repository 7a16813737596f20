"""From a contract's terms to the policy's input: one kernel for all built-in terms, then bounds, scales and history."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import warp as wp

from motion_lib.errors import InputError
from protomotions_eval.env.state import StateArrays, TrackingState
from protomotions_eval.env.terms import TERMS, Layout
from protomotions_eval.policies.contract import StateFunction, Term
from protomotions_eval.runtime.kernels import bind, floats, ints, pack
from protomotions_eval.runtime.rowwise import RowwiseCall

wp.set_module_options({"enable_backward": False})

_FUNCTIONS = [term.function for term in TERMS.values()]
_CUSTOM = -1


@wp.struct
class _Features:
    """A feature is one element of one term. Arrays are [features]."""

    term: wp.array[int]  # Its place in TERMS, or _CUSTOM.
    element: wp.array[int]  # Its place in the term, or among all custom features.
    bounds: wp.array[wp.vec2]
    scale: wp.array[float]
    column: wp.array[int]  # Where its oldest value goes.
    stride: wp.array[int]  # Columns from one of its values to the next newer one.
    history: wp.array[int]


def call_on_state(name: str, function: StateFunction, state: TrackingState, output: torch.Tensor) -> RowwiseCall:
    """Runs a user's function of the state as a step of the rollout."""
    return RowwiseCall(name, lambda *rows: [function(TrackingState(*rows))], state, [output])


class Observer:
    """Keeps `values` [envs, width] up to date. The older columns of `values` are the history.

    Attributes:
        widths: Each term's name and number of columns.
        calls: The user's own terms.
    """

    def __init__(self, terms: Sequence[Term], layout: Any, state: TrackingState, selected: torch.Tensor) -> None:
        envs, device = len(selected), selected.device
        sizes = [_size(term, state) for term in terms]
        self.widths = [(term.name, size * term.history) for term, size in zip(terms, sizes, strict=True)]
        self.values = torch.zeros(envs, sum(width for _, width in self.widths), device=device)
        custom = torch.zeros(envs, sum(sizes), device=device)
        self.calls: list[RowwiseCall] = []

        rows: list[tuple[int, ...]] = []
        bounds, scales, column = [], [], 0
        for term, size in zip(terms, sizes, strict=True):
            if term.function is None:
                kind, first = list(TERMS).index(term.name), 0
            else:
                kind, first = _CUSTOM, len(rows)
                output = custom[:, first : first + size]
                self.calls.append(call_on_state(f"observation term {term.name!r}", term.function, state, output))
            if np.size(term.scale) not in (1, size):
                raise InputError(f"observation term {term.name!r} has {size} elements; give it one scale or {size}")
            rows += [(kind, first + i, column + i, size, term.history) for i in range(size)]
            bounds += [term.clip or (-np.inf, np.inf)] * size
            scales += list(np.broadcast_to(term.scale, size))
            column += size * term.history

        tables = zip(("term", "element", "column", "stride", "history"), zip(*rows, strict=True), strict=True)
        features = pack(
            _Features,
            bounds=floats(bounds, device),
            scale=floats(scales, device),
            **{name: ints(values, device) for name, values in tables},
        )
        arrays = pack(StateArrays, **state._asdict())
        self._observe = bind(
            _observe, (envs, len(rows)), device, features, layout, arrays, custom, selected, self.values
        )

    def update(self) -> None:
        """Observes the selected envs. The others keep their values and their history."""
        for call in self.calls:
            call()
        self._observe()


def _size(term: Term, state: TrackingState) -> int:
    if term.function is not None:
        with torch.no_grad():
            return term.function(state).shape[-1]
    return TERMS[term.name].fixed_width + TERMS[term.name].width_per_joint * state.action.shape[1]


@wp.kernel
def _observe(
    features: _Features,
    layout: Layout,
    state: StateArrays,
    custom: wp.array2d[float],
    selected: wp.array[bool],
    observation: wp.array2d[float],
) -> None:
    env, feature = wp.tid()
    if not selected[env]:
        return
    kind, element = features.term[feature], features.element[feature]
    value = float(0.0)
    if kind == _CUSTOM:
        value = custom[env, element]
    for candidate in range(wp.static(len(_FUNCTIONS))):
        if kind == candidate:
            value = wp.static(_FUNCTIONS[candidate])(state, layout, env, element)
    if not wp.isnan(value):  # Clamping would hide it.
        value = wp.clamp(value, features.bounds[feature][0], features.bounds[feature][1]) * features.scale[feature]

    column = features.column[feature]
    for _ in range(features.history[feature] - 1):
        newer = column + features.stride[feature]
        observation[env, column] = wp.where(state.age[env] == 0, value, observation[env, newer])
        column = newer
    observation[env, column] = value
