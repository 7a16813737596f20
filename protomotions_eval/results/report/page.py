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
from protomotions_eval.results.sensitivity import severity

PAGE = "report.html"
COLOURS = 6
"""The style sheet has this many for series."""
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


def render(template: str, **context: Any) -> bytes:
    # A name may hold bytes that are not UTF-8, as paths do.
    return _environment().get_template(template).render(context).encode("utf-8", "backslashreplace")


def link(path: Path) -> str:
    """The address of a path below the page's folder. Quoting keeps a name from being read as a scheme."""
    return quote(os.fsencode(path.as_posix()))


def media_of(folder: Path, below_page: Path = Path()) -> list[dict[str, Any]]:
    """A result's videos and pictures that are on disk.

    Args:
        below_page: Where `folder` is, relative to the folder of the page that shows them.
    """
    return [
        item.model_dump() | {"url": link(below_page / FOLDER / item.file), "video": item.file.endswith(".mp4")}
        for item in read_media(folder)
        if (folder / FOLDER / item.file).is_file()
    ]


def has_current_page(folder: Path) -> bool:
    """Whether a result's page was written from today's templates, and since its summary and media last changed."""
    page, sources = folder / PAGE, (folder / "summary.json", folder / FOLDER)
    if not page.is_file() or any(it.exists() and it.stat().st_mtime > page.stat().st_mtime for it in sources):
        return False
    with page.open("rb") as file:
        return _generator().encode() in file.read(_HEAD_BYTES)


def sensitivity_plots(analyses: Iterable[tuple[str, int, dict[str, Any]]]) -> dict[str, Any] | None:
    """A panel for each factor, with a series for each (label, colour, result of `sensitivity`), on one scale.

    The factor that is worst for any series comes first.
    """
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


def _within(value: float, span: list[float]) -> str:
    """A drawn value, to two digits of its range. The least and greatest draw lie just inside round numbers."""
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
    environment.filters["at"] = lambda share: f"{100 * share:.2f}%"  # A place in a drawing.
    environment.filters["pretty"] = lambda content: json.dumps(content, indent=2, ensure_ascii=False)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
