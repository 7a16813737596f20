"""What every page shares: templates that escape all text, number formats, and a policy that forbids the network."""

import base64
import hashlib
import json
import math
import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from motion_lib.wording import counted
from protomotions_eval.results.media import FOLDER, read_media

PAGE = "report.html"
COLOURS = 6
"""The style sheet has this many for series."""
_ASSETS = Path(__file__).with_name("assets")
_FACTOR_UNITS = {
    **dict.fromkeys(("friction", "mass", "motor_strength", "noise_scale"), "factor"),
    **dict.fromkeys(("com_x", "com_y", "com_z"), "m"),
    "payload": "kg",
    "action_delay": "s",
    "start_joint_pos": "rad",
    "start_velocity": "m/s, rad/s",
    "push_velocity": "m/s",
}


def render(template: str, **context: Any) -> bytes:
    # A name may hold bytes that are not UTF-8, as paths do.
    return _environment().get_template(template).render(context).encode("utf-8", "backslashreplace")


def link(target: Path, page_folder: Path) -> str:
    """Relative, so that the folders can be moved together. Quoting keeps a name from being read as a scheme."""
    return quote(os.fsencode(Path(os.path.relpath(target.resolve(), page_folder.resolve())).as_posix()))


def media_of(folder: Path, page_folder: Path) -> list[dict[str, Any]]:
    """A result's videos and pictures that are on disk."""
    files = ((item, folder / FOLDER / item.file) for item in read_media(folder))
    return [
        item.model_dump() | {"url": link(file, page_folder), "video": file.suffix == ".mp4"}
        for item, file in files
        if file.is_file()
    ]


def sensitivity_plots(analyses: Iterable[tuple[str, int, dict[str, Any]]]) -> dict[str, Any] | None:
    """A panel for each factor, with a series for each (label, colour, result of `sensitivity`), on one scale."""
    panels: dict[str, list[dict[str, Any]]] = {}
    skipped: dict[str, str] = {}
    controlled = True
    for label, colour, analysis in analyses:
        skipped |= analysis["skipped"]
        controlled &= analysis["clip_controlled"]
        for factor in analysis["factors"]:
            found = [effect for effect in factor["effects"] if effect["found"]]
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
        "panels": sorted(panels.items(), key=lambda panel: -sum(len(series["found"]) for series in panel[1])),
        "low": low / 10,
        "high": max(math.ceil(10 * max(bounds, default=1)), low + 1) / 10,
        "skipped": skipped,
        "controlled": controlled,
        "units": _FACTOR_UNITS,
    }


def _percent(rate: float) -> str:
    """Without the sign. Only all and none are shown as 100 and 0."""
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


def _ends(span: list[float]) -> list[str]:
    """An axis's labels. The least and greatest draw lie just inside the round numbers of their range."""
    digits = 1 - math.floor(math.log10(span[1] - span[0]))
    return [_number(round(end, digits) + 0.0) for end in span]


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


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
    environment.filters |= {"percent": _percent, "points": _points, "number": _number, "count": counted, "ends": _ends}
    environment.filters["at"] = lambda share: f"{100 * share:.2f}%"  # A place in a drawing.
    environment.filters["pretty"] = lambda content: json.dumps(content, indent=2, ensure_ascii=False)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
