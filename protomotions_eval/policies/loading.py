"""Detects the format of a policy's file, and loads its module and its contract."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torch import nn

from motion_lib.errors import InputError, error_context
from motion_lib.formats.onnx import load_model, metadata, weight_files
from motion_lib.paths import link_chain, user_path
from protomotions_eval.model.contract import Contract
from protomotions_eval.policies import checkpoint, contract_files, export, pipeline
from protomotions_eval.policies.contract_files import OwnContract, SourcedContract, choose_contract
from protomotions_eval.policies.onnx_contract import completed_by_run, contract_from_holosoma, contract_from_metadata
from protomotions_eval.policies.onnx_module import OnnxModule
from protomotions_eval.policies.policy import Policy
from protomotions_eval.policies.rsl_rl import RslActor, actor_tensors
from protomotions_eval.policies.run_params import activation_of_run, params_folder
from protomotions_eval.policies.torchscript import ScriptedModule, is_torchscript


def load_policy_file(path: str | Path, contract: Contract | str | Path | None = None) -> Policy:
    """Opens a checkpoint of ours or of rsl_rl, an ONNX export or TorchScript. `contract` is as for `load_policy`."""
    path = user_path(path)
    weights: list[Path] = []
    module: nn.Module
    with error_context(path):
        _check_is_file(path)
        if path.suffix.lower() == checkpoint.SUFFIX:
            saved = checkpoint.Checkpoint.read(path).policy()
            module = saved.module
            chosen = choose_contract(contract, partial(SourcedContract, saved.contract, saved.contract_source))
        elif is_torchscript(path):
            module, chosen = ScriptedModule(path), choose_contract(contract, partial(_contract_of_run, path))
        elif path.suffix.lower() in (".pt", ".pth", ".ckpt"):
            tensors, chosen = actor_tensors(path), choose_contract(contract, partial(_contract_of_run, path))
            chosen = chosen._replace(contract=_with_activation(chosen.contract, path))
            module = RslActor(tensors, chosen.contract.activation)
        else:
            try:
                module, own_contract = _read_onnx(path)
            except InputError:
                raise
            except (ValueError, LookupError, TypeError) as error:
                raise InputError(f"its graph or its weights are damaged ({error!s:.200}); export it again") from None
            chosen, weights = choose_contract(contract, own_contract), weight_files(path)
        return Policy(module, chosen.contract, path, weights, chosen.source)


def _check_is_file(path: Path) -> None:
    if path.is_dir():
        found = (file for pattern in ("*.safetensors", "*.onnx", "model_*.pt") for file in sorted(path.glob(pattern)))
        raise InputError(f"it is a folder; give a policy's file, such as {next(found, 'policy.onnx')}")
    if re.fullmatch(r"[\w.-]+:\d+", str(path)) and not path.exists():
        raise InputError(f"no such file; for a server, write http://{path}")


def _run_folders(path: Path) -> list[Path]:
    """Lists the folders that may hold the run's files. If the policy is a link, its target's folders come first."""
    folders: dict[Path, Path] = {}
    for name in reversed(link_chain(path.absolute())):
        for folder in (name.parent, name.parent.resolve()):
            # Isaac Lab and Unitree put exports one level below the run's params.
            for run in (folder.parent, folder) if folder.name == "exported" else (folder,):
                folders.setdefault(run.resolve(), run)
    return list(folders.values())


def _from_run(path: Path, read: Callable[[Path], SourcedContract | None]) -> SourcedContract | None:
    """Returns the contract that `read` finds in the policy's run folders, or None. All that it finds must agree.

    The files beside a link may correct those beside its target, or may belong to another run. There is no way to tell
    which, so neither takes precedence.
    """
    found = [(run, it) for run in _run_folders(path) if (it := read(run)) is not None]
    if not found:
        return None
    run, first = found[0]
    for other_run, other in found[1:]:
        if keys := [key for key, value in first.contract if value != getattr(other.contract, key)]:
            raise InputError(
                f"the run's files in {run} and those in {other_run} give it different {', '.join(keys)}; "
                "pass --contract with the folder of the run that trained it"
            )
    is_beside = any(run.resolve() == folder.resolve() for folder in path.absolute().parents[:2])
    return first if is_beside else first._replace(source=f"{first.source} beside the link's target")


def _with_activation(contract: Contract, path: Path) -> Contract:
    trained = next(filter(None, (activation_of_run(params_folder(run)) for run in _run_folders(path))), None)
    if trained and contract.activation and trained.lower() != contract.activation.lower():
        raise InputError(f"its params/agent.yaml has the activation {trained}; set the same in the contract")
    return contract.with_changes(activation=trained or contract.activation)


def _contract_of_run(path: Path) -> SourcedContract:
    if (found := _from_run(path, contract_files.contract_of_run)) is None:
        raise InputError(
            "neither it nor a params/ or deploy.yaml beside it says what it observes; "
            f"pass --contract with a YAML file or one of {', '.join(contract_files.BUILT_IN)}"
        )
    return found


def _contract_of_export(path: Path, described: dict[str, str]) -> SourcedContract:
    exported = contract_from_metadata(described)
    return _from_run(path, partial(completed_by_run, exported.contract)) or exported


def _read_onnx(path: Path) -> tuple[nn.Module, OwnContract]:
    model = load_model(path)
    described = metadata(model)
    if export.METADATA_KEY in described:
        module, contract = export.read_export(model, described[export.METADATA_KEY])
        return module, partial(SourcedContract, contract, "the export's metadata")
    if len(model.graph.input) > 1 and pipeline.TARGETS in (value.name for value in model.graph.output):
        module, found = pipeline.read_pipeline(model, path)
        return module, lambda: found
    module = OnnxModule(model)
    if "observation_names" in described:
        return module, partial(_contract_of_export, path, described)
    if described.keys() >= {"dof_names", "kp", "kd"}:
        return module, partial(contract_from_holosoma, described)
    return module, partial(_contract_of_run, path)
