"""Show what clip files hold, how they are read, and their defects."""

import argparse
import json
from collections import Counter
from typing import TYPE_CHECKING, Any

from motion_lib.errors import printable, refuse_files
from protomotions_eval.cli.settings import add_clip_arguments, clip_settings

if TYPE_CHECKING:
    from motion_lib.library import StoredClip

_FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_clip_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(arguments: argparse.Namespace) -> None:
    from motion_lib.library import distinct
    from protomotions_eval.model.motions import inspect_motions

    settings = clip_settings(arguments)
    found = inspect_motions(arguments.paths, **settings)
    clips = _rows(distinct(found.clips), arguments.control_fps) if found.clips else []
    passed_over = [str(path) for path in dict.fromkeys(found.passed_over)]
    if arguments.json:
        report = {"clips": clips, "bad_files": found.problems, "not_clips": passed_over}
        print(json.dumps({"format_version": _FORMAT_VERSION} | report, indent=2))
    elif clips:
        notes = [f"Passed over: {path}" for path in passed_over]
        notes += [f"Skipped {problem}" for problem in found.problems if settings.get("skip_bad")]
        print("\n".join(map(_one_line, [*_table(clips), "", *notes, _totals(clips)])))
    if not (settings.get("skip_bad") and clips):
        refuse_files(found.problems, bool(clips))


def _rows(clips: list["StoredClip"], fps: float) -> list[dict[str, Any]]:
    return [
        {
            "name": clip.name,
            "source": str(clip.source),
            "seconds": (len(qpos) - 1) / fps,
            "weight": float(weight),
            "reading": clip.reading,
            "duplicates": list(clip.aliases),
            "defects": dict(clip.defects),
            "sha256": clip.digest,
        }
        for clip, qpos, _, weight in clips
    ]


def _table(clips: list[dict[str, Any]]) -> list[str]:
    """Formats the clips as plain lines, which grep can search and which print quickly even for 100,000 clips."""
    names = [_one_line(clip["name"]) for clip in clips]
    width = max(len("Clip"), *map(len, names))
    lines = [f"{'Clip':{width}}  Seconds  Weight  Read as"]
    for name, clip in zip(names, clips, strict=True):
        lines.append(f"{name:{width}}  {clip['seconds']:7.2f}  {clip['weight']:6.3g}  {clip['reading']}")
        lines += [f"  duplicate: {alias}" for alias in clip["duplicates"]]
        lines += [f"  {kind}: {detail}" for kind, detail in clip["defects"].items()]
    return lines


def _one_line(text: str) -> str:
    """Escapes control characters and line breaks, since names, readings and defects come from untrusted files."""
    return text if text.isprintable() else printable(text).replace("\n", "\\n")


def _totals(clips: list[dict[str, Any]]) -> str:
    minutes = sum(clip["seconds"] for clip in clips) / 60
    duplicates = sum(len(clip["duplicates"]) for clip in clips)
    defective = sum(bool(clip["defects"]) for clip in clips)
    kinds = ", ".join(f"{kind} {count:,}" for kind, count in Counter(k for it in clips for k in it["defects"]).items())
    totals = f"Clips: {len(clips):,} ({minutes:,.1f} min). Duplicates: {duplicates:,}. With defects: {defective:,}"
    return f"{totals} ({kinds})." if kinds else f"{totals}."
