"""From a file to a policy."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from torch import nn

from motion_lib.errors import InputError, blamed_on
from motion_lib.formats.onnx import load_model, metadata
from motion_lib.paths import user_path
from protomotions_eval.policies import checkpoint, export, pipeline
from protomotions_eval.policies.contract import Contract
from protomotions_eval.policies.contract_files import BUILT_IN, contract_of_run, load_contract
from protomotions_eval.policies.onnx_contract import contract_from_metadata, holosoma_settings
from protomotions_eval.policies.onnx_module import OnnxModule
from protomotions_eval.policies.policy import Policy
from protomotions_eval.policies.rsl_rl import RslActor, actor_tensors
from protomotions_eval.policies.run_params import activation_of_run, with_run_settings
from protomotions_eval.policies.torchscript import ScriptedModule, is_torchscript

# A policy's own contract is read only if it is needed, so that a user's can stand in for one that would be refused.
_OwnContract = Callable[[], Contract]


def load_policy(path: str | Path, contract: Contract | str | Path | None = None) -> Policy:
    """Opens a checkpoint of ours or of rsl_rl, an ONNX export, TorchScript, or the URL of a served tracker.

    Args:
        contract: A `Contract`, or what `load_contract` opens. None: what the file or its run's folder says.
    """
    if is_url(path):
        from protomotions_eval.remote.tracker import RemoteTracker

        served = RemoteTracker(str(path))
        served.contract = _choose(contract, lambda: served.contract)
        return served
    path = user_path(path)
    # Isaac Lab and Unitree put exports one level below the run's params.
    run = path.absolute().parents[1] if path.absolute().parent.name == "exported" else path.parent
    of_run = partial(_contract_of_run, run)
    with blamed_on(path):
        _check_is_file(path)
        if path.suffix.lower() == checkpoint.SUFFIX:
            policy = checkpoint.Checkpoint.read(path).policy()
            return Policy(policy.module, _choose(contract, lambda: policy.contract), path)
        if is_torchscript(path):
            return Policy(ScriptedModule(path), _choose(contract, of_run), path)
        if path.suffix.lower() in (".pt", ".pth", ".ckpt"):
            tensors, chosen = actor_tensors(path), _with_activation(_choose(contract, of_run), run)
            return Policy(RslActor(tensors, chosen.activation), chosen, path)
        try:
            module, own = _read_onnx(path, run)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"its graph or its weights are damaged ({error!s:.200}); export it again") from None
        return Policy(module, _choose(contract, own), path, _weight_files(path))


def is_url(source: str | Path) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def _check_is_file(path: Path) -> None:
    if path.is_dir():
        found = (file for pattern in ("*.safetensors", "*.onnx", "model_*.pt") for file in sorted(path.glob(pattern)))
        raise InputError(f"it is a folder; give a policy's file, such as {next(found, 'policy.onnx')}")
    if re.fullmatch(r"[\w.-]+:\d+", str(path)) and not path.exists():
        raise InputError(f"no such file; for a server, write http://{path}")


def _choose(given: Contract | str | Path | None, own: _OwnContract) -> Contract:
    if given is None:
        return own()
    return given if isinstance(given, Contract) else load_contract(given, own)


def _with_activation(contract: Contract, run: Path) -> Contract:
    trained = activation_of_run(run / "params")
    if trained and contract.activation and trained.lower() != contract.activation.lower():
        raise InputError(f"its params/agent.yaml has the activation {trained}; set the same in the contract")
    return contract.with_changes(activation=trained or contract.activation)


def _contract_of_run(run: Path) -> Contract:
    if (contract := contract_of_run(run)) is None:
        raise InputError(
            "neither it nor a params/ or deploy.yaml beside it says what it observes; "
            f"pass --contract with a YAML file or one of {', '.join(BUILT_IN)}"
        )
    return contract


def _read_onnx(path: Path, run: Path) -> tuple[nn.Module, _OwnContract]:
    model = load_model(path)
    described = metadata(model)
    if export.METADATA_KEY in described:
        module, contract = export.read_export(model, described[export.METADATA_KEY])
        return module, lambda: contract
    if len(model.graph.input) > 1 and pipeline.TARGETS in (value.name for value in model.graph.output):
        module, contract = pipeline.read_pipeline(model, path.with_suffix(".yaml"))
        return module, lambda: contract
    module = OnnxModule(model)
    if "observation_names" in described:
        return module, lambda: with_run_settings(contract_from_metadata(described), run / "params")
    if described.keys() >= {"dof_names", "kp", "kd"}:
        return module, lambda: load_contract("holosoma").with_changes(**holosoma_settings(described))
    return module, partial(_contract_of_run, run)


def _weight_files(path: Path) -> list[Path]:
    weights = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
    return sorted({path.parent / ExternalDataInfo(tensor).location for tensor in weights if uses_external_data(tensor)})
