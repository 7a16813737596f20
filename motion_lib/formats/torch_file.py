"""The one way in which files of `torch.save` are opened, clips and checkpoints alike."""

import warnings
import zipfile
from pathlib import Path
from typing import Any

from motion_lib.errors import InputError
from motion_lib.formats.pickles import PickledArray, substitute

MAX_TORCH_BYTES = 2 * 2**30


def load_torch(path: Path, *, mapped: bool = False) -> Any:
    """The file's content with its tensors on the CPU. No code runs: objects of other classes become `StandIn`s.

    Args:
        mapped: Whether to leave the tensors on disk until they are read, in which case they may have any size.

    Raises:
        InputError: Without the path, like a clip reader.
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
