"""Saves a result as files, and loads one that this release or an earlier one saved."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from motion_lib.errors import InputError, error_context
from motion_lib.lists import list_line
from motion_lib.paths import user_path
from protomotions_eval.results.provenance import Provenance
from protomotions_eval.results.result import CONDITION_PREFIX, FORMAT_VERSION, VERDICT_COLUMNS, Result
from protomotions_eval.utils.files import write_atomically
from protomotions_eval.utils.ownership import refuse_inputs

RESULT_FILES = ("episodes.csv", "failed_clips.txt", "summary.json")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

_ESCAPED = re.compile(r"'+[=+\-@\t\r]")
_TRUTHS = {"1": True, "0": False, "1.0": True, "0.0": False, "true": True, "false": False}
_CHUNK = 128  # Rows parsed at a time. Larger chunks are slower, since they do not fit the CPU's cache.
_RESTORE = "restore the file, or score again"

_Rate = Annotated[float, Field(ge=0, le=1)]
_Interval = Annotated[list[_Rate], Field(min_length=2, max_length=2)]


def save_result(result: Result, folder: str | Path) -> None:
    """Writes `episodes.csv`, `failed_clips.txt` and `summary.json`. It replaces a result, but never a user's file."""
    folder = user_path(folder)
    if motions := result.provenance.get("motions"):
        refuse_inputs(folder, RESULT_FILES, {"motions": motions["paths"], **motions["settings"]})
    write_atomically(folder, result_files(result))


def result_files(result: Result) -> dict[str, str]:
    failed = "".join(f"{list_line(clip)}\n" for clip in result.failed_clips)
    summary = json.dumps(result.summary(), indent=2, allow_nan=False) + "\n"
    return dict(zip(RESULT_FILES, (as_csv(result.episodes.columns()), failed, summary), strict=True))


def as_csv(columns: dict[str, np.ndarray]) -> str:
    text = io.StringIO()
    # Python 3.11 leaves a carriage return unquoted when lines end in a line feed alone.
    has_return = any("\r" in "".join(column.tolist()) for column in columns.values() if column.dtype.kind == "U")
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL if has_return else csv.QUOTE_MINIMAL)
    writer.writerow(columns)
    writer.writerows(zip(*map(_cells, columns.values()), strict=True))
    return text.getvalue()


def _cells(column: np.ndarray) -> list[str] | list[int]:
    if column.dtype.kind == "f":
        # Nine digits tell any two float32 apart.
        return ["" if value != value else f"{value:.9g}" for value in column.tolist()]
    if column.dtype.kind == "U":
        # The apostrophe keeps a spreadsheet from running a clip's name as a formula.
        return [f"'{text}" if text.lstrip("'").startswith(_FORMULA_STARTS) else text for text in column.tolist()]
    return column.astype(int).tolist()


