"""Isaac Lab, in a scene built from our model or in one that the user already has."""

from importlib.util import find_spec
from typing import Any

from motion_lib.errors import InputError
from protomotions_eval.sim.simulator import Simulator


def open_simulator(*, physics: str, scene: Any, robot: str, **arguments: Any) -> Simulator:
    """Creates a simulator from the `isaac_` keys of `SimConfig` and the `arguments` of `Simulator`."""
    if scene is not None:
        from protomotions_eval.sim.isaaclab.attached import AttachedSimulator

        return AttachedSimulator(scene=scene, robot=robot, **arguments)
    check_installed(physics)
    if physics == "physx":
        from protomotions_eval.sim.isaaclab.kit import start_kit

        start_kit(arguments["device"])
    from protomotions_eval.sim.isaaclab.standalone import StandaloneSimulator  # It imports USD, so it must follow Kit.

    return StandaloneSimulator(physics=physics, **arguments)


def check_installed(physics: str) -> None:
    """Raises `InputError` unless the packages for a standalone scene are installed. It imports none of them."""
    _require("isaaclab", "isaaclab", "mujoco_usd_converter")
    if physics == "physx":
        _require("isaacsim", "isaacsim")


def _require(extra: str, *modules: str) -> None:
    for module in modules:
        if find_spec(module) is None:
            raise InputError(
                f"{module} is not installed; in Python 3.12, run pip install -e '.[{extra}]' in the checkout "
                "(docs/isaac-lab.md says which parts come under NVIDIA's licence)"
            )
