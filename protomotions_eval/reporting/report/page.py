"""What every page shares: escaping templates, number formats, a content security policy, and the long table."""

import base64
import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from motion_lib.errors import counted
from protomotions_eval.reporting.sensitivity import severity
from protomotions_eval.results.media import FOLDER, read_media

PAGE = "report.html"
COLOURS = 6
"""The number of series colours in the style sheet."""
_ASSETS = Path(__file__).with_name("assets")
_HEAD_BYTES = 1024  # The tag that names a page's generator lies within these.
_FACTOR_UNITS = {
    **dict.fromkeys(("friction", "mass", "motor_strength", "noise_scale"), "factor"),
    **dict.fromkeys(("com_x", "com_y", "com_z"), "m"),
    "payload": "kg",
    "action_delay": "s",
    "start_joint_pos": "rad",
    "start_velocity": "m/s, rad/s",
    "push_velocity": "m/s",
}

MAX_ROWS = 250_000

Kind = Literal["name", "text", "verdict", "video", "repeat", "number", "seconds", "rate", "timeline"]


def render(template: str, **context: Any) -> bytes:
    # A name may hold bytes that are not UTF-8, as paths do.
    return _environment().get_template(template).render(context).encode("utf-8", "backslashreplace")


def link(path: Path) -> str:
    """Returns the URL of a path below the page's folder. Quoting keeps a name from being read as a scheme."""
    return quote(os.fsencode(path.as_posix()))


def media_of(folder: Path, below_page: Path = Path()) -> list[dict[str, Any]]:
    """Lists a result's videos and pictures that exist. `below_page` is `folder` relative to the page's folder."""
    return [
        item.model_dump() | {"url": link(below_page / FOLDER / item.file), "video": item.file.endswith(".mp4")}
        for item in read_media(folder)
        if (folder / FOLDER / item.file).is_file()
    ]


def has_current_page(folder: Path) -> bool:
    """Returns whether a result's page is from the installed templates, and is newer than its summary and media."""
    page, sources = folder / PAGE, (folder / "summary.json", folder / FOLDER)
    if not page.is_file() or any(it.exists() and it.stat().st_mtime > page.stat().st_mtime for it in sources):
        return False
    with page.open("rb") as file:
        return _generator().encode() in file.read(_HEAD_BYTES)


def sensitivity_plots(analyses: Iterable[tuple[str, int, dict[str, Any]]]) -> dict[str, Any] | None:
    """Returns a panel for each factor, worst first, with a series for each (label, colour, `sensitivity` result)."""
    panels: dict[str, list[dict[str, Any]]] = {}
    skipped: dict[str, str] = {}
    controlled = True
    for label, colour, analysis in analyses:
        skipped |= analysis["skipped"]
        controlled &= analysis["clip_controlled"]
        for factor in analysis["factors"]:
            found = sorted((it for it in factor["effects"] if it["found"]), key=lambda it: -abs(it["change"]))
            panels.setdefault(factor["name"], []).append(factor | {"label": label, "colour": colour, "found": found})
    if not panels and not skipped:
        return None
    bounds = [
        bound
        for series in panels.values()
        for it in series
        for point in it["curve"]
        # Curves that share a panel are drawn without their bands.
        for bound in ([point["success_rate"]] if series[1:] and it["range"] else point["interval"])
    ]
    low = min(math.floor(10 * min(bounds, default=0)), 9)
    return {
        "panels": sorted(panels.items(), key=lambda panel: max(map(severity, panel[1])), reverse=True),
        "low": low / 10,
        "high": max(math.ceil(10 * max(bounds, default=1)), low + 1) / 10,
        "skipped": skipped,
        "controlled": controlled,
    }


def _percent(rate: float) -> str:
    """Formats a rate without the % sign, with enough digits that only 1 and 0 are shown as 100 and 0."""
    digits = 1
    while 0 < rate < 1 and round(100 * rate, digits) in (0, 100) and digits < 6:
        digits += 1
    return f"{100 * rate:.{digits}f}"


def _points(change: float) -> str:
    if not change:
        return "0.0"
    return f"{100 * change:+.{2 if 0 < abs(change) < 0.001 else 1}f}".replace("-", "\N{MINUS SIGN}")


