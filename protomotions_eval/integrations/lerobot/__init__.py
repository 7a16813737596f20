"""LeRobot's policies and datasets. LeRobot is an optional dependency, so it is imported inside functions."""

from collections.abc import Iterator
from contextlib import contextmanager

from motion_lib.errors import InputError

IMAGE, STATE, ACTION = "observation.images.front", "observation.state", "action"
"""The feature keys that HumanoidArena uses in datasets and policies."""


@contextmanager
def importing_lerobot() -> Iterator[None]:
    """Turns a failure to import LeRobot into an `InputError` that says how to install it."""
    try:
        yield
    except ImportError as error:
        fix = "run pip install -e '.[lerobot]' in the checkout, on Python 3.12 or later"
        if (error.name or "").startswith("transformers"):  # Isaac Lab pins a release that LeRobot cannot import.
            fix = "run pip install 'lerobot[transformers-dep]', or use `serve` from an environment of its own"
        raise InputError(f"LeRobot cannot be imported ({' '.join(str(error).split())}); {fix}") from None
