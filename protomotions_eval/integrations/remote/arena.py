"""The messages of HumanoidArena's protocol, which is JSON and serves one episode of one env at a time."""

import base64
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from protomotions_eval.integrations.remote import ProtocolError
from protomotions_eval.utils.config import explain

RESET, INFER = "/reset", "/infer"
ROBOT_TYPE = "unitree_g1_refpose_v3_1"
IMAGE_SIZE = 480, 640
MAX_VALUES = 2**17  # JSON values in a message. A tracker's state has a few thousand, and a 100-step chunk has 6,600.
MAX_REPLY_BYTES = 128 * MAX_VALUES

_Numbers = Annotated[list[float], Field(min_length=1, fail_fast=True)]
# A reply's actions are read from the first of these keys that it has.
_ACTION_KEYS = ("action_chunk", "latent64_chunk", "encoder_latent_chunk", "action", "latent64", "encoder_latent")


class _Message(BaseModel):
    model_config = ConfigDict(strict=True)

    @classmethod
    def parse(cls, body: bytes) -> Self:
        # A parsed value takes over 100 bytes however short its text is, so the values are counted before parsing.
        # Each value follows one of these characters, and an image's base64 contains none of them.
        if sum(map(body.count, b",[{")) > MAX_VALUES:
            raise ProtocolError(f"a message may hold {MAX_VALUES:,} JSON values; an image goes in data_b64")
        try:
            return cls.model_validate_json(body or b"{}")
        except ValidationError as error:
            raise ProtocolError(explain(error)) from None


class Image(_Message):
    shape: tuple[PositiveInt, PositiveInt, Literal[3]]
    dtype: Literal["uint8"]
    data_b64: str
    """The base64 of the raw RGB bytes, row by row."""

    @classmethod
    def from_pixels(cls, pixels: np.ndarray) -> Self:
        return cls(shape=pixels.shape, dtype="uint8", data_b64=base64.b64encode(pixels.tobytes()).decode())

    def pixels(self) -> torch.Tensor:
        try:
            return torch.tensor(np.frombuffer(base64.b64decode(self.data_b64), np.uint8).reshape(self.shape))
        except ValueError:
            raise ProtocolError(f"data_b64 is not the base64 of {list(self.shape)} raw bytes") from None


class Images(_Message):
    front: Image | None = None


class Observation(_Message):
    images: Images = Images()
    state: _Numbers


class ResetRequest(_Message):
    seed: int | None = None


class ResetReply(_Message):
    ok: Literal[True]


class InferRequest(_Message):
    observation: Observation
    robot_type: str = ROBOT_TYPE
    return_chunk: bool = False
    task: str | None = Field(None, validation_alias=AliasChoices("task", "task_name"))


class InferReply(_Message):
    actions: Annotated[list[_Numbers], Field(min_length=1, fail_fast=True)] | _Numbers = Field(
        validation_alias=AliasChoices(*_ACTION_KEYS)
    )

    def chunk(self) -> torch.Tensor:
        """Returns the actions as [steps, width]."""
        try:
            return torch.atleast_2d(torch.tensor(self.actions, dtype=torch.float32))
        except ValueError:
            raise ProtocolError("its actions differ in length") from None