class _Shape(BaseModel):
    """The base of the models that validate a summary. They declare only the keys that our readers use."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Rule(_Shape):
    success_rate: _Rate
    success_interval_95: _Interval
    other_clips_interval_95: _Interval | None = None
    num_succeeded: int
    progress: _Rate
    failures: dict[str, int]


class _Metric(_Shape):
    unit: str
    mean: float | None
    max: float | None
    pooled: float | None


class _Effort(_Shape):
    seconds: float
    scored_steps: int


class _Summary(_Rule):
    rule: str
    mode: str = "nominal"
    num_evaluated: PositiveInt
    num_clips: PositiveInt
    max_steps: int | None
    num_capped: int
    num_defective: int
    rules: Annotated[dict[str, _Rule], Field(min_length=1)]
    metrics: dict[str, _Metric]
    duplicates: dict[str, list[str]]
    fragile: dict[str, _Rate] = {}
    effort: _Effort
    provenance: Provenance


@dataclass(frozen=True)
class StoredResult:
    """A result as `load_result` reads it from its folder."""

    summary: dict[str, Any]
    """The content of `summary.json`."""
    columns: dict[str, np.ndarray]
    """The table of `episodes.csv`, as `Episodes.columns` gives it."""
    folder: Path | None = None

    @classmethod
    def of(cls, result: Result, folder: Path | None = None) -> Self:
        """Converts a result in memory to what saving and loading it would give."""
        return cls(result.summary(), result.episodes.columns(), folder)

    @property
    def success_rate(self) -> float:
        """The share of episodes that succeeded under the primary rule."""
        return self.summary["success_rate"]

    @property
    def provenance(self) -> Provenance:
        """The settings, inputs and versions that made the result."""
        return self.summary["provenance"]

    @property
    def conditions(self) -> dict[str, np.ndarray]:
        """What each episode drew, by factor."""
        drawn = {name: column for name, column in self.columns.items() if name.startswith(CONDITION_PREFIX)}
        return {name.removeprefix(CONDITION_PREFIX): column for name, column in drawn.items()}


def load_result(folder: str | Path, *, metrics: bool = True) -> StoredResult:
    """Opens a folder that `score` wrote. A spreadsheet may have sorted `episodes.csv` and saved it again.

    Args:
        metrics: False leaves out the metrics' columns, which take most of the time and memory.
    """
    folder = user_path(folder)
    summary, path = load_summary(folder), folder / "episodes.csv"
    with error_context(path):
        columns = _read_episodes(path, summary, metrics)
        _check_against(summary, columns)
    order = np.lexsort((columns["repeat"], columns["clip"]))
    columns.setdefault("failure_body", np.full(len(order), ""))  # Release 0.1.0 did not record it.
    return StoredResult(summary, {name: column[order] for name, column in columns.items()}, folder)


def load_summary(folder: str | Path) -> dict[str, Any]:
    path = Path(folder, "summary.json")
    if not path.exists():
        runs = (file.parent for depth in range(3) for file in Path(folder).glob("*/" * depth + "seed_*/summary.json"))
        fix = f"one run of the sweep, such as {run}" if (run := next(runs, None)) else "a folder that `score` wrote"
        raise InputError(f"{folder}: it has no summary.json; give {fix}")
    summary = read_versioned(path, FORMAT_VERSION, _Summary)
    if summary["rule"] != next(iter(summary["rules"])):
        raise InputError(f"{path}: `rule` is not the first of `rules`; {_RESTORE}")
    # Format 1 had no start nudge, and had only one interval, which treated each clip as one sample.
    summary["provenance"]["evaluator"].setdefault("start_nudge", 0.0)
    summary.setdefault("episodes_differ", False)
    for rule in (summary, *summary["rules"].values()):
        rule.setdefault("other_clips_interval_95", None)
    # Release 0.1.0 had only the nominal mode.
    summary["provenance"]["evaluator"].setdefault("mode", {"name": summary.setdefault("mode", "nominal")})
    return summary


def read_versioned(path: Path, newest: int, shape: type[BaseModel]) -> dict[str, Any]:
    """Reads one of our JSON files, and refuses it if it does not match `shape` or its format is after `newest`."""
    with error_context(path):
        try:
            content = json.loads(path.read_text(encoding="utf-8-sig"))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"it is not valid JSON ({error}); restore the file") from None
        version = content.get("format_version") if isinstance(content, dict) else None
        if not isinstance(version, int):
            raise InputError("it has no format_version, so protomotions-eval did not write it; check the path")
        if version > newest:
            raise InputError(f"its format is version {version} and we read up to {newest}; upgrade protomotions-eval")
        try:
            shape.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}; restore the file") from None
    return content


def _read_episodes(path: Path, summary: dict[str, Any], metrics: bool) -> dict[str, np.ndarray]:
    further = [f"{field}/{rule}" for rule in list(summary["rules"])[1:] for field in ("success", "failure", "steps")]
    required = [*VERDICT_COLUMNS, *summary["metrics"], *further, "clip_sha256"]
    # Names may hold bytes that are not UTF-8, as paths do.
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        header, separator, rows = _table(file)
        known = {name.lower(): name for name in (*required, "failure_body")}
        header = [name if name in required else known.get(name.lower(), _as_condition(name)) for name in header]
        if missing := [name for name in required if name not in header]:
            raise InputError(f"it has no column {missing[0]!r}; {_RESTORE}")
        if twice := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
            raise InputError(f"it has the column {twice[0]!r} twice; remove one")
        kept = {name: i for i, name in enumerate(header) if name and (metrics or name not in summary["metrics"])}
        parts: dict[str, list[np.ndarray]] = {name: [] for name in kept}
        while chunk := list(islice(rows, _CHUNK)):
            lines, records = zip(*chunk, strict=True)
            cells = list(zip(*records, strict=False))
            for name, index in kept.items():
                parts[name].append(_parsed(name, cells[index], lines, separator, name in known.values()))
    if not parts["clip"]:
        raise InputError(f"it has no episodes; {_RESTORE}")
    return {name: np.concatenate(_of_one_kind(chunks)) for name, chunks in parts.items()}


def _as_condition(name: str) -> str:
    """Lowercases a condition's column name if its prefix shows that a spreadsheet has changed its case."""
    changed = name.lower().startswith(CONDITION_PREFIX) and not name.startswith(CONDITION_PREFIX)
    return name.lower() if changed else name


