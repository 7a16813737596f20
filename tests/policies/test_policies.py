import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import protomotions_eval as pe
from protomotions_eval.policies.onnx_module import OnnxModule
from protomotions_eval.policies.onnx_operators import OPERATORS
from protomotions_eval.runtime.rowwise import fixed_arithmetic
from tests.support.helpers import CONTRACT, JOINTS, WIDTH, make_evaluator, swaying
from tests.support.policy_exports import export, graph_model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def assert_agrees_with_onnxruntime(model, module, width, rows=70):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    others = {value.name: np.zeros((1, 1), np.float32) for value in session.get_inputs()[1:]}
    observations = np.random.default_rng(0).normal(0, 0.5, (rows, width)).astype(np.float32)
    name = session.get_inputs()[0].name
    expected = np.concatenate([session.run(None, {name: row[None]} | others)[0] for row in observations])
    with fixed_arithmetic(torch.device(DEVICE)):  # A rollout does this too. By default cuDNN convolves in TF32.
        found = module.to(DEVICE)(torch.tensor(observations, device=DEVICE)).cpu().numpy()
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "file", ["wbc/policy.onnx", "g1-moves/policy/B_Fence1.onnx", "twist2/policy/twist2_1017_20k.onnx"]
)
def test_real_exports_run_batched_and_agree_with_onnxruntime(data, file):
    module = pe.load_policy(data / file, CONTRACT).module
    assert_agrees_with_onnxruntime(onnx.load(data / file), module, module.observation_size)
    assert module.takes_batches


UNARY = "Abs Acos Asin Atan Celu Cos Elu Erf Exp Gelu Identity LeakyRelu Log Mish Neg Reciprocal Relu Selu Sigmoid Sign"
REDUCTIONS = ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum")
# `cube` is the observation as [1, 2, 3], and `low` and `high` compare it with a number.
CASES = [
    *((name, ["obs"], {}) for name in (*UNARY.split(), "Sin", "Softmax", "Softplus", "Sqrt", "Tanh")),
    *((name, ["obs", "row"], {}) for name in ("Add", "Div", "Max", "Min", "Mul", "Sub", "LayerNormalization")),
    *((name, ["obs", "tenth"], {}) for name in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")),
    *((name, ["low", "high"], {}) for name in ("And", "Or")),
    *((name, ["cube", [-1]], {"keepdims": keep}) for name in REDUCTIONS for keep in (0, 1)),
    ("ReduceMean", ["cube"], {}),
    ("Not", ["low"], {}),
    ("Where", ["low", "obs", "row"], {}),
    ("Cast", ["low"], {"to": TensorProto.INT64}),
    ("Elu", ["obs"], {"alpha": 0.5}),
    ("Pow", ["obs", "two"], {}),
    ("Mod", ["obs", "tenth"], {"fmod": 1}),
    ("Clip", ["obs", "", "tenth"], {}),
    ("Concat", ["obs", "obs"], {"axis": -1}),
    ("MatMul", ["obs", "square"], {}),
    ("Gemm", ["obs", "square"], {"alpha": 2.0}),
    ("Gemm", ["obs", "square", "row"], {"transB": 1}),
    ("Gemm", ["obs", "square", "row"], {"transB": 1, "beta": 0.5}),
    ("Conv", ["cube", "kernel"], {"pads": [2, 0], "strides": [2]}),
    ("ConstantOfShape", [[1, 2]], {"value": numpy_helper.from_array(np.float32([3]))}),
    ("Expand", ["obs", [2, 1, 1]], {}),
    ("Flatten", ["cube"], {"axis": 2}),
    ("Gather", ["cube", -1], {"axis": 2}),
    ("Gather", ["cube", [[1, 0], [0, 0]]], {"axis": -2}),
    ("Range", [1, 8, 3], {}),
    ("Reshape", ["obs", [3, -1]], {}),
    ("ScatterND", ["cube", [[0, 1, 2]], "one"], {}),
    ("Shape", ["cube"], {"start": 1}),
    ("Slice", ["cube", [1, -2], [2**63 - 1, 9], [1, -1]], {}),
    ("Slice", ["obs", [-2], [-(2**63)], [1], [-2]], {}),
    ("Split", ["obs", [6]], {"axis": 1}),
    ("Squeeze", ["cube", [0]], {}),
    ("Tile", ["cube", [1, 2, 2]], {}),
    ("Transpose", ["cube"], {"perm": [0, 2, 1]}),
    ("Unsqueeze", ["obs", [-1, 1]], {}),
]


@pytest.mark.parametrize(("operator", "inputs", "attributes"), CASES)
def test_each_operator_agrees_with_onnxruntime(operator, inputs, attributes):
    rng = np.random.default_rng(1)
    floats = {"row": rng.uniform(1, 2, 6), "square": rng.normal(size=(6, 6)), "kernel": rng.normal(size=(4, 2, 2))}
    weights = {name: np.float32(it) for name, it in (floats | {"two": 2, "tenth": 0.1, "one": [1], "zero": 0}).items()}
    weights |= {str(it): np.int64(it) for it in [*inputs, [0, 2, 3], [1, -1]] if not isinstance(it, str)}
    nodes = [
        helper.make_node("Reshape", ["obs", "[0, 2, 3]"], ["cube"]),
        helper.make_node("Less", ["obs", "tenth"], ["low"]),
        helper.make_node("Greater", ["obs", "zero"], ["high"]),
        helper.make_node(operator, list(map(str, inputs)), ["result"], **attributes),
        helper.make_node("Cast", ["result"], ["numbers"], to=TensorProto.FLOAT),
        helper.make_node("Reshape", ["numbers", "[1, -1]"], ["actions"]),
    ]
    model = graph_model(nodes, weights, 6, opset=20)
    assert_agrees_with_onnxruntime(model, OnnxModule(model), 6, rows=5)


def test_no_operator_is_left_untested():
    assert {operator for operator, *_ in CASES} == OPERATORS.keys()


def test_metadata_gives_scales_clips_history_and_gains(tmp_path):
    file = export(
        tmp_path / "policy.onnx",
        observation_terms_scale="1.000,0.1;0.2;0.3",
        observation_terms_clip="-inf;inf,-5.000;5.000",
        observation_terms_history_length="0.000,3.000",
        joint_stiffness=",".join(map(str, range(JOINTS))),
    )
    contract = pe.load_policy(file).contract
    gyro = pe.Term(name="base_ang_vel", scale=(0.1, 0.2, 0.3), clip=(-5, 5), history=3)
    assert contract.observations == (pe.Term(name="joint_pos"), gyro)
    assert (contract.stiffness, contract.damping, contract.action_scale) == (tuple(range(JOINTS)), None, 0.25)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"joint_names": None}, "metadata lacks joint_names"),
        ({"operator": "Hardmax"}, "operators Hardmax"),
        ({"action_scale": "big"}, "action_scale is not a list of numbers"),
        ({"width": 40}, r"32 numbers.*joint_pos 29, base_ang_vel 3"),
        ({"observation_names": "joint_pos,height_scan"}, "'height_scan', which is unknown"),
        ({"joint_names": "a,b"}, "does not fit the robot"),
    ],
)
def test_an_export_that_cannot_run_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(pe.InputError, match=f"policy.onnx: .*{message}"):
        pe.score(export(tmp_path / "policy.onnx", **changes), [swaying(0, 3)], sim="mujoco")


