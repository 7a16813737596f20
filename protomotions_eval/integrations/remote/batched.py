"""Our batched protocol: each request and reply is a safetensors file of tensors with a row for each env."""

import math
import os
import re
from collections.abc import Mapping
from typing import Annotated, Literal

import safetensors.torch
import torch
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, TypeAdapter

from motion_lib.errors import InputError
from protomotions_eval.integrations.remote import ProtocolError
from protomotions_eval.model.contract import Contract
from protomotions_eval.tasks.policy import STATE_SIZE

DESCRIBE, ACT, INITIAL_CONTEXT, RESET, PREDICT = (
    f"/v1/{name}" for name in ("describe", "act", "initial-context", "reset", "predict")
)
TOKEN_VARIABLE = "PROTOMOTIONS_EVAL_TOKEN"
SESSION_HEADER = "x-session"  # A random id that separates one client's slots from another's.
DIGEST_HEADER = "x-policy-digest"  # The policy that the client expects. A server with another refuses the request.
MAX_ROWS = 2**16
HEADER_BYTES = 2**12  # An upper bound on what safetensors adds to the tensors of our client's requests.
MAX_DESCRIPTION_BYTES = 2**18  # The longest contracts take a few thousand bytes.
_MAX_HEADER_BYTES = 2**16  # This is above HEADER_BYTES because other clients may add metadata.
_MAX_CHUNKS_BYTES = 2**29

Tensors = dict[str, torch.Tensor]
Layout = Mapping[str, tuple[torch.dtype, tuple[int | str, ...]]]
"""The dtype and shape of each tensor. A named size may be any positive number, but the same one in every tensor."""

RESET_LAYOUT: Layout = {"slots": (torch.int64, ("rows",)), "seeds": (torch.int64, ("rows",))}


class _Description(BaseModel):
    digest: str = Field(pattern=r"^\w*$")
    max_request_bytes: PositiveInt


class TrackerDescription(_Description):
    kind: Literal["tracker"] = "tracker"
    contract: Contract
    observation_size: PositiveInt
    action_size: PositiveInt
    context_size: NonNegativeInt
    noise_size: NonNegativeInt


class CameraDescription(_Description):
    """The attributes of a served `ChunkPolicy`."""

    kind: Literal["camera"] = "camera"
    image_size: tuple[PositiveInt, PositiveInt] | None
    max_envs: PositiveInt
    repeatable: bool


DESCRIPTION: TypeAdapter[TrackerDescription | CameraDescription] = TypeAdapter(
    Annotated[TrackerDescription | CameraDescription, Field(discriminator="kind")]
)


def read_token() -> str:
    """Returns the bearer token from the environment, or the empty string if none is set."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise InputError(f"{TOKEN_VARIABLE} may hold only ASCII letters, digits and punctuation")
    return token


def float_rows(rows: int | str = "rows", **widths: int) -> Layout:
    return {name: (torch.float32, (rows, width)) for name, width in widths.items()}


def predict_layout(image_size: tuple[int, int] | None) -> Layout:
    return {
        "slots": (torch.int64, ("rows",)),
        "images": (torch.uint8, ("rows", *(image_size or ("height", "width")), 3)),
        "instruction": (torch.uint8, ("bytes",)),
        **float_rows(state=STATE_SIZE),
    }


def max_bytes(layout: Layout) -> int:
    """Returns the largest size of a reply with this layout. Only a camera policy's chunks have named sizes."""
    if any(isinstance(size, str) for _, shape in layout.values() for size in shape):
        return _MAX_CHUNKS_BYTES
    return 8 + _MAX_HEADER_BYTES + sum(dtype.itemsize * math.prod(map(int, shape)) for dtype, shape in layout.values())


def text_tensor(text: str) -> torch.Tensor:
    """Encodes text as UTF-8 with a closing zero byte, so that the tensor is never empty."""
    return torch.frombuffer(bytearray(text.encode(errors="replace") + b"\0"), dtype=torch.uint8)


def tensor_text(tensor: torch.Tensor) -> str:
    return tensor.numpy().tobytes().removesuffix(b"\0").decode(errors="replace")


def encode(tensors: Tensors) -> bytes:
    copies = {name: it.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, it in tensors.items()}
    return safetensors.torch.save(copies)


def decode(message: bytes, layout: Layout) -> Tensors:
    # The first 8 bytes give the length of a JSON header, of which safetensors would parse up to 100 MB.
    if int.from_bytes(message[:8], "little") > _MAX_HEADER_BYTES:
        raise ProtocolError(f"the body is not safetensors with a header of at most {_MAX_HEADER_BYTES >> 10} KiB")
    try:
        tensors = safetensors.torch.load(message)
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError, RuntimeError):
        raise ProtocolError("the body is not a safetensors file") from None
    return checked(tensors, layout)


def checked(tensors: Tensors, layout: Layout) -> Tensors:
    """Returns `tensors`, or raises a `ProtocolError` if they do not match the layout."""
    if tensors.keys() != layout.keys():
        raise ProtocolError(f"expected the tensors {', '.join(layout)} and no others")
    sizes: dict[str, int] = {}
    for name, (dtype, shape) in layout.items():
        tensor = tensors[name]
        pairs = zip(shape, tensor.shape, strict=False)
        wanted = [sizes.setdefault(want, max(size, 1)) if isinstance(want, str) else want for want, size in pairs]
        if tensor.dtype != dtype or tensor.ndim != len(shape) or list(tensor.shape) != wanted:
            expected = ", ".join(str(sizes.get(want, want) if isinstance(want, str) else want) for want in shape)
            raise ProtocolError(f"{name} is {tensor.dtype} {list(tensor.shape)}; expected {dtype} [{expected}]")
    if sizes.get("rows", 0) > MAX_ROWS:
        raise ProtocolError(f"it has {sizes['rows']:,} rows and the limit is {MAX_ROWS:,}")
    return tensors
