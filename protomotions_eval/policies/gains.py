"""Gains that an exporter listed, checked for the mistakes that exporters are known to make."""

from collections import Counter

from motion_lib.errors import InputError
from protomotions_eval.policies.contract import Contract

_FIX = (
    "keep the run's params/env.yaml beside the policy, or pass --contract with a YAML file that sets stiffness and "
    "damping (null takes the robot's)"
)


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
