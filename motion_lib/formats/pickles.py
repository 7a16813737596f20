"""Reads pickles and torch files as data, without running code from them."""

import io
import math
import pickle
import pickletools
import sys
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np

from motion_lib.errors import InputError
from motion_lib.formats.recording import check_size

_DATA_MODULES = ("argparse", "collections", "copy_reg", "copyreg", "datetime", "enum", "pathlib", "types")
# Some versions of Python pickle an enum's member as getattr(class, name).
_DATA_BUILTINS = ("getattr", "object", "slice", "range", "set", "frozenset", "dict", "list", "tuple", "int", "float")

MAX_TORCH_BYTES = 2 * 2**30


class StandIn:
    """Takes the place of a pickled object, and keeps nothing of it."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


def load_pickle(path: Path) -> Any:
    check_size(path)
    content = path.read_bytes()
    try:
        # The unpickler allocates whatever a length or a memo index asks for, so one bad byte can cost gigabytes.
        for opcode, argument, position in pickletools.genops(content):
            if opcode.name.endswith("PUT") and argument > position:  # type: ignore[operator]
                raise ValueError("a memo index is out of range")
        return _Unpickler(io.BytesIO(content), encoding="latin1").load()
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(
            f"it is not a whole pickle ({error!s:.80}); save it again with pickle.dump, not joblib"
        ) from None


def substitute(module: str, name: str) -> Callable[..., Any]:
    """Returns a safe substitute for the global `module.name` that a pickle asks for. Nothing is imported."""
    package = module.partition(".")[0]
    if (package, name) in _REBUILDERS:
        return _REBUILDERS[package, name]
    is_builtin = package in ("builtins", "__builtin__")
    is_data = name in _DATA_BUILTINS if is_builtin else package in _DATA_MODULES
    if (is_builtin or package in sys.stdlib_module_names) and not is_data:
        raise InputError(f"loading it would run code ({module}.{name}); save it again with only numbers and text")
    return StandIn


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return substitute(module, name)


class PickledDType:
    """Replaces NumPy's dtype, which trusts its pickled state and so would let a file declare bytes to be pointers."""

    def __init__(self, code: str, *flags: bool) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class PickledArray(np.ndarray):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        version, shape, pickled, is_fortran, content = state
        if len(content) != math.prod(shape) * (1 if pickled.dtype.hasobject else pickled.dtype.itemsize):
            raise ValueError("an array does not fill its shape")
        super().__setstate__((version, shape, pickled.dtype, is_fortran, content))


_REBUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "dtype"): PickledDType,
    ("numpy", "_reconstruct"): lambda *ignored: PickledArray(0),
    ("numpy", "_frombuffer"): lambda data, it, shape, order: np.frombuffer(data, it.dtype).reshape(shape, order=order),
    ("numpy", "scalar"): lambda it, data: np.frombuffer(data, it.dtype)[0].item(),
    ("collections", "OrderedDict"): lambda *items: OrderedDict(*items),
    # Protocol 2 stores bytes as a call of this function.
    ("_codecs", "encode"): lambda text, encoding: text.encode("latin1"),
}


def load_torch(path: Path, *, mapped: bool = False) -> Any:
    """Loads a torch file onto the CPU. No code runs: objects of unknown classes become `StandIn`s.

    Args:
        mapped: Whether to leave the tensors on disk until they are read, in which case they may have any size.

    Raises:
        InputError: If the file is too large or cannot be read as data. The message does not name the path.
    """
    import torch

    size = path.stat().st_size
    try:
        if is_zip := zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
            mapped = mapped and all(member.compress_type == zipfile.ZIP_STORED for member in members)
            size = sum(member.file_size for member in members if not (mapped and "/data/" in member.filename))
        if size > MAX_TORCH_BYTES:
            raise InputError(f"it unpacks to {size >> 20} MiB and the limit is {MAX_TORCH_BYTES >> 20} MiB; split it")
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
        substitutes = [(substitute(*name.rsplit(".", 1)), name) for name in foreign]
        with torch.serialization.safe_globals([PickledArray, *substitutes]), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped and is_zip)
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can raise anything. Torch's own text advises an unsafe load.
        raise InputError(
            f"it is damaged, or holds more than tensors and plain data ({type(error).__name__}); "
            "save it again with torch.save"
        ) from None
