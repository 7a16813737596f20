"""LeRobot's policies and datasets. The package itself is imported only inside `importing_lerobot`."""

from collections.abc import Iterator
from contextlib import contextmanager

from motion_lib.errors import InputError

IMAGE, STATE, ACTION = "observation.images.front", "observation.state", "action"
"""HumanoidArena's keys, in datasets and in policies."""


@contextmanager
def importing_lerobot() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        fix = "run pip install -e '.[lerobot]' in the checkout, on Python 3.12 or later"
        if (error.name or "").startswith("transformers"):  # Isaac Lab pins a release that LeRobot cannot import.
            fix = "run pip install 'lerobot[transformers-dep]', or use `serve` from an environment of its own"
        raise InputError(f"LeRobot cannot be imported ({' '.join(str(error).split())}); {fix}") from None


@contextmanager
def offline() -> Iterator[None]:
    """What is asked of the Hugging Face Hub comes from its cache on disk, or not at all."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before
