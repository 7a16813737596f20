"""ONNX's own conformance cases for our operators, at every opset that we accept.

The cases are written for each operator's latest version. For an earlier one, the case is rewritten in that version's
form and onnxruntime gives the right answer. A case may be refused only for a reason that is listed here.
"""

import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

import protomotions_eval as pe
from protomotions_eval.policies.onnx_module import OnnxModule
from protomotions_eval.policies.onnx_operators import OPERATORS, OPSETS

DTYPES = ("float32", "float64", "int32", "int64", "bool")
MAY_BE_REFUSED = re.compile(
    r"test_(basic_)?conv_(?!1d)"  # Two-dimensional convolutions are not supported.
    r"|test_scatternd_.*(add|multiply|max|min|mean)"  # Scatters with a reduction are not supported.
    r"|test_reduce_max_empty_set"
)
NO_ORACLE = (runtime_errors.NotImplemented, runtime_errors.InvalidGraph, runtime_errors.Fail)
MAX_INT = 2**63 - 1


def more_cases():
    """Edge cases that ONNX's omit, as (name, node, inputs). onnxruntime is the oracle at every opset."""
    rng = np.random.default_rng(0)
    cube, kernel = np.float32(rng.normal(size=(2, 4, 9))), np.float32(rng.normal(size=(6, 2, 3)))

    def case(name, kind, *inputs, **attributes):
        node = helper.make_node(kind, [f"in{index}" for index in range(len(inputs))], ["out"], **attributes)
        return name, node, [np.asarray(it) for it in inputs], None

    yield case("test_conv_1d", "Conv", cube, kernel, group=2, dilations=[2], strides=[2], pads=[3, 1])
    yield case("test_conv_1d_valid", "Conv", cube, kernel, group=2, auto_pad="VALID")
    yield case("test_l2_noop", "ReduceL2", cube, np.int64([]), noop_with_empty_axes=1)
    yield case("test_power_of_integers", "Pow", np.int64([2, 3, 10]), np.float32([0.5, 1.5, -1]))
    yield case("test_scatternd_none", "ScatterND", cube, [[1, -1]], cube[0, :1], reduction="none")
    for start in (-99, -9, -1, 0, 4, 99):
        for end in (-MAX_INT, -10, -3, 0, 7, 99):
            for step in (-2, 3):
                yield case(f"test_slice_{start}_{end}_{step}", "Slice", cube, [start], [end], [2], [step])


@pytest.fixture(scope="module")
def cases():
    """Maps each operator to its cases: the name, the node, the inputs, and the opset with the first output."""
    found = defaultdict(list)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        collected = collect_testcases()
    for case in collected:
        (node, *others), (inputs, outputs) = case.model.graph.node, case.data_sets[0]
        if others or node.op_type not in OPERATORS or "_expanded" in case.name:
            continue
        arrays = [numpy_helper.to_array(it) if isinstance(it, TensorProto) else it for it in (*inputs, *outputs)]
        if all(isinstance(it, np.ndarray | np.generic) and it.dtype.name in DTYPES for it in arrays):
            arrays = [np.asarray(it) for it in arrays]
            expected = (case.model.opset_import[0].version, arrays[len(inputs) :])
            found[node.op_type].append((case.name, node, arrays[: len(inputs)], expected))
    for case in more_cases():
        found[case[1].op_type].append(case)
    return found


def in_form_of(schema, node, inputs):
    """The node and its inputs by name. What an earlier version takes as an attribute, such as `axes`, becomes one."""
    latest = onnx.defs.get_schema(node.op_type)
    values = dict(zip(filter(None, node.input), inputs, strict=True))
    attributes = {it.name: helper.get_attribute_value(it) for it in node.attribute}
    names = list(node.input)
    for index, parameter in enumerate(latest.inputs[: len(names)]):
        if parameter.name in schema.attributes and names[index]:
            if (value := values.pop(names[index])).size:
                attributes[parameter.name] = value.tolist()
            names[index] = ""
    while not names[-1]:
        names.pop()
    # Only the first output of a layer norm is for inference.
    outputs = node.output if node.op_type == "Split" else node.output[:1]
    return helper.make_node(node.op_type, names, outputs, **attributes), values


def policy_around(node, values, opset):
    """A graph that feeds the node its first input from the observation, if that is of floats, and that observation.

    The graph's outputs are each of the node's outputs and its shape.
    """
    first = values[node.input[0]]
    is_observed = first.dtype == np.float32 and first.size and node.op_type != "Range"
    stored, nodes = dict(values), [node]
    if is_observed:
        stored["observed_shape"] = np.int64(stored.pop(node.input[0]).shape)
        nodes.insert(0, helper.make_node("Reshape", ["obs", "observed_shape"], [node.input[0]]))
    nodes += [helper.make_node("Shape", [name], [f"{name}_shape"]) for name in node.output]
    observation = first.reshape(1, -1) if is_observed else np.zeros((1, 1), np.float32)
    graph = helper.make_graph(
        nodes,
        "case",
        [helper.make_tensor_value_info("obs", TensorProto.FLOAT, observation.shape)],
        [helper.make_empty_tensor_value_info(it) for name in node.output for it in (name, f"{name}_shape")],
        [numpy_helper.from_array(value, name) for name, value in stored.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9), observation


def onnxruntime_outputs(node, values, opset):
    """Returns None if the node is not valid at this opset."""
    model, observation = policy_around(node, values, opset)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(node.output, {"obs": observation})
    except NO_ORACLE:
        return None


def our_outputs(node, values, opset):
    """Runs two envs, so that a graph with a batch of one runs as it does in a rollout."""
    model, observation = policy_around(node, values, opset)
    module = OnnxModule(model, outputs=[value.name for value in model.graph.output])
    return module(torch.tensor(observation).repeat(2, 1))[1].numpy()


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.slow
def test_an_operator_means_what_onnx_says_at_every_opset(cases, operator):
    opsets_by_version = defaultdict(list)
    for opset in OPSETS:
        if opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(operator, opset):
            opsets_by_version[onnx.defs.get_schema(operator, opset).since_version].append(opset)
    checked, wrong = set(), []
    for version, opsets in opsets_by_version.items():
        schema = onnx.defs.get_schema(operator, version)
        for name, original, inputs, stated in cases[operator]:
            node, values = in_form_of(schema, original, inputs)
            is_stated = stated is not None and stated[0] in opsets
            outputs = stated[1][: len(node.output)] if is_stated else onnxruntime_outputs(node, values, opsets[0])
            if outputs is None:
                continue
            expected = np.concatenate([np.ravel(part) for it in outputs for part in (it, it.shape)])
            # An operator has one meaning from the opset that changed it to the last before its next change.
            for opset in {opsets[0], opsets[-1]}:
                try:
                    found = our_outputs(node, values, opset)
                except pe.InputError as error:
                    wrong += [] if MAY_BE_REFUSED.match(name) else [f"{name} at {opset}: {error}"]
                    continue
                checked.add(version)
                if found.shape != expected.shape or not np.allclose(found, expected, 1e-4, 1e-5, equal_nan=True):
                    wrong.append(f"{name} at {opset}")
    assert not wrong
    assert checked == opsets_by_version.keys()


@pytest.mark.parametrize("opset", [OPSETS[0] - 1, OPSETS[-1] + 1])
def test_an_opset_that_the_cases_do_not_cover_is_refused(opset):
    model, _ = policy_around(helper.make_node("Relu", ["x"], ["y"]), {"x": np.float32([1])}, opset)
    with pytest.raises(pe.InputError, match=f"opset {opset}.*export it"):
        OnnxModule(model)
