"""Builds the policy's input from a contract's terms. Each value gets noise, then bounds, scale and history."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import warp as wp

from motion_lib.errors import InputError
from protomotions_eval.env import kinematics, reference
from protomotions_eval.env.conditions import Randomizer, sensor_error
from protomotions_eval.env.terms import TERMS, Layout
from protomotions_eval.model.conditions import Ranges
from protomotions_eval.model.contract import Contract, Term
from protomotions_eval.model.robot import Robot
from protomotions_eval.model.state import StateArrays, TrackingState
from protomotions_eval.runtime.kernels import bind, floats, ints, pack
from protomotions_eval.runtime.rowwise import RowwiseCall
from protomotions_eval.utils.config import StateFunction

wp.set_module_options({"enable_backward": False})

_FUNCTIONS = [term.function for term in TERMS.values()]
_IDS = [term.id for term in TERMS.values()]
_CUSTOM = -1
# Elements of the terms with ids from _CUSTOM up to this one share one interleaved range of sensor ids.
_LAST_INTERLEAVED_ID = 21


class _Feature(NamedTuple):
    """One element of one term."""

    term: int
    """Its place in TERMS, or _CUSTOM."""
    element: int
    """Its place in the term or, if custom, its column among the users' values."""
    sensor: int
    """Keys its noise."""
    column: int
    """Where its current value goes."""
    oldest: int
    """Where the first of its earlier values goes."""
    stride: int
    """Columns from one of its earlier values to the next."""
    earlier: int
    """The number of earlier values."""
    starts_at_zero: int
    noise: list[float]
    """The size of its noise under each of the env's sets of ranges."""
    low: float
    high: float
    scale: float


@wp.struct
class _FeatureArrays:
    term: wp.array[int]
    element: wp.array[int]
    sensor: wp.array[int]
    column: wp.array[int]
    oldest: wp.array[int]
    stride: wp.array[int]
    earlier: wp.array[int]
    starts_at_zero: wp.array[int]
    noise: wp.array2d[float]
    low: wp.array[float]
    high: wp.array[float]
    scale: wp.array[float]


def call_on_state(name: str, function: StateFunction, state: TrackingState, output: torch.Tensor) -> RowwiseCall:
    """Returns a call that writes a user's function of the state into `output`."""
    return RowwiseCall(name, lambda *rows: [function(TrackingState(*rows))], state, [output])


