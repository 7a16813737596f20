"""A faster, bit-identical form of MuJoCo Warp's repeatable step, composed of the engine's own stages.

The engine sorts its contacts, then its constraint rows, and moves every field of both there and back. All that
the solver needs is the rows in that order, so three small kernels copy only the fields that it reads.
All use of MuJoCo Warp's private names is in this module.
"""

import copy
from collections.abc import Callable
from typing import Any

import mujoco
import mujoco_warp as mjw
import warp as wp
from mujoco_warp._src.types import OverflowType  # 3.11, which mjlab pins, does not export it.

from protomotions_eval.model.state import CONSTRAINT_OVERFLOW, CONTACT_OVERFLOW, NON_FINITE
from protomotions_eval.runtime.kernels import bind, pack

wp.set_module_options({"enable_backward": False})

_FIRST_CONTACT_TYPE = int(mujoco.mjtConstraint.mjCNSTR_CONTACT_FRICTIONLESS)
_GEOM_BITS = 14
_ROWS_FULL, _POOL_FULL = int(OverflowType.NEFC), int(OverflowType.NARROWPHASE)
_BLEW_UP = int(getattr(OverflowType, "BADQACC", 0))  # 3.x has no such flag, and only the state shows a blow-up.
_LOST_ROWS = int(OverflowType.NEFC | OverflowType.NJMAX_NNZ)
_LOST_CONTACTS = int(OverflowType.BROADPHASE | OverflowType.NARROWPHASE | OverflowType.CCD)
_THREADS = 128  # The number of GPU threads for each world.


def has_plain_constraints(model: mujoco.MjModel) -> bool:
    """Returns whether the model has only joint and pyramidal contact constraints, Newton's solver and default flags."""
    options = model.opt
    return (
        not (model.neq or model.ntendon or model.nflex)
        and not (options.enableflags or options.disableflags or options.noslip_iterations)
        and options.cone == mujoco.mjtCone.mjCONE_PYRAMIDAL
        and options.solver == mujoco.mjtSolver.mjSOL_NEWTON
        and options.integrator == mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    )


def can_stage(model: mujoco.MjModel) -> bool:
    """Returns whether `StagedStep` supports the model, whose only constraints must be joint limits and contacts."""
    return has_plain_constraints(model) and not model.dof_frictionloss.any() and model.ngeom < 2**_GEOM_BITS


class StagedStep:
    """Replaces `mjw.step` for `data` and its shallow copies. The model's own sorting must be off."""

    def __init__(self, data: mjw.Data) -> None:
        device = data.qpos.device
        self._collision_stream = _side_stream(device)
        self._unordered = copy.copy(data)
        self._unordered.efc = copy.copy(data.efc)
        for name in _Rows.vars:  # type: ignore[attr-defined]
            setattr(self._unordered.efc, name, wp.zeros_like(getattr(data.efc, name)))
        source, target = (pack(_Rows, **vars(efc) | {"J": _as_vec4(efc.J)}) for efc in (self._unordered.efc, data.efc))
        contacts = pack(_Contacts, **vars(data.contact), pos_bits=data.contact.pos.view(wp.int32))
        keys = wp.empty((data.nworld, data.njmax), wp.int64, device=device)
        spans, order = (wp.empty((data.nworld, data.njmax), int, device=device) for _ in range(2))

        def launch(kernel: Any, *arguments: Any) -> Callable[[], None]:
            dim = data.nworld, _THREADS if device.is_cuda else 1
            return bind(kernel, dim, wp.device_to_torch(device), dim[1], data.nefc, *arguments)

        self._ordering = [
            launch(_make_keys, source, contacts, data.nacon, data.ncollision, keys, spans, data.overflow),
            launch(_rank, source, contacts, keys, spans, order, target),
            launch(_move_jacobian, source, order, target),
        ]

    def __call__(self, model: mjw.Model, data: mjw.Data) -> None:
        mjw.kinematics(model, data)
        # Constraints and smooth forces are mostly independent, so they run on two streams, which helps small batches.
        with wp.ScopedStream(self._collision_stream):
            mjw.collision(model, data)
        mjw.com_pos(model, data)
        with wp.ScopedStream(self._collision_stream):
            mjw.make_constraint(model, self._unordered)
            for launch in self._ordering:
                launch()
        mjw.crb(model, data)
        mjw.transmission(model, data)
        mjw.fwd_velocity(model, data)
        mjw.fwd_actuation(model, data)
        mjw.fwd_acceleration(model, data, factorize=True)
        if self._collision_stream is not None:
            wp.wait_stream(self._collision_stream)
        mjw.solve(model, data)
        mjw.implicit(model, data)


@wp.kernel
def report_faults(overflow: wp.array[int], faults: wp.array[int]) -> None:
    """Moves the engine's overflow flags into `faults`, except for iteration limits, which healthy runs also reach."""
    world = wp.tid()
    flags = overflow[world]
    overflow[world] = 0
    faults[world] = (
        faults[world]
        | wp.where((flags & _BLEW_UP) != 0, NON_FINITE, 0)
        | wp.where((flags & _LOST_ROWS) != 0, CONSTRAINT_OVERFLOW, 0)
        | wp.where((flags & _LOST_CONTACTS) != 0, CONTACT_OVERFLOW, 0)
    )


