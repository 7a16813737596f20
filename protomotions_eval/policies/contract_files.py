"""Contracts by name, from a YAML file, or from a training run's folder."""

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
# deploy.yaml goes first: it states the joint order, which env.yaml leaves to the simulator.
_RUN_FILES = ("deploy.yaml", "params/deploy.yaml", "env.yaml", "params/env.yaml")

_FIX = (
    "keep the run's params/env.yaml beside the policy, or pass --contract with a YAML file that sets stiffness and "
    "damping (null takes the robot's)"
)


class SourcedContract(NamedTuple):
    contract: Contract
    source: str
    """Where it came from, as `Policy.contract_source` says it."""
    has_exported_gains: bool = False
    """Whether another project's exporter listed the gains. Those are checked, and a user's are taken as they are."""


# A policy's own contract is read only if it is needed, so that a user's can stand in for one that would be refused.
OwnContract = Callable[[], SourcedContract]


def load_contract(source: str | Path, own: Callable[[], Contract] | None = None) -> Contract:
    """Opens a built-in contract's name, a contract file, a run's folder, or its `env.yaml` or `deploy.yaml`.

    Args:
        own: Gives the contract that a file with neither `observations` nor `extends` amends.
    """
    return _checked(_read(source, None if own is None else lambda: SourcedContract(own(), IN_PYTHON))).contract


def choose_contract(given: Contract | str | Path | None, own: OwnContract) -> SourcedContract:
    """The contract that the user gave, which may amend the policy's own, or else the policy's own."""
    if isinstance(given, Contract):
        return SourcedContract(given, IN_PYTHON)
    return _checked(own() if given is None else _read(given, own))


def contract_of_run(folder: Path) -> SourcedContract | None:
    """None if the folder holds none of a run's files."""
    name = next((name for name in _RUN_FILES if (folder / name).is_file()), None)
    return None if name is None else _read(folder / name)._replace(source=f"the run's {name}")


def _checked(found: SourcedContract) -> SourcedContract:
    if found.has_exported_gains:
        check_gains(found.contract, found.source)
    return found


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
    """The folder with the `agent.yaml` that belongs to a run's `env.yaml` or `deploy.yaml`, which may be a link."""
    folders = (folder for name in link_chain(file) for folder in (name.parent, name.parent / "params"))
    return next((folder for folder in folders if (folder / "agent.yaml").is_file()), file.parent)


def check_gains(contract: Contract, source: str) -> None:
    """Refuses gains that no tracker was trained with. `source` says where they were read."""
    names = contract.joint_names
    if not isinstance(names, tuple):
        return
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


def _by_joint(gain: object, names: tuple[str, ...]) -> dict[str, float]:
    """Empty unless the gain is one number, or a list with one for each joint."""
    values = (gain,) * len(names) if isinstance(gain, float) else gain
    return dict(zip(names, values, strict=True)) if isinstance(values, tuple) and len(values) == len(names) else {}


def _misplaced_pair(values: dict[str, float]) -> tuple[str, str] | None:
    """A left and a right joint that show the list to be a symmetric robot's in another order, or None.

    The values of such a list pair up, apart from those of the joints in the middle, and yet many mirrored joints
    differ. Randomised gains do not pair up, and one limb that was weakened on purpose changes too few joints.
    """
    mirrored = ((name, name.replace("left", "right").replace("Left", "Right")) for name in values)
    pairs = [(left, right) for left, right in mirrored if right != left and right in values]
    unequal = [(left, right) for left, right in pairs if values[left] != values[right]]
    unpaired_values = sum(count % 2 for count in Counter(values.values()).values())
    if unpaired_values > len(values) - 2 * len(pairs) or len(unequal) <= len(pairs) / 4:
        return None
    return max(unequal, key=lambda pair: abs(values[pair[0]] - values[pair[1]]))
