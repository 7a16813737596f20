"""A decoder of `latent64` actions in SONIC's layout, as a tracker."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from motion_lib.errors import InputError, error_context
from motion_lib.formats.onnx import load_model, metadata
from motion_lib.paths import user_path
from protomotions_eval.model.contract import Contract, Term
from protomotions_eval.model.robot import Robot
from protomotions_eval.policies.contract_files import load_contract
from protomotions_eval.policies.loading import load_policy_file
from protomotions_eval.policies.onnx_module import input_shapes
from protomotions_eval.policies.policy import Policy
from protomotions_eval.tasks.protocol import LATENT_SIZE

_HISTORY = 10
_OBSERVATIONS = (
    *(
        Term(name=name, history=_HISTORY, history_start="zeros")
        for name in ("base_ang_vel", "joint_pos", "joint_vel", "actions")
    ),
    Term(name="projected_gravity", history=_HISTORY),
)
# Maps the metadata of LeRobot's export, whose lists are in MuJoCo's joint order, to a contract's keys.
_SETTINGS = {"default_angles": "default_joint_pos", "action_scale": "action_scale", "kp": "stiffness", "kd": "damping"}


class _TokenFirst(nn.Module):
    """Feeds a decoder the token and then the observation. The token arrives as the policy's context."""

    context_size, noise_size = LATENT_SIZE, 0

    def __init__(self, decoder: nn.Module, joints: int) -> None:
        super().__init__()
        self.decoder, self._joints = decoder, joints

    def initial_context(self, noise: torch.Tensor) -> torch.Tensor:
        return noise.new_zeros(len(noise), LATENT_SIZE)

    def forward(self, observation: torch.Tensor, token: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.decoder(torch.cat([token, observation], dim=1))[:, : self._joints], token


def load_decoder(path: Path, contract: Path | None, robot: Robot) -> Policy:
    """Opens a decoder. Pose, scales and gains come from its metadata, which a partial contract file can amend."""
    path = user_path(path)
    with error_context(path):
        model, joints = load_model(path), len(robot.joint_names)
        shapes, size = list(input_shapes(model).values()), LATENT_SIZE + _HISTORY * (6 + 3 * joints)
        if shapes != [[size]]:
            raise InputError(f"its inputs have the shapes {shapes}; give SONIC's decoder, whose one input is [{size}]")
        settings = _settings(metadata(model), robot)
        own = Contract.load(overrides={"observations": _OBSERVATIONS, "joint_names": "isaac"} | settings)
        chosen = own if contract is None else load_contract(contract, lambda: own)
        if contract is None and (missing := [key for key, name in _SETTINGS.items() if name not in settings]):
            raise InputError(
                f"its metadata has no {', '.join(missing)}; "
                f"pass --contract with a YAML file that gives {', '.join(_SETTINGS[key] for key in missing)}"
            )
    decoder = load_policy_file(path, chosen)
    decoder.contract_source = "the decoder's metadata" if contract is None else f"the file {Path(contract).name}"
    decoder.module, decoder.context_size = _TokenFirst(decoder.module, joints), LATENT_SIZE
    return decoder


def _settings(described: dict[str, str], robot: Robot) -> dict[str, Any]:
    settings = {}
    for key in described.keys() & _SETTINGS.keys():
        try:
            values = dict(zip(robot.joint_names, np.array(json.loads(described[key]), float).tolist(), strict=True))
        except (ValueError, TypeError):
            raise InputError(
                f"its {key} is not a JSON list of {len(robot.joint_names)} numbers; export it again"
            ) from None
        settings[_SETTINGS[key]] = values
    return settings
