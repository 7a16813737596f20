"""A small decoder in SONIC's layout."""

import json

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from protomotions_eval.tasks.policy import ChunkPolicy
from tests.support.task_helpers import START

STEPS = 14
RNG = np.random.default_rng(0)
CONSTANTS = {
    "default_angles": START[7:] + RNG.uniform(-0.05, 0.05, 29),
    "action_scale": RNG.uniform(0.1, 0.4, 29),
    "kp": RNG.uniform(30, 60, 29),
    "kd": RNG.uniform(1, 3, 29),
}
WEIGHTS = RNG.normal(0, 0.01, (994, 29)).astype(np.float32)
TOKENS = RNG.normal(0, 1, (STEPS + 5, 66)).astype(np.float32)


def write_decoder(path, constants=CONSTANTS, weights=WEIGHTS):
    shapes = {"obs_dict": len(weights), "action": 29}
    source, target = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size]) for name, size in shapes.items()
    )
    nodes = [helper.make_node("MatMul", ["obs_dict", "weights"], ["action"])]
    graph = helper.make_graph(nodes, "decoder", [source], [target], [numpy_helper.from_array(weights, "weights")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {key: json.dumps(values.tolist()) for key, values in constants.items()})
    onnx.save(model, path)
    return path


class Tokens(ChunkPolicy):
    uses_camera = False

    def __init__(self, width):
        self.width, self.age = width, 0

    def predict(self, sight):
        self.age += 5
        return torch.from_numpy(TOKENS[self.age - 5 : self.age, : self.width]).expand(len(sight.slots), -1, -1)