def _table(file: Iterator[str]) -> tuple[list[str], str, Iterator[tuple[int, list[str]]]]:
    """Returns the header, the separator, and each row that is not empty with its line number."""
    for above, line in enumerate(file):
        for separator in ",;\t|":
            header = [name.strip().strip('"').strip() for name in line.split(separator)]
            if {"clip", "success"} <= set(map(str.lower, header)):
                while not header[-1]:
                    header.pop()
                return header, separator, _rows(file, separator, header, above + 1)
    raise InputError("it has no header with `clip` and `success`; save it as CSV in UTF-8, or score again")


def _rows(file: Iterator[str], separator: str, header: list[str], above: int) -> Iterator[tuple[int, list[str]]]:
    reader, width = csv.reader(file, delimiter=separator), len(header)
    try:
        for row in reader:
            if not any(map(str.strip, row)):
                continue
            if header[len(row) :] == ["failure_body"]:
                row.append("")  # Some programs drop an empty last cell.
            if len(row) < width or any(row[width:]):
                raise csv.Error(f"it has {len(row)} columns and the header has {width}")
            yield above + reader.line_num, row
    except csv.Error as error:
        raise InputError(f"line {above + reader.line_num}: {error}; {_RESTORE}") from None


def _parsed(name: str, cells: Sequence[str], lines: Sequence[int], separator: str, known: bool) -> np.ndarray:
    """Parses a chunk of one column. One that is not `known`, such as a condition, is numbers if possible, else text."""
    field = name.partition("/")[0]
    if known and field in ("clip", "failure", "defects", "clip_sha256", "failure_body"):
        return _texts(cells if field == "clip" else [cell.strip() for cell in cells])

    def number(cell: str) -> float:
        return float((cell if separator == "," else cell.replace(",", ".")).strip() or "nan")

    def count(cell: str) -> int:
        if not re.fullmatch(r"\s*\d{1,15}([.,]00?)?\s*", cell):
            raise ValueError(cell)
        return int(float(cell.replace(",", ".")))

    kind: type = float
    convert: Any = number
    if known and field in ("success", "capped"):
        kind, convert = bool, lambda cell: _TRUTHS[cell.strip().lower()]
    elif known and field in ("repeat", "steps", "steps_total"):
        kind, convert = int, count
    try:
        if kind is float or (kind is int and "".join(cells).isdecimal()):
            return np.fromiter(map(kind, cells), kind, len(cells))
    except (ValueError, OverflowError):
        pass  # The file has empty cells, or a spreadsheet's number format.
    values = []
    for line, cell in zip(lines, cells, strict=True):
        try:
            values.append(convert(cell))
        except (ValueError, KeyError):
            if not known:
                return _texts(cells)
            wanted = {bool: "1 or 0", int: "a whole number", float: "a plain number"}[kind]
            raise InputError(f"line {line}, column {name!r} holds {cell[:20]!r}; write {wanted} there") from None
    return np.array(values, kind)


def _texts(cells: Sequence[str]) -> np.ndarray:
    """Removes the apostrophe that keeps a spreadsheet from running a text as a formula."""
    return np.array([cell[1:] if cell[:1] == "'" and _ESCAPED.match(cell) else cell for cell in cells])


def _of_one_kind(chunks: list[np.ndarray]) -> list[np.ndarray]:
    """Converts all chunks to text if any is text. Some chunks of a text column may have parsed as numbers."""
    if len({chunk.dtype.kind for chunk in chunks}) == 1:
        return chunks
    return [it if it.dtype.kind == "U" else np.where(np.isnan(it), "", np.char.mod("%.15g", it)) for it in chunks]


def _check_against(summary: dict[str, Any], columns: dict[str, np.ndarray]) -> None:
    def expect(what: str, found: Any, stated: Any) -> None:
        if found != stated:
            raise InputError(
                f"it has {found} {what} and summary.json says {stated}; "
                f"rows were changed, or the files are of different runs; {_RESTORE}"
            )

    digests = columns["clip_sha256"].tolist()
    expect("episodes", len(digests), summary["num_evaluated"])
    expect("distinct episodes", len(set(zip(digests, columns["repeat"].tolist(), strict=True))), len(digests))
    expect("clips", len(set(digests)), summary["num_clips"])
    for index, (name, rule) in enumerate(summary["rules"].items()):
        success, failure = (columns[f"{field}/{name}" if index else field] for field in ("success", "failure"))
        expect(f"successes under {name}", int(success.sum()), rule["num_succeeded"])
        expect(f"as the failures under {name}", dict(Counter(failure[~success].tolist())), rule["failures"])
    # A spreadsheet may have rounded each row's.
    if not abs(columns["progress"].mean() - summary["progress"]) <= 0.005:
        expect("as the mean progress", round(columns["progress"].mean(), 3), round(summary["progress"], 3))
