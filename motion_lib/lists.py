"""Reads and writes lists of clip files: YAML manifests, and text lists such as `failed_clips.txt`."""

import difflib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from motion_lib.errors import InputError
from motion_lib.formats.recording import check_size
from motion_lib.library import ClipInfo
from motion_lib.options import Entry, ReadSettings
from motion_lib.paths import user_path
from motion_lib.yaml_files import load_yaml

SUFFIXES = (".txt", ".yaml", ".yml")
_MAX_BYTES = 64 * 2**20
# Keys of ProtoMotions and TWIST2 that are ignored. ProtoMotions has already cut the sub_motions of a .motion file.
_IGNORED_KEYS = ("idx", "description", "sub_motions")
# A path is written as JSON if it has control characters, backslashes, or characters that are stripped from a line.
_NEEDS_JSON = re.compile(r'[\x00-\x1f\x7f-\x9f\u2028\u2029\\]|^[\s"#{\ufeff]|[\s"]$')

Settings = TypeVar("Settings", bound=ReadSettings)


class ClipList(NamedTuple):
    defaults: ReadSettings
    entries: list[tuple[Path, Entry]]


def read_list(path: Path) -> ClipList:
    """Reads a list, which may be empty. Relative paths start at the list's folder."""
    check_size(path, _MAX_BYTES)
    return _read_lines(path) if path.suffix.lower() == ".txt" else _read_manifest(path)


def list_line(clip: ClipInfo) -> str:
    """Returns the line of a text list that gives this clip again, without any flag."""
    if clip.source is None:
        # A clip without a file is listed by name. The `name` setting keeps that from being shortened to its stem.
        file, settings = clip.name, {} if clip.name == Path(clip.name).stem else {"name": clip.name}
    else:
        file, settings = str(clip.source), {} if clip.entry is None else clip.entry.given()
        if clip.name != settings.get("clip", clip.source.stem):
            settings["name"] = clip.name
    if _NEEDS_JSON.search(file):
        return json.dumps({"file": file, **settings})
    return f"{file}\t{json.dumps(settings)}" if settings else file


def _read_lines(path: Path) -> ClipList:
    """A line is a path, a path with a tab and its settings as JSON, or a JSON object that has the path as `file`."""
    entries = []
    for number, line in enumerate(path.read_text("utf-8-sig", "surrogateescape").splitlines(), start=1):
        line = line.strip()
        if not line or line.startswith("#"):
            continue
        try:
            file, fields = _parse_line(line, path.parent)
        except (ValueError, TypeError, KeyError, RecursionError):
            expected = 'a path, then optionally a tab and settings such as {"fps": 30}'
            raise InputError(f"line {number}: expected {expected}") from None
        entries.append((file, _validated(Entry, fields, f"line {number}")))
    return ClipList(ReadSettings(), entries)


def _parse_line(line: str, folder: Path) -> tuple[Path, dict[str, Any]]:
    if re.match(r'{\s*"', line):
        fields = dict(json.loads(line))
        return folder / fields.pop("file"), fields
    # Release 0.2.0 wrote a tab in a path as it is, so the path ends at the last tab unless the whole line is one.
    file, _, settings = line.rpartition("\t")
    if not file or os.path.lexists(folder / line):
        file, settings = line, "{}"
    return _locate(file.strip('"\t'), folder), dict(json.loads(settings))


def _read_manifest(path: Path) -> ClipList:
    content = load_yaml(path.read_bytes(), verbatim=True)
    top = dict(content) if isinstance(content, dict) else {"motions": content}
    motions, root = top.pop("motions", None), top.pop("root_path", "")
    if not isinstance(motions, list) or not isinstance(root, str):
        raise InputError("it is not a list of clips; expected `motions:` and under it lines such as `- file: walk.csv`")
    folder, entries = _locate(root, path.parent), []
    for number, item in enumerate(motions, start=1):
        fields = dict(item) if isinstance(item, dict) else {"file": item}
        file = fields.pop("file", None)
        if not file or not isinstance(file, str):
            raise InputError(f"entry {number} names no file; write it as `- file: walk.csv`")
        if fields.get("sub_motions") and not file.lower().endswith(".motion"):
            raise InputError(f"entry {number}: sub_motions are not cut from a file; use trim_start and trim_end")
        entries.append((_locate(file, folder), _validated(Entry, fields, f"entry {number}")))
    return ClipList(_validated(ReadSettings, top, "at its top"), entries)


def _locate(file: str, folder: Path) -> Path:
    """Resolves a listed path. Backslashes separate folders, as on Windows, unless a file has them in its name."""
    literal = folder / user_path(file)
    return literal if "\\" not in file or os.path.lexists(literal) else folder / user_path(file.replace("\\", "/"))


def _validated(schema: type[Settings], fields: dict[str, Any], place: str) -> Settings:
    try:
        return schema.model_validate({key: value for key, value in fields.items() if key not in _IGNORED_KEYS})
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] != "extra_forbidden":
        raise InputError(f"{place}: {key}: {problem['msg']}")
    close = difflib.get_close_matches(key.lower(), schema.model_fields, n=1)
    fix = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(schema.model_fields)}"
    raise InputError(f"{place}: unknown key {key!r}; {fix}")
