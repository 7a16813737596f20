"""Runs an ONNX graph as a torch module, so that even a batch-of-one export runs on all envs in the CUDA graph."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx
import torch
from torch import nn

from motion_lib.errors import InputError
from motion_lib.formats.onnx import constants
from protomotions_eval.policies.onnx_operators import FIRST_HOST_INPUT, OPERATORS, OPSETS, fast_gemm, operator_at

_ONNX_DOMAINS = ("", "ai.onnx")


class _Node(NamedTuple):
    kind: str
    inputs: list[str]
    attributes: dict[str, Any]
    outputs: list[str]


class _Step(NamedTuple):
    operator: Callable[..., Any]
    inputs: list[str]
    outputs: list[str]

    def run(self, values: dict[str, Any]) -> None:
        results = self.operator(*(values[name] for name in self.inputs))
        values.update(zip(self.outputs, results if isinstance(results, tuple) else [results], strict=True))


class _Plan(NamedTuple):
    """The graph for one batch size and device. Values that depend only on weights and shapes are in `known`."""

    known: dict[str, Any]
    steps: list[_Step]


class OnnxModule(nn.Module):
    """Runs the part of a graph that leads from `inputs` to `outputs`. Each set is flattened and concatenated.

    Args:
        inputs: The names of the inputs. The default is the graph's first input.
        outputs: The names of the outputs. The default is `actions` if there is one, or else the first output.

    Attributes:
        observation_size: The total width of the inputs.
        takes_batches: Whether the graph computes each row of a batch independently. If not, the slower `vmap` runs it.
    """

    def __init__(
        self, model: onnx.ModelProto, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
    ) -> None:
        super().__init__()
        self._opset = _opset(model)
        stored = constants(model)
        shapes = input_shapes(model)
        offered = [value.name for value in model.graph.output]
        self._shapes = {name: shapes[name] for name in inputs or list(shapes)[:1]}
        self._outputs = outputs or (["actions"] if "actions" in offered else offered[:1])
        self._widths = [math.prod(shape) for shape in self._shapes.values()]
        self.observation_size = sum(self._widths)
        if not self._shapes or not all(shape and all(shape) for shape in self._shapes.values()):
            raise InputError("its input must be [batch, width] with a fixed width; export it again")

        needed = set(self._outputs)
        self._nodes: list[_Node] = []
        for node in reversed(model.graph.node):
            if needed.intersection(node.output) and node.output[0] not in stored:
                needed.update(node.input)
                self._nodes.insert(0, _read_node(node))
        if lacking := sorted({node.kind for node in self._nodes} - OPERATORS.keys()):
            raise InputError(f"it uses the operators {', '.join(lacking)}, which are not supported; export it without")
        if others := needed.intersection(shapes) - self._shapes.keys():
            raise InputError(f"its actions also depend on {', '.join(sorted(others))}; export it with one input")

        self._weight_names = sorted(needed.intersection(stored))
        for index, name in enumerate(self._weight_names):
            self.register_buffer(f"weight_{index}", torch.tensor(stored[name]))
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self.takes_batches = self._try_batch()

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        if observation.shape[1] != self.observation_size:
            raise RuntimeError(f"the graph takes {self.observation_size}")
        key = (len(observation) if self.takes_batches else 1, observation.device, observation.dtype)
        if key not in self._plans:
            self._plans[key] = self._plan(observation[: key[0]], self.takes_batches)
        run = partial(self._run, self._plans[key])
        return run(observation) if self.takes_batches else torch.vmap(run)(observation[:, None])[:, 0]

    def _try_batch(self) -> bool:
        rows = torch.randn(3, self.observation_size, generator=torch.Generator().manual_seed(0))
        plan = self._plan(rows[:1], batched=False)
        alone = torch.cat([self._run(plan, row) for row in rows.split(1)])
        try:
            together = self._run(self._plan(rows, batched=True), rows)
            return together.shape == alone.shape and torch.allclose(together, alone, 1e-3, 1e-4, equal_nan=True)
        except (InputError, RuntimeError):
            return False

    def _plan(self, example: torch.Tensor, batched: bool) -> _Plan:
        # An optional input that is left out has the empty name.
        values: dict[str, Any] = {"": None, **dict(zip(self._weight_names, self._buffers.values(), strict=True))}
        values |= self._feed(example)
        varying, steps = set(self._shapes), []
        for node in self._nodes:
            first = FIRST_HOST_INPUT.get(node.kind, len(node.inputs))
            if varying.intersection(sizes := node.inputs[first:]):
                raise InputError(f"the sizes for its {node.kind} depend on the observation; export it with fixed ones")
            operator = fast_gemm if batched and node.kind == "Gemm" else operator_at(node.kind, self._opset)
            on_host = [f"{name} on the host" if name else "" for name in sizes]
            step = _Step(partial(operator, **node.attributes), node.inputs[:first] + on_host, node.outputs)
            try:
                values |= {host: values[name].tolist() for host, name in zip(on_host, sizes, strict=True) if name}
                step.run(values)
            except (RuntimeError, TypeError, ValueError, LookupError) as error:
                raise InputError(f"its {node.kind} cannot be run ({error!s:.200}); export it again") from None
            if node.kind != "Shape" and varying.intersection(node.inputs):
                varying.update(node.outputs)
                steps.append(step)
            else:
                values |= {name: values[name].to(example.device) for name in node.outputs}
        return _Plan({name: value for name, value in values.items() if name not in varying}, steps)

    def _feed(self, observation: torch.Tensor) -> dict[str, torch.Tensor]:
        parts = zip(self._shapes.items(), observation.split(self._widths, dim=1), strict=True)
        return {name: part.unflatten(1, shape) for (name, shape), part in parts}

    def _run(self, plan: _Plan, observation: torch.Tensor) -> torch.Tensor:
        values = plan.known | self._feed(observation)
        for step in plan.steps:
            step.run(values)
        results = [values[name].reshape(len(observation), -1) for name in self._outputs]
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)


def input_shapes(model: onnx.ModelProto) -> dict[str, list[int]]:
    """Returns each input's shape without its batch axis. A dynamic size is given as 0."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = (value for value in model.graph.input if value.name not in weights)
    return {value.name: [size.dim_value for size in value.type.tensor_type.shape.dim[1:]] for value in inputs}


def _opset(model: onnx.ModelProto) -> int:
    """Returns the version of ONNX's operator set that the graph uses. An operator's meaning can depend on it."""
    opset = max((entry.version for entry in model.opset_import if entry.domain in _ONNX_DOMAINS), default=1)
    if opset not in OPSETS:
        raise InputError(f"its opset {opset} is not supported; export it with one from {OPSETS[0]} to {OPSETS[-1]}")
    return opset


def _read_node(node: onnx.NodeProto) -> _Node:
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    if node.op_type == "Split":
        attributes["num_outputs"] = len(node.output)
    kind = node.op_type if node.domain in _ONNX_DOMAINS else f"{node.domain}.{node.op_type}"
    return _Node(kind, list(node.input), attributes, list(node.output))
