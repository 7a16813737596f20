"""From a contract's terms to the policy's input: the term's value, then noise, bounds, scale and history."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import warp as wp

from motion_lib.errors import InputError
from protomotions_eval.env import kinematics, reference
from protomotions_eval.env.state import StateArrays, TrackingState
from protomotions_eval.env.terms import TERMS, Layout
from protomotions_eval.env.variations import SENSOR, Varier, stream
from protomotions_eval.policies.contract import StateFunction, Term
from protomotions_eval.runtime.kernels import bind, floats, ints, pack
from protomotions_eval.runtime.rowwise import RowwiseCall

if TYPE_CHECKING:
    from protomotions_eval.env.tracking import TrackingEnv

wp.set_module_options({"enable_backward": False})

_FUNCTIONS = [term.function for term in TERMS.values()]
_CUSTOM = -1


class _Feature(NamedTuple):
    """One element of one term."""

    term: int
    """Its place in TERMS, or _CUSTOM."""
    element: int
    """Its place in the term or, if custom, its column among the users' values."""
    column: int
    """Where its oldest value goes."""
    stride: int
    """Columns from one of its values to the next newer one."""
    history: int
    noise: float
    low: float
    high: float
    scale: float


@wp.struct
class _FeatureArrays:
    term: wp.array[int]
    element: wp.array[int]
    column: wp.array[int]
    stride: wp.array[int]
    history: wp.array[int]
    noise: wp.array[float]
    low: wp.array[float]
    high: wp.array[float]
    scale: wp.array[float]


def call_on_state(name: str, function: StateFunction, state: TrackingState, output: torch.Tensor) -> RowwiseCall:
    """Runs a user's function of the state as a step of the rollout."""
    return RowwiseCall(name, lambda *rows: [function(TrackingState(*rows))], state, [output])


class Observer:
    """Keeps `values` [envs, width] up to date. The older columns of `values` are the history.

    Attributes:
        widths: Each term's name and number of columns.
        calls: The user's own terms.
    """

    def __init__(self, env: "TrackingEnv") -> None:
        terms = env.contract.observations
        if unknown := env.variations.sensor_noise.keys() - {term.name for term in terms}:
            raise InputError(f"sensor_noise names {min(unknown)!r}, which the policy does not observe; remove it")
        sizes = [_size(term, env) for term in terms]
        self.widths = [(term.name, size * term.history) for term, size in zip(terms, sizes, strict=True)]
        self.values = torch.zeros(env.num_envs, sum(width for _, width in self.widths), device=env.device)
        self.calls: list[RowwiseCall] = []
        self._custom = torch.zeros_like(self.values)
        self._work: list[Callable[[], None]] = []

        states = {frames: self._state_ahead(env, frames) for frames in sorted({term.lookahead for term in terms})}
        features: dict[int, list[_Feature]] = defaultdict(list)
        column = 0
        for term, size in zip(terms, sizes, strict=True):
            if term.function is not None:
                name, output = f"observation term {term.name!r}", self._custom[:, column : column + size]
                self.calls.append(call_on_state(name, term.function, states[term.lookahead], output))
            features[term.lookahead] += _features(term, size, column, env.variations.sensor_noise.get(term.name, 0))
            column += size * term.history
        self._work += self.calls
        self._work += [self._bind(env, features[frames], state) for frames, state in states.items()]

    def update(self) -> None:
        """Observes the env's selected rows. The others keep their values and their history."""
        for work in self._work:
            work()

    def _state_ahead(self, env: "TrackingEnv", frames: int) -> TrackingState:
        """The robots as they are, with the reference so many frames later."""
        if frames == 0:
            return env.state
        fields = ("ref_qpos", "ref_qvel", "ref_body_pose")
        state = env.state._replace(**{field: getattr(env.state, field).clone() for field in fields})
        arrays, envs = pack(StateArrays, **state._asdict()), env.num_envs
        self._work += [
            bind(reference.look_up, envs, env.device, *env.cursor, frames, env.selected, arrays),
            bind(kinematics.pose_reference_and_robot, (1, envs), env.device, env.tree, env.selected, arrays),
        ]
        return state

    def _bind(self, env: "TrackingEnv", features: list[_Feature], state: TrackingState) -> Callable[[], None]:
        tables = {
            name: (ints if kind is int else floats)([getattr(feature, name) for feature in features], env.device)
            for name, kind in _Feature.__annotations__.items()
        }
        inputs = (pack(_FeatureArrays, **tables), env.layout, env.varier, pack(StateArrays, **state._asdict()))
        return bind(
            _observe, (env.num_envs, len(features)), env.device, *inputs, self._custom, env.selected, self.values
        )


def _size(term: Term, env: "TrackingEnv") -> int:
    if term.function is None:
        return TERMS[term.name].width(env.robot)
    with torch.no_grad():
        return term.function(env.state).shape[-1]


def _features(term: Term, size: int, column: int, noise: float) -> Iterator[_Feature]:
    if np.size(term.scale) not in (1, size):
        raise InputError(f"observation term {term.name!r} has {size} elements; give it one scale or {size}")
    kind, first = (list(TERMS).index(term.name), 0) if term.function is None else (_CUSTOM, column)
    low, high = term.clip or (-np.inf, np.inf)
    for i, scale in enumerate(np.broadcast_to(term.scale, size)):
        yield _Feature(kind, first + i, column + i, size, term.history, noise, low, high, scale)


@wp.kernel
def _observe(
    features: _FeatureArrays,
    layout: Layout,
    varier: Varier,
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
    value = float(0.0)
    if kind == _CUSTOM:
        value = custom[env, features.element[feature]]
    for candidate in range(wp.static(len(_FUNCTIONS))):
        if kind == candidate:
            value = wp.static(_FUNCTIONS[candidate])(state, layout, env, features.element[feature])
    if features.noise[feature] > 0.0 and varier.varied[env]:
        rng = stream(varier, env, SENSOR, state.age[env] * observation.shape[1] + column)
        value += features.noise[feature] * wp.randf(rng, -1.0, 1.0)
    if not wp.isnan(value):  # Clamping would hide it.
        value = wp.clamp(value, features.low[feature], features.high[feature]) * features.scale[feature]

    for _ in range(features.history[feature] - 1):
        newer = column + features.stride[feature]
        observation[env, column] = wp.where(state.age[env] == 0, value, observation[env, newer])
        column = newer
    observation[env, column] = value
