"""The error that a user can fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A file, flag or setting cannot be used. The message names it and says what to do."""


@contextmanager
def blamed_on(source: object) -> Iterator[None]:
    """Puts a file's name in front of any complaint about it, and makes one of a failure to read it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{source}: it is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{source}: {error.strerror or error}; check the path and its permissions") from None