def _number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return "\N{EN DASH}"
    size = f"{abs(value):,.0f}" if abs(value) >= 1000 else f"{abs(value):.{digits}g}"
    return f"\N{MINUS SIGN}{size}" if value < 0 else size


def _within(value: float, span: list[float]) -> str:
    """Rounds a drawn value to two digits of its range, so that the extreme draws show as the range's bounds."""
    digits = 1 - math.floor(math.log10(span[1] - span[0]))
    return _number(round(value, digits) + 0.0)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


@cache
def _generator() -> str:
    """Names the product and the revision of its templates, style and script."""
    assets = b"".join(file.read_bytes() for file in sorted(_ASSETS.iterdir()))
    return f"protomotions-eval {hashlib.sha256(assets).hexdigest()[:12]}"


@cache
def _environment() -> Environment:
    style, script = ((_ASSETS / name).read_text(encoding="utf-8") for name in ("page.css", "table.js"))
    # Only our own style and script run. Videos and pictures are files beside the page, on disk or on its server.
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        "img-src 'self' file: data:; media-src 'self' file:; base-uri 'none'; form-action 'none'"
    )
    environment = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"style": style, "script": script, "policy": policy}
    environment.globals |= {"generator": _generator(), "factor_units": _FACTOR_UNITS}
    environment.filters |= {"percent": _percent, "points": _points, "number": _number, "count": counted}
    environment.filters["within"] = _within
    environment.filters["at"] = lambda share: f"{100 * share:.2f}%"  # Formats a coordinate in an SVG.
    environment.filters["pretty"] = lambda content: json.dumps(content, indent=2, ensure_ascii=False)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


class Table:
    """The data that table.js shows. A column is base64 of its bytes, and a text is an index into its sorted labels.

    Args:
        rows: The indices of the rows that are shown, in their initial order.
    """

    def __init__(self, rows: np.ndarray) -> None:
        self._rows = rows
        self._columns: list[dict[str, Any]] = []
        self._filters: list[dict[str, Any]] = []

    def add(self, title: str, kind: Kind, values: np.ndarray, *, unit: str = "", optional: bool = False) -> int:
        """Adds a column and returns its index. An optional one is hidden until the reader asks for all."""
        column: dict[str, Any] = {"title": title, "kind": kind, "unit": unit, "optional": optional}
        values = values[self._rows]
        if values.dtype.kind == "U":
            labels, values = np.unique(values, return_inverse=True)
            column["labels"] = labels.tolist()
        stored = np.dtype(np.float32) if values.dtype.kind == "f" else np.min_scalar_type(int(values.max(initial=0)))
        with np.errstate(over="ignore"):
            data = values.astype(stored.newbyteorder("<")).tobytes()
        self._columns.append(column | {"type": stored.name, "data": base64.b64encode(data).decode()})
        return len(self._columns) - 1

    def filter_by(self, column: int, everything: str) -> None:
        """Adds a menu of a text column's values, if there is a choice."""
        labels = self._columns[column]["labels"]
        if len(labels) > 1:
            options = [{"title": label, "column": column, "in": [code]} for code, label in enumerate(labels) if label]
            self.add_menu(everything, options)

    def filter_by_word(self, column: int, everything: str, some: str, none: str) -> None:
        """Adds a menu for a text column whose cells list several words. A row is found under each of its words.

        Args:
            some, none: The titles of the options that keep the rows with any word, and with no word.
        """
        codes: dict[str, list[int]] = defaultdict(list)
        for code, label in enumerate(self._columns[column]["labels"]):
            for title in (*label.split(), some if label else none):
                codes[title].append(code)
        titles = [title for title in (some, none) if title in codes] + sorted(codes.keys() - {some, none})
        self.add_menu(everything, [{"title": title, "column": column, "in": codes[title]} for title in titles])

    def add_menu(self, everything: str, options: list[dict[str, Any]]) -> None:
        """Adds a menu of filters. Each option has a `title`, a `column` and one test of that column's number in a row.

        The number is `in` a list, strictly `between` two bounds, or `above` that of another column.
        """
        self._filters.append({"title": everything, "options": options})

    def content(self) -> dict[str, Any]:
        return {"rows": len(self._rows), "columns": self._columns, "filters": self._filters}
