"""Exports our checkpoints as ONNX files that carry their contract, and reads those files."""

import io
import json
import warnings
from pathlib import Path

import onnx
import torch
from pydantic import NonNegativeInt
from torch import nn

from motion_lib.errors import InputError, error_context
from motion_lib.paths import user_path
from protomotions_eval.model.contract import Contract
from protomotions_eval.policies.checkpoint import SUFFIX, Checkpoint
from protomotions_eval.policies.foreign_yaml import known_layout
from protomotions_eval.policies.onnx_module import OnnxModule
from protomotions_eval.policies.policy import ContextModule
from protomotions_eval.utils.config import Config
from protomotions_eval.utils.files import write_atomically
from protomotions_eval.utils.ownership import refuse_foreign

METADATA_KEY = "protomotions-eval/policy"
_INPUTS, _OUTPUTS = ("obs", "context"), ("actions", "next_context")


class _Metadata(Config):
    contract: Contract
    context_size: NonNegativeInt
    noise_size: NonNegativeInt
    """An episode's first context is this many standard normal numbers, then zeros."""


def export_policy(checkpoint: str | Path, out: str | Path) -> None:
    """Exports a checkpoint that `train` wrote as an ONNX file with its contract in the metadata.

    The graph maps `obs` to `actions` for any batch size. A recurrent one also maps `context` to `next_context`.
    """
    checkpoint, out = user_path(checkpoint), user_path(out)
    if checkpoint.suffix.lower() != SUFFIX:
        raise InputError(f"{checkpoint}: expected a {SUFFIX} file that `train` wrote")
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise InputError(f"{out}: expected the name of a file that ends in .onnx")
    refuse_foreign(out, lambda path: METADATA_KEY.encode() in path.read_bytes())
    with error_context(checkpoint):
        saved = Checkpoint.read(checkpoint)
        policy = saved.policy()

    example = tuple(torch.zeros(1, width) for width in (saved.header.observation_size, policy.context_size) if width)
    inputs, outputs = _INPUTS[: len(example)], _OUTPUTS[: len(example)]
    graph = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # torch warns in favour of an exporter that needs onnxscript.
        torch.onnx.export(
            policy.module,
            example,
            graph,  # type: ignore[arg-type]
            input_names=inputs,
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in inputs + outputs},
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load_from_string(graph.getvalue())
    described = _Metadata(contract=policy.contract, context_size=policy.context_size, noise_size=policy.noise_size)
    onnx.helper.set_model_props(model, {METADATA_KEY: described.model_dump_json()})
    write_atomically(out.parent, {out.name: model.SerializeToString()})


def read_export(model: onnx.ModelProto, metadata: str) -> tuple[nn.Module, Contract]:
    with known_layout("an export of ours"):
        described = _Metadata.load(overrides=json.loads(metadata))
        module = _RecurrentExport(model, described) if described.context_size else OnnxModule(model)
    return module, described.contract


class _RecurrentExport(ContextModule):
    def __init__(self, model: onnx.ModelProto, described: _Metadata) -> None:
        super().__init__()
        self.graph = OnnxModule(model, _INPUTS, _OUTPUTS)
        self.context_size, self.noise_size = described.context_size, described.noise_size

    def forward(self, observation: torch.Tensor, context: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self.graph(torch.cat([observation, context], dim=1))
        return outputs[:, : -self.context_size], outputs[:, -self.context_size :]
