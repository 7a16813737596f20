"""Our checkpoints: one safetensors file, whose JSON header holds all that is needed to score it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch
import torch
from pydantic import PositiveInt

from motion_lib.errors import InputError
from protomotions_eval.config import Config
from protomotions_eval.policies.contract import Contract
from protomotions_eval.policies.networks import NetworkConfig, make_tracker
from protomotions_eval.policies.policy import Policy
from protomotions_eval.runtime.state import State, section

SUFFIX = ".safetensors"
FORMAT_VERSION = 2
SHIPPED_TRACKER = Path(__file__).with_name("tracker" + SUFFIX)
_HEADER_KEY = "protomotions-eval/checkpoint"


class Header(Config):
    format_version: int = FORMAT_VERSION
    contract: Contract
    network: NetworkConfig
    observation_size: PositiveInt
    joints: PositiveInt
    trainer: dict[str, Any]
    """The trainer's counters and settings. Scoring reads none of it."""


@dataclass(frozen=True)
class Checkpoint:
    header: Header
    tensors: State
    """The tracker's are under `model.policy.module.`; the rest are the trainer's."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with safetensors.safe_open(path, "pt") as file:
                settings = json.loads((file.metadata() or {}).get(_HEADER_KEY, "{}"))
                if "format_version" not in settings:
                    raise InputError("it is not a checkpoint of ours; give one that `train` wrote")
                if settings["format_version"] not in range(1, FORMAT_VERSION + 1):
                    raise InputError(f"its format is version {settings['format_version']}; upgrade protomotions-eval")
                return cls(Header.load(overrides=settings), {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        except (safetensors.SafetensorError, json.JSONDecodeError) as error:
            if path.suffix.lower() != SUFFIX:
                raise InputError(f"expected a {SUFFIX} file that `train` wrote") from None
            raise InputError(f"it is damaged ({error}); copy it again") from None

    def to_bytes(self) -> bytes:
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in self.tensors.items()}
        return safetensors.torch.save(tensors, {_HEADER_KEY: self.header.model_dump_json()})

    def policy(self) -> Policy:
        # On the meta device, so that sizes in a header allocate nothing and no random number is drawn.
        with torch.device("meta"):
            tracker = make_tracker(self.header.network, self.header.observation_size, self.header.joints)
        try:
            tracker.load_state_dict(section(self.tensors, "model.policy.module"), assign=True)
        except RuntimeError:
            raise InputError("its weights do not match its header; copy it again") from None
        return Policy(tracker, self.header.contract, contract_source="the checkpoint")
