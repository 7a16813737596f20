"""ONNX operators in torch. Inputs are positional and attributes are keywords, as the specification names them.

A value such as `axes`, which is an attribute in older opsets and an input in newer ones, binds to the same parameter.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor
from torch.nn import functional

Ints = Sequence[int]

OPSETS = range(7, 30)
"""The opsets at which the operators pass ONNX's conformance cases. Opsets before 7 broadcast differently."""

_DTYPES = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.DOUBLE: torch.float64,
    onnx.TensorProto.INT32: torch.int32,
    onnx.TensorProto.INT64: torch.int64,
    onnx.TensorProto.BOOL: torch.bool,
}


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.mT if transA and a.ndim > 1 else a, b.T if transB else b
    if c is not None and a.ndim == 2:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    product = alpha * (a @ b)  # From opset 29 on, `a` may have any rank.
    return (product if c is None or not beta else product + beta * c).to(a.dtype)


def fast_gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **attributes: Any) -> Tensor:
    """Runs a linear layer on oneDNN, which takes 2/3 of MKL's time on AMD CPUs. It does not work in `torch.vmap`."""
    plain = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
    is_linear_layer = plain | attributes == plain | {"transB": 1} and c is not None and c.shape == b.shape[:1]
    is_float_matrix = a.ndim == 2 and a.dtype == torch.float32
    if is_linear_layer and is_float_matrix and a.is_cpu and torch.backends.mkldnn.is_available():
        return functional.linear(a.to_mkldnn(), b, c).to_dense()
    return _gemm(a, b, c, **attributes)


def _clip(x: Tensor, low: Any = None, high: Any = None, **bounds: float) -> Tensor:
    low, high = bounds.get("min", low), bounds.get("max", high)
    return x if low is None and high is None else torch.clamp(x, low, high)


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dilations: Ints = (1,),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (0, 0),
    strides: Ints = (1,),
    auto_pad: bytes = b"NOTSET",
) -> Tensor:
    if x.ndim != 3 or auto_pad not in (b"NOTSET", b"VALID"):
        raise ValueError("only one-dimensional convolutions with explicit pads are supported")
    return functional.conv1d(functional.pad(x, pads) if any(pads) else x, weight, bias, strides, 0, dilations, group)


def _constant_of_shape(shape: Ints, value: onnx.TensorProto | None = None) -> Tensor:
    fill = torch.zeros(()) if value is None else torch.tensor(numpy_helper.to_array(value)).reshape(())
    return fill.expand(tuple(shape)).clone()


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """Uses `index_select`, because plain indexing with a scalar tensor would synchronise with the GPU."""
    axis %= x.ndim
    picked = x.index_select(axis, indices.flatten() % x.shape[axis])
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _reduce(
    function: Callable[..., Tensor], x: Tensor, axes: Ints = (), *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    if not axes and noop_with_empty_axes:  # Each element is reduced alone, so a norm gives its absolute value.
        return function(x[..., None], dim=-1)
    return function(x, dim=tuple(axes or range(x.ndim)), keepdim=bool(keepdims))


def _reshape(x: Tensor, shape: Ints, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


def _scatter(x: Tensor, indices: Tensor, updates: Tensor, reduction: bytes = b"none") -> Tensor:
    if reduction != b"none":
        raise ValueError(f"the reduction {reduction.decode()} is not supported")
    return x.index_put(indices.unbind(-1), updates)


def _slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards from before the first element, Python takes nothing and ONNX takes the first.
        kept = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        if kept.step < 0:
            last = x.shape[axis] - 1
            x, kept = x.flip(axis), range(last - kept.start, last - kept.stop, -kept.step)
        x = x[(slice(None),) * (axis % x.ndim) + (slice(kept.start, kept.stop, kept.step),)]
    return x


def _softmax_before_13(x: Tensor, axis: int = 1) -> Tensor:
    """Normalises over `axis` and all later axes together. From opset 13 on, Softmax uses `axis` alone."""
    return torch.softmax(x.flatten(axis), -1).reshape(x.shape)


def _split(x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int) -> tuple[Tensor, ...]:
    return x.chunk(num_outputs, axis) if split is None else x.split(list(split), axis)


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Acos": torch.acos,
    "Add": torch.add,
    "And": torch.logical_and,
    "Asin": torch.asin,
    "Atan": torch.atan,
    "Cast": lambda x, to, saturate=1, round_mode=b"up": x.to(_DTYPES[to]),
    "Celu": lambda x, alpha=1.0: functional.celu(x, alpha),
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConstantOfShape": _constant_of_shape,
    "Conv": _conv,
    "Cos": torch.cos,
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "Gelu": lambda x, approximate=b"none": functional.gelu(x, approximate=approximate.decode()),
    "Gemm": _gemm,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Identity": lambda x: x,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "MatMul": torch.matmul,
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Mish": functional.mish,
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Pow": lambda base, exponent: torch.pow(base, exponent).to(base.dtype),
    "Range": lambda start, limit, delta, stash_type=1: torch.arange(start, limit, delta),
    "Reciprocal": torch.reciprocal,
    "ReduceL2": partial(_reduce, torch.linalg.vector_norm),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceSum": partial(_reduce, torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "ScatterND": _scatter,
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * functional.elu(x, alpha),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: torch.softmax(x, axis),
    "Softplus": functional.softplus,
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(tuple(axes)),
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Tile": torch.tile,
    "Transpose": lambda x, perm=None: x.permute(perm or tuple(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
}

FIRST_HOST_INPUT = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Expand", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze"), 1),
    **dict.fromkeys(("ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum"), 1),
}
"""The index from which an operator's inputs are sizes and axes, which it takes as Python numbers."""


def operator_at(kind: str, opset: int) -> Callable[..., Any]:
    """Returns the function for an operator in a graph of this opset."""
    return _softmax_before_13 if kind == "Softmax" and opset < 13 else OPERATORS[kind]
