"""Reads ProtoMotions' exported pipeline, which is an ONNX graph with named inputs and a YAML file beside it."""

from pathlib import Path
from typing import Any

import onnx
import torch
from torch import nn

from motion_lib.errors import InputError, error_context
from motion_lib.paths import link_chain
from protomotions_eval.model.contract import Contract
from protomotions_eval.policies.contract_files import SourcedContract
from protomotions_eval.policies.foreign_yaml import known_layout, read_settings, refuse_if
from protomotions_eval.policies.onnx_module import OnnxModule, input_shapes
from protomotions_eval.policies.policy import ContextModule

TARGETS = "joint_pos_targets"
# The contract has no default pose and a scale of one, so `joint_pos` is absolute and an action is a servo's target.
_TERMS = {
    "current_anchor_rot": "anchor_quat",
    "current_dof_pos": "joint_pos",
    "current_dof_vel": "joint_vel",
    "current_root_local_ang_vel": "base_ang_vel",
    "historical_processed_actions": "actions",
    "mimic_future_anchor_rot": "ref_anchor_quat",
    "mimic_future_dof_pos": "ref_joint_pos",
    "mimic_future_dof_vel": "ref_joint_vel",
}


def read_pipeline(model: onnx.ModelProto, path: Path) -> tuple[nn.Module, SourcedContract]:
    """Returns the module and its contract. If `path` is a link, the YAML may be beside the link or its target."""
    sidecars = [name.with_suffix(".yaml") for name in link_chain(path)]
    if not (found := [file for file in sidecars if file.is_file()]):
        raise InputError(f"ProtoMotions' pipeline needs its {sidecars[0].name}; put it beside the graph")
    sidecar = found[-1]
    if other := next((file for file in found if file.read_bytes() != sidecar.read_bytes()), None):
        raise InputError(f"{other} and {sidecar} both describe it, and they differ; remove the wrong one")
    shapes = input_shapes(model)
    with error_context(sidecar), known_layout("the YAML of ProtoMotions' pipeline"):
        settings = read_settings(sidecar)
        control, frames = settings["control"], settings["motion"]["future_step_indices"]
        refuse_if(control.get("pd_target_max_accel") is not None, "pd_target_max_accel")
        weight = control.get("action_ema_alpha")
        if weight is not None and not 0 < weight <= 1:
            raise InputError("action_ema_alpha must be above 0 and at most 1")
        # The exporter can add a suffix to an input's name; its key, such as current.dof_pos, stays.
        keys = {entry["name"]: entry["key"].replace(".", "_") for entry in settings["policy_inputs"]}
        keys |= {name: name for name in _TERMS}
        fields = {
            "observations": [term for name, shape in shapes.items() for term in _terms(keys[name], shape, frames)],
            "joint_names": settings["joint_names"],
            "stiffness": control["stiffness"],
            "damping": control["damping"],
            "anchor": settings["robot"]["anchor_body_name"],
            "control_fps": round(1 / settings["timing"]["control_dt"], 6),
        }
        contract = Contract.load(overrides=fields)
    module: nn.Module = OnnxModule(model, list(shapes), [TARGETS])
    if weight not in (None, 1):
        module = _Smoothed(module, weight, len(settings["joint_names"]))
    return module, SourcedContract(contract, f"the pipeline's {sidecar.name}", has_exported_gains=True)


def _terms(key: str, shape: list[int], frames: list[int]) -> list[dict[str, Any]]:
    if key not in _TERMS:
        raise InputError(f"the input {key} is unknown; known inputs are {', '.join(_TERMS)}")
    if key.startswith("mimic_future"):
        return [{"name": _TERMS[key], "lookahead": frame} for frame in frames]
    refuse_if(key.startswith("historical") and len(shape) > 1 and shape[0] > 1, "a history of several actions")
    return [{"name": _TERMS[key]}]


class _Smoothed(ContextModule):
    """Smooths the targets with a moving average. Its context is the last target and a flag that one exists."""

    def __init__(self, module: nn.Module, weight: float, joints: int) -> None:
        super().__init__()
        self.module, self.weight, self.context_size = module, weight, joints + 1

    def forward(self, observation: torch.Tensor, context: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        target = self.module(observation).lerp(context[:, :-1], (1 - self.weight) * context[:, -1:])
        return target, nn.functional.pad(target, (0, 1), value=1.0)
