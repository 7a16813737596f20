"""Contracts by name, from a YAML file, or from a training run's folder."""

from collections.abc import Callable
from pathlib import Path

from motion_lib.errors import InputError, blamed_on
from motion_lib.paths import user_path
from protomotions_eval.policies.contract import Contract
from protomotions_eval.policies.deploy_yaml import contract_from_deploy
from protomotions_eval.policies.foreign_yaml import read_settings
from protomotions_eval.policies.run_params import contract_from_params, with_run_settings

BUILT_IN = {file.stem: file for file in sorted(Path(__file__).with_name("contracts").glob("*.yaml"))}
# deploy.yaml goes first: it states the joint order, which env.yaml leaves to the simulator.
_RUN_FILES = ("deploy.yaml", "params/deploy.yaml", "env.yaml", "params/env.yaml")


def load_contract(source: str | Path, own: Callable[[], Contract] | None = None) -> Contract:
    """Opens a built-in contract's name, a contract file, a run's folder, or its `env.yaml` or `deploy.yaml`.

    Args:
        own: Gives the contract that a file with neither `observations` nor `extends` amends.
    """
    file = BUILT_IN.get(str(source), user_path(source))
    if file.is_dir():
        if (contract := contract_of_run(file)) is None:
            raise InputError(f"{file}: it holds none of {', '.join(_RUN_FILES)}; give a run's folder")
        return contract
    if not file.is_file():
        raise InputError(f"{source}: no such contract; give a YAML file or one of {', '.join(BUILT_IN)}")
    with blamed_on(file):
        settings = read_settings(file)
    if "scene" in settings:
        return contract_from_params(file)
    if "joint_ids_map" in settings:
        with blamed_on(file):
            contract = contract_from_deploy(settings)
        return with_run_settings(contract, file.parent).with_changes(control_fps=contract.control_fps)
    with blamed_on(file):
        settings = {str(key): value for key, value in settings.items()}
        if "extends" in settings:
            if (name := str(settings.pop("extends"))) not in BUILT_IN:
                raise InputError(f"it extends {name!r}, which is unknown; choose from {', '.join(BUILT_IN)}")
            return load_contract(name).with_changes(**settings)
        if "observations" not in settings and own is not None:
            return own().with_changes(**settings)
        return Contract.load(overrides=settings)


def contract_of_run(folder: Path) -> Contract | None:
    file = next((folder / name for name in _RUN_FILES if (folder / name).is_file()), None)
    return None if file is None else load_contract(file)
