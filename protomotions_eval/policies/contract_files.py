"""Loads contracts by name, from a YAML file, or from a training run's folder."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from motion_lib.errors import InputError, error_context
from motion_lib.paths import link_chain, user_path
from protomotions_eval.model.contract import Contract
from protomotions_eval.policies.foreign_yaml import read_settings
from protomotions_eval.policies.policy import IN_PYTHON
from protomotions_eval.policies.run_params import contract_from_deploy, contract_from_params, with_run_settings

BUILT_IN = {file.stem: file for file in sorted(Path(__file__).with_name("contracts").glob("*.yaml"))}
# deploy.yaml is preferred because it states the joint order, which env.yaml leaves to the simulator.
_RUN_FILES = ("deploy.yaml", "params/deploy.yaml", "env.yaml", "params/env.yaml")

_FIX = (
    "keep the run's params/env.yaml beside the policy, or pass --contract with a YAML file that sets stiffness and "
    "damping (null takes the robot's)"
)


class SourcedContract(NamedTuple):
    contract: Contract
    source: str
    """Where the contract came from, as in `Policy.contract_source`."""
    has_exported_gains: bool = False
    """Whether another project's exporter wrote the gains. Such gains are checked; a user's gains are not."""


# A policy's own contract is read lazily, so that a user's contract can replace one that would be refused.
OwnContract = Callable[[], SourcedContract]


def load_contract(source: str | Path, own: Callable[[], Contract] | None = None) -> Contract:
    """Loads a contract from a built-in name, a contract file, a run's folder, or its `env.yaml` or `deploy.yaml`.

    Args:
        own: Returns the policy's own contract. A file with neither `observations` nor `extends` amends that one.
    """
    found = _read(source, None if own is None else lambda: SourcedContract(own(), IN_PYTHON))
    return _check_gains(found).contract


def choose_contract(given: Contract | str | Path | None, own: OwnContract) -> SourcedContract:
    """Returns the contract that the user gave, which may amend the policy's own, or else the policy's own."""
    if isinstance(given, Contract):
        return SourcedContract(given, IN_PYTHON)
    return _check_gains(own() if given is None else _read(given, own))


def contract_of_run(folder: Path) -> SourcedContract | None:
    """Returns the contract in a run's folder, or None if the folder has none of a run's files."""
    name = next((name for name in _RUN_FILES if (folder / name).is_file()), None)
    return None if name is None else _read(folder / name)._replace(source=f"the run's {name}")


def _read(source: str | Path, own: OwnContract | None = None) -> SourcedContract:
    file = BUILT_IN.get(str(source), user_path(source))
    if file.is_dir():
        if (found := contract_of_run(file)) is None:
            raise InputError(f"{file}: it holds none of {', '.join(_RUN_FILES)}; give a run's folder")
        return found._replace(source=f"{found.source} in {file.resolve().name}")
    if not file.is_file():
        raise InputError(f"{source}: no such contract; give a YAML file or one of {', '.join(BUILT_IN)}")
    name = f"the built-in contract {source}" if str(source) in BUILT_IN else f"the file {file.name}"
    with error_context(file):
        settings = read_settings(file)
    if "scene" in settings:
        return SourcedContract(contract_from_params(file, _params_of(file)), name)
    if "joint_ids_map" in settings:
        with error_context(file):
            contract = contract_from_deploy(settings)
        contract = with_run_settings(contract, _params_of(file)).with_changes(control_fps=contract.control_fps)
        return SourcedContract(contract, name, has_exported_gains=True)
    with error_context(file):
        settings = {str(key): value for key, value in settings.items()}
        if "extends" in settings:
            if (base := str(settings.pop("extends"))) not in BUILT_IN:
                raise InputError(f"it extends {base!r}, which is unknown; choose from {', '.join(BUILT_IN)}")
            return SourcedContract(load_contract(base).with_changes(**settings), name)
        if "observations" in settings or own is None:
            return SourcedContract(Contract.load(overrides=settings), name)
        contract, origin, has_exported_gains = own()
        has_exported_gains &= not settings.keys() >= {"stiffness", "damping"}
        return SourcedContract(contract.with_changes(**settings), f"{origin}, amended by {name}", has_exported_gains)


def _params_of(file: Path) -> Path:
    """Finds the folder of the `agent.yaml` that belongs to an `env.yaml` or `deploy.yaml`, which may be a link."""
    folders = (folder for name in link_chain(file) for folder in (name.parent, name.parent / "params"))
    return next((folder for folder in folders if (folder / "agent.yaml").is_file()), file.parent)


def _check_gains(found: SourcedContract) -> SourcedContract:
    """Returns `found`, or raises if its exported gains are placeholders or are in the wrong order."""
    contract, source, has_exported_gains = found
    if not has_exported_gains or not isinstance(names := contract.joint_names, tuple):
        return found
    stiffness, damping = (_by_joint(gain, names) for gain in (contract.stiffness, contract.damping))
    # Where the trainer computes the torques itself, exporters list the gains of the simulator's plain motors:
    # 1 and -0 in mjlab, and 0 and 0 in Isaac Lab.
    if motors := [name for name in names if stiffness.get(name) in (0, 1) and damping.get(name) == 0]:
        raise InputError(
            f"the gains in {source} are placeholders: {len(motors)} joints have a stiffness of "
            f"{stiffness[motors[0]]:g} and no damping, which exporters write for explicit actuators; {_FIX}"
        )
    for setting, values in (("stiffness", stiffness), ("damping", damping)):
        if pair := _misplaced_pair(values):
            sides = " and ".join(f"{name} has {values[name]:g}" for name in pair)
            raise InputError(
                f"the {setting} in {source} is not in the order of the joints: {sides}. Some releases of mjlab "
                f"listed the gains in the order of the actuators; {_FIX}"
            )
    return found


def _by_joint(gain: object, names: tuple[str, ...]) -> dict[str, float]:
    """Maps joint names to gains. The result is empty unless `gain` is one number or has one for each joint."""
    values = (gain,) * len(names) if isinstance(gain, float) else gain
    return dict(zip(names, values, strict=True)) if isinstance(values, tuple) and len(values) == len(names) else {}


def _misplaced_pair(values: dict[str, float]) -> tuple[str, str] | None:
    """Returns a left and a right joint that show a symmetric robot's gains to be permuted, or None.

    In a permuted list, all values but those of the central joints occur in pairs, and yet many mirrored joints differ.
    Randomised gains do not occur in pairs, and one deliberately weakened limb changes too few joints.
    """
    mirrored = ((name, name.replace("left", "right").replace("Left", "Right")) for name in values)
    pairs = [(left, right) for left, right in mirrored if right != left and right in values]
    unequal = [(left, right) for left, right in pairs if values[left] != values[right]]
    unpaired_values = sum(count % 2 for count in Counter(values.values()).values())
    if unpaired_values > len(values) - 2 * len(pairs) or len(unequal) <= len(pairs) / 4:
        return None
    return max(unequal, key=lambda pair: abs(values[pair[0]] - values[pair[1]]))
