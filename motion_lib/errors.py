"""Errors for bad input, and helpers that format their messages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class InputError(ValueError):
    """A file, flag or setting cannot be used. The message names it and says what to do."""


class NotAClipError(InputError):
    """A valid file that is no clip, such as a checkpoint. A folder of clips may hold such files."""


def refuse_files(problems: Sequence[str], others_are_good: bool) -> None:
    """Raises one error with a line for each bad file."""
    if len(problems) == 1:
        raise InputError(problems[0] + (" (--skip-bad goes on without it)" if others_are_good else ""))
    if problems:
        heading = f"{len(problems):,} files cannot be used; fix them, or pass --skip-bad to go on without them:"
        raise InputError("\n- ".join([heading, *problems]))


@contextmanager
def error_context(source: object) -> Iterator[None]:
    """Prefixes an `InputError` with the file's name, and converts OS and decoding errors to `InputError`."""
    try:
        yield
    except InputError as error:
        kind = NotAClipError if isinstance(error, NotAClipError) else InputError
        raise kind(f"{source}: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{source}: it is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{source}: {error.strerror or error}; check the path and its permissions") from None


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Escapes control characters other than line feeds, so that a name from a file cannot control a terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)