class Misbehaving(torch.nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.calls = fault, 0

    def forward(self, observation):
        self.calls += 1
        action = observation[:, :JOINTS]
        return {
            "random": action + torch.rand_like(action),
            "stateful": action + self.calls,
            "mixing": action - action.mean(0),
            "narrow": action[:, :23],
        }[self.fault]


@pytest.mark.parametrize("fault", ["random", "stateful", "mixing", "narrow"])
def test_a_module_whose_score_would_depend_on_the_run_is_refused(fault):
    message = r"expected \[envs, 29\]" if fault == "narrow" else "different results for the same input"
    with pytest.raises(pe.InputError, match=message):
        make_evaluator("mujoco", [swaying(0, 5), swaying(1, 5)], 2, pe.Policy(Misbehaving(fault), CONTRACT)).evaluate()


def test_a_module_that_rounds_by_row_is_reported_as_not_repeatable():
    class RoundsByRow(torch.nn.Module):
        def forward(self, observation):
            assert observation.shape[1] == WIDTH
            return observation[:, :JOINTS] + 1e-6 * (torch.arange(len(observation)) % 2)[:, None]

    result = make_evaluator("mujoco", [swaying(0, 5)], 2, pe.Policy(RoundsByRow(), CONTRACT)).evaluate()
    assert not result.provenance["repeatable"]


def test_the_hash_is_of_the_file_as_it_was_loaded(tmp_path):
    file = export(tmp_path / "policy.onnx")
    policy, expected = pe.load_policy(file), pe.load_policy(file).digest()
    export(file, action_scale="0.5")
    assert policy.digest() == expected != pe.load_policy(file).digest()
