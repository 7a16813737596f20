"""The contract in the `deploy.yaml` of unitree_rl_lab and unitree_rl_mjlab."""

from typing import Any

import numpy as np

from protomotions_eval.policies.contract import Contract
from protomotions_eval.policies.foreign_yaml import OUT_OF_REACH, known_layout, refuse_if, refuse_others
from protomotions_eval.policies.run_params import observation_term
from protomotions_eval.robot.robot import g1

_ROUNDING = 0.005  # rad. The files hold two or three digits.


def contract_from_deploy(deploy: dict[str, Any]) -> Contract:
    """`joint_ids_map` gives each of the policy's joints its G1 motor. The gains alone are in the motors' order."""
    with known_layout("Unitree's deploy.yaml"):
        motors, action = deploy["joint_ids_map"], deploy["actions"]["JointPositionAction"]
        refuse_if(len(deploy["actions"]) > 1, "a second action term")
        refuse_others(action, {"joint_names", "actuator_names", "scale", "offset", "clip"}, "the action")
        refuse_if(np.abs(action.get("clip") or np.inf).min() < OUT_OF_REACH, "clip of the action")
        offset = np.subtract(action["offset"], deploy["default_joint_pos"])
        refuse_if(np.abs(offset).max() > _ROUNDING, "an action offset other than default_joint_pos")
        terms = {name: term for name, term in deploy["observations"].items() if term}
        settings = {
            "observations": [observation_term(name, term) for name, term in terms.items()],
            "joint_names": [g1().joint_names[motor] for motor in motors],
            "default_joint_pos": deploy["default_joint_pos"],
            "action_scale": action["scale"],
            "stiffness": [deploy["stiffness"][motor] for motor in motors],
            "damping": [deploy["damping"][motor] for motor in motors],
            "control_fps": round(1 / deploy["step_dt"], 6),
        }
    return Contract.load(overrides=settings)
