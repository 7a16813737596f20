"""Reads YAML from users and from other programs as plain data, in time and memory that grow only with the text.

PyYAML parses the text, but its constructors are not used. They follow YAML 1.1, in which `010` is 8, `07_12` is 458
and `no` is false. They also let a repeated key replace the first one, and set no limit on nesting or on aliases.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from motion_lib.errors import InputError

MAX_DEPTH = 64
# Aliases may repeat this many characters, and this many more for each character of the text.
_MAX_REPEATED, _MAX_REPEATED_PER_CHARACTER = 2**22, 16
_NODE_SIZE = 8  # The characters that a value counts for on top of its text, so that empty values are not free.

_STANDARD_TAG, _PYTHON_TAG = "tag:yaml.org,2002:", "tag:yaml.org,2002:python/"
_UNQUOTING_TAGS = {_STANDARD_TAG + name for name in ("int", "float", "bool", "null")}
_NULLS = ("", "~", "null", "Null", "NULL")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BOOLEANS = {spelling: truth for word, truth in _TRUTH.items() for spelling in (word, word.title(), word.upper())}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_REAL = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)", re.IGNORECASE)


def load_yaml(text: str | bytes, *, typed: bool = False, verbatim: bool = False) -> Any:
    """Returns nested dicts and lists. Keys are always text. Errors give the line but not the file.

    Args:
        typed: If False, every scalar is the text that was written, and the caller's schema decides what is a number.
            The one exception is `null`, `~` or nothing as a key's value, which is None.
            If True, unquoted decimal numbers, booleans and nulls become Python's, for settings that have no schema.
            Python tags are then read as plain data: a function becomes its dotted name, and an object becomes its
            arguments or its fields. Nothing is imported.
        verbatim: If True, tags are ignored and nulls stay text too, so that `~` can be the home folder.
    """
    try:
        return _Reader(text, typed, verbatim).read_document()
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"not valid YAML: {' '.join(str(error).split())}") from None


class _Anchored(NamedTuple):
    value: Any
    size: int
    """The size in characters, with its aliases expanded."""
    height: int
    """The number of levels of lists and mappings that it holds."""


class _Reader:
    def __init__(self, text: str | bytes, typed: bool, verbatim: bool) -> None:
        self._events: Iterator[Any] = yaml.parse(text, yaml.CBaseLoader)
        self._typed, self._verbatim = typed, verbatim
        self._anchors: dict[str, _Anchored] = {}
        self._repeats_left = _MAX_REPEATED + _MAX_REPEATED_PER_CHARACTER * len(text)
        self._size = 0  # The characters read so far, with aliases expanded.
        self._deepest = 0  # The deepest level reached within the node that is being read.

    def read_document(self) -> Any:
        next(self._events)  # Skips the start of the stream.
        if isinstance(next(self._events), yaml.StreamEndEvent):
            return None
        content = self._read(next(self._events), depth=0)
        next(self._events)  # Skips the end of the document.
        if not isinstance(event := next(self._events), yaml.StreamEndEvent):
            raise _invalid(event, "a second document starts here; remove the `---`")
        return content

    def _read(self, event: Any, depth: int) -> Any:
        """Reads the node that starts with this event, and that lies within `depth` lists and mappings."""
        if isinstance(event, yaml.AliasEvent):
            return self._read_alias(event, depth)
        if not self._verbatim:
            self._check_tag(event)
        size_before, deepest_before, self._deepest = self._size, self._deepest, depth
        self._size += _NODE_SIZE
        if isinstance(event, yaml.ScalarEvent):
            self._size += len(event.value)
            value = event.value if self._verbatim else self._read_scalar(event)
        else:
            self._check_depth(event, depth + 1)
            read = self._read_list if isinstance(event, yaml.SequenceStartEvent) else self._read_mapping
            value = read(depth + 1)
        if event.anchor is not None:
            self._anchors[event.anchor] = _Anchored(value, self._size - size_before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _read_alias(self, event: Any, depth: int) -> Any:
        # An anchor is recorded when its node ends, so a node that holds itself is refused here too.
        if (anchored := self._anchors.get(event.anchor)) is None:
            raise _invalid(
                event, f"*{event.anchor} repeats nothing above it; put a pattern that starts with * in quotes"
            )
        self._check_depth(event, depth + anchored.height)
        self._size += anchored.size
        self._repeats_left -= anchored.size
        if self._repeats_left < 0:
            raise _invalid(event, "its aliases repeat millions of characters; write the values out")
        return anchored.value

    def _read_scalar(self, event: Any) -> Any:
        text, tag = event.value, event.tag or ""
        if tag.startswith(f"{_PYTHON_TAG}name:"):
            return tag.removeprefix(f"{_PYTHON_TAG}name:")
        if not _is_unquoted(event):
            return text
        if text in _NULLS:
            return None
        return _typed_value(text) if self._typed else text

    def _read_list(self, depth: int) -> list[Any]:
        items = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            item = self._read(event, depth)
            is_name = item is None and not self._typed and isinstance(event, yaml.ScalarEvent) and event.value
            items.append(event.value if is_name else item)  # A clip may be called `null`.
        return items

    def _read_mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key, is_scalar = self._read(event, depth), isinstance(event, yaml.ScalarEvent)
            if isinstance(key, dict | list):
                raise _invalid(event, "a key must be a name, not a list or a mapping")
            key = event.value if is_scalar else str(key)
            if key in own:
                raise _invalid(event, f"this block repeats the key {key!r}; keep one, or start each item with a dash")
            value = self._read(next(self._events), depth)
            if key == "<<" and is_scalar and _is_unquoted(event):
                sources = value if isinstance(value, list) else [value]
                if not all(isinstance(source, dict) for source in sources):
                    raise _invalid(event, "<< merges a mapping or a list of mappings, such as `<<: *defaults`")
                for source in reversed(sources):  # The first in a list takes precedence.
                    merged |= source
            else:
                own[key] = value
        return merged | own if merged else own

    def _check_depth(self, event: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _invalid(event, f"it nests deeper than the limit of {MAX_DEPTH} levels; check its brackets")
        self._deepest = max(self._deepest, depth)

    def _check_tag(self, event: Any) -> None:
        tag = event.tag or _STANDARD_TAG
        if not tag.startswith(_STANDARD_TAG) or (tag.startswith(_PYTHON_TAG) and not self._typed):
            raise _invalid(event, f"the tag {tag!r} is not supported; put a name that starts with ! in quotes")


def _is_unquoted(event: Any) -> bool:
    return not event.style if event.tag is None else event.tag in _UNQUOTING_TAGS


def _typed_value(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _REAL.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return _BOOLEANS.get(text, text)


def _invalid(event: Any, problem: str) -> yaml.YAMLError:
    return yaml.YAMLError(f"line {event.start_mark.line + 1}: {problem}")
