"""Loads TorchScript policies. Such a file is a program, so it is accepted only if it does nothing but arithmetic."""

import ast
import io
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from motion_lib.errors import InputError
from motion_lib.formats.pickles import MAX_TORCH_BYTES

# These operators cannot access files, print, loop, or assign to the module.
_OPERATORS = {
    "prim": """Constant GetAttr If ListConstruct ListUnpack NumToTensor RaiseException TupleConstruct TupleIndex
        TupleUnpack Uninitialized device dtype unchecked_cast""",
    "aten": """Int ScalarImplicit __and __getitem __is __isnot __not __or _convolution abs add addmm cat celu chunk
        clamp clamp_max clamp_min clip clone contiguous conv1d cos detach dim div dropout elu eq exp expand flatten
        floor_divide format ge gelu gt hardtanh layer_norm le leaky_relu len linear log lt matmul mean mish mul ne neg
        permute pow reciprocal relu reshape rsqrt rsub select selu sigmoid silu sin size slice softmax softplus split
        split_with_sizes sqrt squeeze stack sub sum t tanh to transpose unflatten unsqueeze view where""",
}
_ALLOWED = {f"{namespace}::{name}" for namespace, names in _OPERATORS.items() for name in names.split()}


def is_torchscript(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/constants.pkl") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


class ScriptedModule(nn.Module):
    """Loads the file once for each device, since moving a TorchScript module leaves its constants behind."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._content = path.read_bytes()
        self._loaded: dict[torch.device, Any] = {}
        try:
            _check_loading(self._content)
            graph = self._on(torch.device("cpu")).inlined_graph
        except InputError:
            raise
        except (RuntimeError, ValueError, SyntaxError, AttributeError, zipfile.BadZipFile) as error:
            raise InputError(f"it cannot be read as TorchScript ({type(error).__name__}); export it again") from None
        if refused := sorted({kind for kind in _operators(graph) if kind.rstrip("_") not in _ALLOWED}):
            raise InputError(f"it uses {', '.join(refused)}, which TorchScript policies may not; export it to ONNX")
        if len(list(graph.inputs())) != 2 or str(next(graph.outputs()).type()) != "Tensor":
            raise InputError("its forward must take one tensor and return one; export it again")

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        # The optimiser would fuse operators after a few calls, and so change the rounding in mid-run.
        with torch.jit.optimized_execution(False):
            try:
                return self._on(observation.device)(observation)
            except (RuntimeError, torch.jit.Error) as error:  # The message's last line gives the cause.
                raise RuntimeError(str(error).strip().splitlines()[-1]) from error

    def _on(self, device: torch.device) -> Any:
        if device not in self._loaded:
            with warnings.catch_warnings(action="ignore"):  # torch warns that TorchScript is deprecated.
                self._loaded[device] = torch.jit.load(io.BytesIO(self._content), map_location=device).eval()
        return self._loaded[device]


def _check_loading(content: bytes) -> None:
    """Refuses code that would run on loading: `__setstate__`, and calls outside the bodies of functions."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_TORCH_BYTES:
            raise InputError(f"it unpacks to more than {MAX_TORCH_BYTES >> 20} MiB; export a smaller policy")
        sources = [archive.read(member) for member in archive.infolist() if member.filename.lower().endswith(".py")]
    for source in sources:
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                node.body = []
        if b"__setstate__" in source or any(isinstance(node, ast.Call) for node in ast.walk(tree)):
            raise InputError("loading it would run code; export it without __setstate__, or to ONNX")


def _operators(block: Any) -> Iterator[str]:
    for node in block.nodes():
        yield node.kind()
        for inner in node.blocks():
            yield from _operators(inner)
