"""An ONNX graph as a torch module, so that a batch-of-one export runs on all envs inside the captured step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import onnx
import torch
from torch import nn
from torch.nn import functional

from motion_lib.errors import InputError
from motion_lib.formats.onnx import constants


def _gemm(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> torch.Tensor:
    is_linear_layer = (alpha, beta, transA, transB) == (1, 1, 0, 1) and c is not None and c.ndim == 1
    if is_linear_layer and a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # On AMD processors oneDNN takes two thirds of the time of torch's default, MKL.
        return functional.linear(a.to_mkldnn(), b, c).to_dense()
    a, b = a.T if transA else a, b.T if transB else b
    return alpha * (a @ b) if c is None else torch.addmm(c, a, b, beta=beta, alpha=alpha)


def _clip(x: torch.Tensor, low: Any = None, high: Any = None, **bounds: float) -> torch.Tensor:
    """The bounds are inputs since opset 11 and attributes before it."""
    low, high = bounds.get("min", low), bounds.get("max", high)
    return x if low is None and high is None else torch.clamp(x, low, high)


# Inputs are positional and attributes are keywords, as the ONNX specification names them. None of these
# operators writes a batch size into the graph, so each takes any number of rows.
_OPERATORS: dict[str, Callable[..., torch.Tensor]] = {
    "Add": torch.add,
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Div": torch.div,
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Erf": torch.erf,
    "Gemm": _gemm,
    "Identity": lambda x: x,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "MatMul": torch.matmul,
    "Mul": torch.mul,
    "Pow": torch.pow,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Softplus": functional.softplus,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
}


class _Node(NamedTuple):
    operator: Callable[..., torch.Tensor]
    inputs: list[str]
    attributes: dict[str, Any]
    output: str


class OnnxModule(nn.Module):
    """The part of the graph that leads from its first input to its actions.

    Attributes:
        observation_size: The width that the graph declares for its input.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__()
        stored = constants(model)
        observation = next(value for value in model.graph.input if value.name not in stored)
        outputs = [value.name for value in model.graph.output]
        self._input, self._output = observation.name, "actions" if "actions" in outputs else outputs[0]
        self.observation_size: int = observation.type.tensor_type.shape.dim[-1].dim_value

        needed = {self._output}
        nodes: list[onnx.NodeProto] = []
        for node in reversed(model.graph.node):
            if needed.intersection(node.output) and node.output[0] not in stored:
                needed.update(node.input)
                nodes.insert(0, node)
        if lacking := sorted({node.op_type for node in nodes} - _OPERATORS.keys()):
            raise InputError(f"it uses the operators {', '.join(lacking)}; supported are {', '.join(_OPERATORS)}")
        if others := needed.intersection(value.name for value in model.graph.input) - {self._input, *stored}:
            raise InputError(f"its actions also depend on {', '.join(sorted(others))}; export it with one input")

        self._nodes = [
            _Node(
                _OPERATORS[node.op_type],
                list(node.input),
                {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute},
                node.output[0],
            )
            for node in nodes
        ]
        self._weight_names = sorted(needed.intersection(stored))
        for index, name in enumerate(self._weight_names):
            self.register_buffer(f"weight_{index}", torch.tensor(stored[name]))

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        # An optional input that is left out has the empty name.
        values: dict[str, Any] = {"": None, self._input: observation}
        values.update(zip(self._weight_names, self._buffers.values(), strict=True))
        for node in self._nodes:
            values[node.output] = node.operator(*(values[name] for name in node.inputs), **node.attributes)
        return values[self._output]