class Observer:
    """Keeps `values` [envs, width] up to date. The history is kept in `values` itself.

    Attributes:
        widths: Each term's name and number of columns.
        calls: The calls of the user's own terms.
    """

    def __init__(
        self,
        contract: Contract,
        robot: Robot,
        ranges: Sequence[Ranges],
        state: TrackingState,
        layout: Any,
        randomizer: Any,
        cursor: reference.Cursor,
        selected: torch.Tensor,
    ) -> None:
        terms, self._robot, self._state, self._layout, self._selected = contract.terms, robot, state, layout, selected
        # One mode serves every policy, so it may name built-in terms that this policy does not observe.
        known = {*TERMS, *(term.name for term in terms)}
        if unknown := {name for it in ranges for name in it.sensor_noise} - known:
            raise InputError(f"sensor_noise names {min(unknown)!r}, which is unknown; choose from {', '.join(TERMS)}")
        self.calls: list[RowwiseCall] = []
        self._work: list[Callable[[], None]] = []
        self.widths: list[tuple[str, int]] = []
        self._custom = state.qpos.new_zeros(len(selected), sum(map(self._size, terms)))
        self._custom_used = 0

        states = {frames: self._state_ahead(cursor, frames) for frames in sorted({term.lookahead for term in terms})}
        features: dict[int, list[_Feature]] = defaultdict(list)
        start = 0
        for block in contract.observations:
            elements = [
                (term, *source) for term in block.members for source in self._sources(term, states[term.lookahead])
            ]
            for i, (term, kind, element, scale) in enumerate(elements):
                place = _place(block, start + i, len(elements))
                noise = [it.sensor_noise.get(term.name, 0) for it in ranges]
                low, high = term.clip or (-np.inf, np.inf)
                sensor = _sensor_id(_CUSTOM if kind == _CUSTOM else _IDS[kind], element)
                features[term.lookahead].append(_Feature(kind, element, sensor, *place, noise, low, high, scale))
            self.widths.append((block.name, len(elements) * block.history))
            start += len(elements) * block.history
        self.values = state.qpos.new_zeros(len(selected), start)
        self._work += self.calls
        self._work += [self._bind(features[frames], ahead, randomizer) for frames, ahead in states.items()]

    def update(self) -> None:
        """Observes the envs that are set in `selected`. The others keep their values and their history."""
        for work in self._work:
            work()

    def _sources(self, term: Term, state: TrackingState) -> list[tuple[int, int, float]]:
        """Returns the `term`, `element` and `scale` of each feature. A user's term is also given its own call."""
        size = self._size(term)
        kept = term.elements or range(size)
        if max(kept) >= size:
            raise InputError(f"observation term {term.name!r} has {size} elements; choose from 0 to {size - 1}")
        if np.size(term.scale) not in (1, len(kept)):
            raise InputError(f"observation term {term.name!r} has {len(kept)} elements; give it one scale or as many")
        if term.function is None:
            kind, first = list(TERMS).index(term.name), 0
        else:
            kind, first = _CUSTOM, self._custom_used
            self._custom_used += size
            output = self._custom[:, first : first + size]
            self.calls.append(call_on_state(f"observation term {term.name!r}", term.function, state, output))
        return [(kind, first + i, scale) for i, scale in zip(kept, np.broadcast_to(term.scale, len(kept)), strict=True)]

    def _size(self, term: Term) -> int:
        if term.function is None:
            return TERMS[term.name].width(self._robot)
        with torch.no_grad():
            return term.function(self._state).shape[-1]

    def _state_ahead(self, cursor: reference.Cursor, frames: int) -> TrackingState:
        """Returns a state with the robots as they are, and with the reference so many frames later."""
        if frames == 0:
            return self._state
        fields = ("ref_qpos", "ref_qvel", "ref_body_pose")
        state = self._state._replace(**{field: getattr(self._state, field).clone() for field in fields})
        arrays, selected = pack(StateArrays, **state._asdict()), self._selected
        envs, device = len(selected), selected.device
        self._work += [
            bind(reference.look_up, envs, device, *cursor, frames, selected, arrays),
            bind(kinematics.pose_reference_and_robot, (1, envs), device, self._layout.tree, selected, arrays),
        ]
        return state

    def _bind(self, features: list[_Feature], state: TrackingState, randomizer: Any) -> Callable[[], None]:
        envs, device = len(self._selected), self._selected.device
        tables = {
            name: (ints if kind is int else floats)([getattr(feature, name) for feature in features], device)
            for name, kind in _Feature.__annotations__.items()
        }
        inputs = pack(_FeatureArrays, **tables), self._layout, randomizer, pack(StateArrays, **state._asdict())
        return bind(_observe, (envs, len(features)), device, *inputs, self._custom, self._selected, self.values)


def _sensor_id(term_id: int, element: int) -> int:
    """Noise is keyed by the sensor and not by the column, so that policies with other layouts meet the same errors.

    Stored scores depend on these numbers, so they must never change. Each later term gets a block of negative ones.
    """
    if term_id <= _LAST_INTERLEAVED_ID:
        return element * (_LAST_INTERLEAVED_ID + 1 - _CUSTOM) + term_id
    return -(term_id << 16) - element


def _place(block: Term, first: int, stride: int) -> tuple[int, int, int, int, int]:
    """Returns the fields from `column` to `starts_at_zero`, for a feature whose leftmost column is `first`."""
    earlier = block.history - 1
    current_first = block.history_order == "current_first"
    column, oldest = (first, first + stride) if current_first else (first + earlier * stride, first)
    return column, oldest, stride, earlier, block.history_start == "zeros"


@wp.kernel
def _observe(
    features: _FeatureArrays,
    layout: Layout,
    randomizer: Randomizer,
    state: StateArrays,
    custom: wp.array2d[float],
    selected: wp.array[bool],
    observation: wp.array2d[float],
) -> None:
    env, feature = wp.tid()
    if not selected[env]:
        return
    kind = features.term[feature]
    column = features.column[feature]
    older = features.oldest[feature]
    value = float(0.0)
    if kind == _CUSTOM:
        value = custom[env, features.element[feature]]
    for candidate in range(wp.static(len(_FUNCTIONS))):
        if kind == candidate:
            value = wp.static(_FUNCTIONS[candidate])(state, layout, env, features.element[feature])
    noise = features.noise[feature, randomizer.varied[env]]
    if noise > 0.0:
        value += sensor_error(randomizer, env, state.age[env], features.sensor[feature], noise)
    if not wp.isnan(value):  # Clamping would hide a NaN.
        value = wp.clamp(value, features.low[feature], features.high[feature]) * features.scale[feature]

    before_start = wp.where(features.starts_at_zero[feature] != 0, 0.0, value)
    for remaining in range(features.earlier[feature], 0, -1):
        newer = wp.where(remaining == 1, column, older + features.stride[feature])
        observation[env, older] = wp.where(state.age[env] == 0, before_start, observation[env, newer])
        older = newer
    observation[env, column] = value
