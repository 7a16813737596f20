"""Small ONNX graphs and exports."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import protomotions_eval as pe
from tests.support.helpers import JOINTS

METADATA = {
    "joint_names": ",".join(pe.g1().joint_names),
    "observation_names": "joint_pos,base_ang_vel",
    "default_joint_pos": ",".join(["0.1"] * JOINTS),
    "action_scale": "0.25",
}


def graph_model(nodes, weights, width, opset=18):
    graph = helper.make_graph(
        nodes,
        "policy",
        [helper.make_tensor_value_info("obs", TensorProto.FLOAT, [1, width])],
        [helper.make_tensor_value_info("actions", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)


def export(path, width=32, operator="Tanh", **metadata):
    nodes = [helper.make_node("MatMul", ["obs", "w"], ["x"]), helper.make_node(operator, ["x"], ["actions"])]
    model = graph_model(nodes, {"w": np.full((width, JOINTS), 0.01, np.float32)}, width)
    helper.set_model_props(model, {key: value for key, value in (METADATA | metadata).items() if value is not None})
    onnx.save(model, path)
    return path
