"""Settings that other trainers wrote. Their YAML is full of Python tags, which are read as plain data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from motion_lib.errors import InputError

_MAX_BYTES = 2**20


class _Loader(yaml.SafeLoader):
    def untagged(self, tag: str, node: yaml.Node) -> Any:
        """A function becomes its dotted name, and an object its arguments or its fields. Nothing is imported."""
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        return tag.removeprefix("name:") if tag.startswith("name:") else node.value


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _Loader.untagged)


def read_settings(file: Path) -> dict[str, Any]:
    """Errors do not name the file."""
    if file.stat().st_size > _MAX_BYTES:
        raise InputError(f"settings may hold {_MAX_BYTES >> 20} MiB; give a YAML file")
    try:
        settings = yaml.load(file.read_bytes(), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise InputError("expected lines of the form `key: value`")
    return settings


@contextmanager
def known_layout(name: str) -> Iterator[None]:
    """Makes an input error of a failure to find one's way through another project's settings."""
    try:
        yield
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"it is not laid out like {name} ({problem}); write a contract for --contract") from None


def refuse_if(condition: Any, setting: str) -> None:
    if condition:
        raise InputError(f"{setting} cannot be reproduced; to score without it, write a contract for --contract")


def refuse_others(settings: dict[str, Any], known: set[str], owner: str) -> None:
    """Refuses a setting that is switched on and that the caller would ignore."""
    for key, value in settings.items():
        refuse_if(value and key not in known, f"{key} of {owner}")
