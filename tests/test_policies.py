import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import protomotions_eval as pe
from protomotions_eval.policies.onnx_module import OnnxModule
from tests.helpers import CONTRACT, JOINTS, WIDTH, make_evaluator, swaying

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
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


def assert_agrees_with_onnxruntime(model, module, width, rows=70):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    others = {value.name: np.zeros((1, 1), np.float32) for value in session.get_inputs()[1:]}
    observations = np.random.default_rng(0).normal(0, 0.5, (rows, width)).astype(np.float32)
    name = session.get_inputs()[0].name
    expected = np.concatenate([session.run(None, {name: row[None]} | others)[0] for row in observations])
    found = module.to(DEVICE)(torch.tensor(observations, device=DEVICE)).cpu().numpy()
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("file", ["wbc/policy.onnx", "g1-moves/policy/B_Fence1.onnx"])
def test_real_exports_run_batched_and_agree_with_onnxruntime(data, file):
    module = pe.load_policy(data / file).module
    assert_agrees_with_onnxruntime(onnx.load(data / file), module, module.observation_size)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes"),
    [
        *(
            (name, ["obs"], {})
            for name in ("Elu", "Erf", "Identity", "LeakyRelu", "Relu", "Sigmoid", "Softplus", "Sqrt", "Tanh")
        ),
        *((name, ["obs", "row"], {}) for name in ("Add", "Div", "Mul", "Sub")),
        ("Elu", ["obs"], {"alpha": 0.5}),
        ("Pow", ["obs", "two"], {}),
        ("Clip", ["obs", "", "tenth"], {}),
        ("Concat", ["obs", "obs"], {"axis": -1}),
        ("MatMul", ["obs", "square"], {}),
        ("Gemm", ["obs", "square"], {"alpha": 2.0}),
        ("Gemm", ["obs", "square", "row"], {"transB": 1}),
        ("Gemm", ["obs", "square", "row"], {"transB": 1, "beta": 0.5}),
    ],
)
def test_each_operator_agrees_with_onnxruntime(operator, inputs, attributes):
    rng = np.random.default_rng(1)
    weights = {"row": rng.uniform(1, 2, 6), "square": rng.normal(size=(6, 6)), "two": 2, "tenth": 0.1}
    used = {name: np.float32(value) for name, value in weights.items() if name in inputs}
    model = graph_model([helper.make_node(operator, inputs, ["actions"], **attributes)], used, 6)
    assert_agrees_with_onnxruntime(model, OnnxModule(model), 6, rows=5)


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
