"""The base class of every config, and the reading of YAML settings."""

import difflib
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import to_jsonable_python

from motion_lib.errors import InputError, error_context
from motion_lib.paths import user_path
from motion_lib.yaml_files import load_yaml

_MAX_YAML_BYTES = 2**20


def _as_list(value: Any) -> Any:
    is_many = isinstance(value, Iterable) and not isinstance(value, str | Mapping | BaseModel)
    return None if value is None else list(value) if is_many else [value]


def _as_texts(value: Any) -> Any:
    """Converts names that were given as numbers or paths to text. Other values are left for pydantic to refuse."""
    names = _as_list(value)
    return names and [name if isinstance(name, dict | list | None) else str(name) for name in names]


def _split_at_commas(value: Any) -> Any:
    groups = (map(str.strip, it.split(",")) if isinstance(it, str) else [it] for it in _as_list(value) or ())
    return None if value is None else [part for group in groups for part in group]


# Validators for list keys. Each accepts a single item as a list of one. Only `CommaSeparated` splits text at commas.
OneOrMore, OneOrMoreNames, CommaSeparated = map(BeforeValidator, (_as_list, _as_texts, _split_at_commas))


# A function from an env's state to a tensor. Results store its name.
StateFunction = Annotated[
    Callable[[Any], Any],
    PlainSerializer(lambda function: getattr(function, "__qualname__", type(function).__name__), when_used="json"),
]
"""A user's torch function of a `TrackingState`. Results record its name."""


class Config(BaseModel):
    """Validated, immutable settings that refuse unknown keys. A field's docstring is also the help of its flag."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)

    former_defaults: ClassVar[Mapping[str, Any]] = {}
    """The defaults that this class's own keys had in release 0.2.0, where they have changed since."""

    @classmethod
    def load(cls, file: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Self:
        """Reads a YAML file and applies the overrides. A dotted key, such as `room.contacts`, sets a nested key."""
        settings = {} if file is None else read_yaml(file, typed=False)
        for key, value in (overrides or {}).items():
            settings = _with_override(settings, key.split("."), value)
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            keys = (".".join(map(str, problem["loc"])) + "." for problem in error.errors())
            overridden = all(key.startswith(tuple(f"{given}." for given in overrides or ())) for key in keys)
            raise InputError(("" if file is None or overridden else f"{file}: ") + explain(error)) from None

    def resuming(self, stored: Mapping[str, Any]) -> Self:
        """Returns the settings for resuming a folder whose earlier scores used the `stored` settings, given as JSON.

        Where the folder has a former default, or lacks the key, and the user has not set that key, the former default
        stays. `stored` is empty for a new folder.
        """
        former = ChainMap(*(vars(cls).get("former_defaults", {}) for cls in type(self).__mro__)) if stored else {}
        as_stored = to_jsonable_python(dict(former))
        unset = former.keys() - self.model_fields_set
        return self.model_copy(update={k: former[k] for k in unset if stored.get(k, as_stored[k]) == as_stored[k]})

    @field_validator("*", mode="before")
    @classmethod
    def _read_numbers(cls, value: Any, info: Any) -> Any:
        """Parses the values of numeric keys. YAML scalars arrive as text, so that a name such as `010` is kept."""
        if not isinstance(value, str | list) or not _takes_numbers(cls.model_fields[info.field_name].annotation):
            return value
        return [_as_number(item) for item in value] if isinstance(value, list) else _as_number(value)

    @field_validator("*")
    @classmethod
    def _expand_home(cls, value: Any) -> Any:
        return user_path(value) if isinstance(value, Path) else value

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, settings: Any) -> Any:
        for key in settings if isinstance(settings, dict) else ():
            if key not in cls.model_fields:
                close = difflib.get_close_matches(str(key).lower(), cls.model_fields, n=1)
                fix = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key {key!r}; {fix}")
        return settings


def explain(error: ValidationError) -> str:
    """Formats pydantic's validation errors on one line."""
    problems = [(".".join(map(str, item["loc"])), item["msg"].removeprefix("Value error, ")) for item in error.errors()]
    return "; ".join(f"{key}: {problem}" if key else problem for key, problem in problems)


def parse_yaml(text: str | bytes, origin: str | Path, *, typed: bool = False) -> Any:
    """Parses YAML text. Errors name `origin`, where the text came from."""
    with error_context(origin):
        return load_yaml(text, typed=typed)


def read_yaml(file: str | Path, *, typed: bool = True) -> dict[str, Any]:
    """Reads a YAML mapping. Settings for a `Config` need `typed=False`, which keeps scalars as they are written."""
    file = user_path(file)
    if not file.is_file():
        raise InputError(f"{file}: no such file; check the path")
    if file.stat().st_size > _MAX_YAML_BYTES:
        raise InputError(f"{file}: a config may hold {_MAX_YAML_BYTES >> 20} MiB; put long lists of clips in a .txt")
    settings = parse_yaml(file.read_bytes(), file, typed=typed)
    if not isinstance(settings, dict | None):
        raise InputError(f"{file}: expected lines of the form `key: value`")
    return settings or {}


def _takes_numbers(annotation: Any) -> bool:
    return annotation in (int, float) or any(map(_takes_numbers, get_args(annotation)))


def _as_number(value: Any) -> Any:
    """Parses a number as a flag does, so `010` is 10. Other text is left for the key's own validators."""
    for parse in (int, partial(int, base=0), float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return parse(value)
    return value


def _with_override(settings: Any, keys: list[str], value: Any) -> Any:
    if not keys:
        return value
    section = settings if isinstance(settings, dict) else {}
    return section | {keys[0]: _with_override(section.get(keys[0]), keys[1:], value)}
