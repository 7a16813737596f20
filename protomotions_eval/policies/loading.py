"""From a file to a policy."""

from pathlib import Path

from motion_lib.errors import blamed_on
from motion_lib.formats.onnx import load_model, metadata
from protomotions_eval.policies import checkpoint
from protomotions_eval.policies.onnx_contract import contract_from_metadata
from protomotions_eval.policies.onnx_module import OnnxModule
from protomotions_eval.policies.policy import Policy


def load_policy(path: str | Path) -> Policy:
    """Opens a checkpoint of ours, or an ONNX export whose metadata gives its contract. No code from the file is run."""
    path = Path(path).expanduser()
    with blamed_on(path):
        if path.suffix.lower() == checkpoint.SUFFIX:
            return checkpoint.Checkpoint.read(path).policy(path)
        model = load_model(path)
        contract = contract_from_metadata(metadata(model))
        return Policy(OnnxModule(model), contract, source=path)