def _side_stream(device: wp.Device) -> wp.Stream | None:
    return wp.Stream(device) if device.is_cuda else None


def _as_vec4(jacobian: wp.array) -> wp.array:
    """Views the Jacobian's rows as vec4s. The engine pads each row to a multiple of four numbers."""
    return jacobian.reshape((*jacobian.shape[:2], -1, 4)).view(wp.vec4)


@wp.struct
class _Rows:
    """The constraint fields that the solver reads, [worlds, rows]."""

    type: wp.array2d[int]
    id: wp.array2d[int]  # The index of a joint or a contact, or -1 for a contact that overflowed the pool.
    D: wp.array2d[float]
    aref: wp.array2d[float]
    J: wp.array3d[wp.vec4]


@wp.struct
class _Contacts:
    geom: wp.array[wp.vec2i]
    pos_bits: wp.array2d[int]
    geomcollisionid: wp.array[int]  # The contact's index among those of its two geoms.


@wp.func
def _ordinal(float_bits: int) -> wp.int64:
    """Returns an integer below 2^32 that sorts as the float does, and also tells NaNs and signed zeros apart."""
    return wp.where(float_bits < 0, wp.int64(~float_bits), wp.int64(float_bits) + (wp.int64(1) << wp.int64(31)))


@wp.kernel
def _make_keys(
    threads: int,
    counts: wp.array[int],
    rows: _Rows,
    contacts: _Contacts,
    contact_count: wp.array[int],
    pair_count: wp.array[int],
    keys: wp.array2d[wp.int64],
    spans: wp.array2d[int],
    overflow: wp.array[int],
) -> None:
    """Computes each row's sort key: from the top bit, its type, then its contact's two geoms and x, or else its joint.
    A row's span is the number of rows of the same contact or joint, from this one on."""
    world, thread = wp.tid()
    if thread == 0:
        pool_is_full = wp.max(contact_count[0], pair_count[0]) > contacts.geom.shape[0]
        lost = wp.where(counts[world] > keys.shape[1], _ROWS_FULL, 0) | wp.where(pool_is_full, _POOL_FULL, 0)
        overflow[world] = overflow[world] | lost
    count = wp.min(counts[world], keys.shape[1])
    for row in range(thread, count, threads):
        kind = rows.type[world, row]
        source = rows.id[world, row]
        end = int(row + 1)
        while end < count and rows.id[world, end] == source and rows.type[world, end] == kind:
            end += 1
        spans[world, row] = end - row
        high = kind << (2 * _GEOM_BITS)
        low = wp.int64(source + 1)
        if kind >= _FIRST_CONTACT_TYPE and source >= 0:
            high += (contacts.geom[source][0] << _GEOM_BITS) + contacts.geom[source][1]
            low = _ordinal(contacts.pos_bits[source, 0])
        keys[world, row] = (wp.int64(high) << wp.int64(32)) + low


@wp.func
def _contact_comes_first(contacts: _Contacts, one: int, other: int) -> bool:
    for axis in range(1, 3):
        if contacts.pos_bits[one, axis] != contacts.pos_bits[other, axis]:
            return _ordinal(contacts.pos_bits[one, axis]) < _ordinal(contacts.pos_bits[other, axis])
    return contacts.geomcollisionid[one] < contacts.geomcollisionid[other]


@wp.kernel
def _rank(
    threads: int,
    counts: wp.array[int],
    rows: _Rows,
    contacts: _Contacts,
    keys: wp.array2d[wp.int64],
    spans: wp.array2d[int],
    order: wp.array2d[int],
    ordered: _Rows,
) -> None:
    """Copies each row to its rank, the number of rows before it. Rows of one joint or contact keep their order."""
    world, thread = wp.tid()
    count = wp.min(counts[world], keys.shape[1])
    for row in range(thread, count, threads):
        key = keys[world, row]
        source = rows.id[world, row]
        place = int(0)
        other = int(0)
        while other < count:
            span = spans[world, other]
            before = wp.where(keys[world, other] < key, span, 0)
            if keys[world, other] == key:
                before = wp.clamp(row - other, 0, span)
                if rows.id[world, other] != source and wp.min(rows.id[world, other], source) >= 0:
                    before = wp.where(_contact_comes_first(contacts, rows.id[world, other], source), span, 0)
            place += before
            other += span
        order[world, place] = row
        ordered.type[world, place] = rows.type[world, row]
        ordered.id[world, place] = source
        ordered.D[world, place] = rows.D[world, row]
        ordered.aref[world, place] = rows.aref[world, row]


@wp.kernel
def _move_jacobian(threads: int, counts: wp.array[int], rows: _Rows, order: wp.array2d[int], ordered: _Rows) -> None:
    """Copies the Jacobian's rows in sorted order. Adjacent threads copy adjacent numbers, so a GPU coalesces them."""
    world, thread = wp.tid()
    width = rows.J.shape[2]
    for i in range(thread, wp.min(counts[world], order.shape[1]) * width, threads):
        ordered.J[world, i // width, i % width] = rows.J[world, order[world, i // width], i % width]
