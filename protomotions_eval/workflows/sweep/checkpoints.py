"""Finds and labels the checkpoints that a sweep names."""

import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath

from motion_lib.errors import InputError
from motion_lib.paths import distinct_names, user_path
from protomotions_eval.integrations.remote.connection import Connection
from protomotions_eval.policies.contract_files import BUILT_IN
from protomotions_eval.utils.files import is_url
from protomotions_eval.workflows.config import SweepKeys

_MAX_LABEL = 100
# A label names a folder beside the sweep's own files.
_LABEL = re.compile(rf"\w[\w.+-]{{0,{_MAX_LABEL - 1}}}(?<!\.json)(?<!\.html)(?<!\.csv)", re.IGNORECASE)


def locate(place: str | Path) -> str:
    """Returns an absolute path or a URL, which a worker in another directory can open.

    Links are kept, since a run's settings are looked for beside the link as well as beside its target. A URL that holds
    a secret is refused.
    """
    if is_url(place):
        return ",".join(Connection(url).url for url in str(place).split(","))
    return str(user_path(place).absolute())


def locate_contract(source: Path | None) -> Path | None:
    return source if source is None or str(source) in BUILT_IN else Path(locate(source))


def natural_key(text: str) -> tuple[list[str | int], str]:
    """Returns a sort key that puts `model_900` before `model_1000`."""
    return [int(part) if i % 2 else part.casefold() for i, part in enumerate(re.split(r"(\d+)", text))], text


def find_checkpoints(keys: SweepKeys, earlier: Mapping[str, str], names: Collection[str] = ()) -> dict[str, str]:
    """Returns each checkpoint's path or URL by label: labelled ones in the given order, then the rest sorted.

    Args:
        earlier: The checkpoints of earlier sweeps into the folder, by label. They keep their labels.
        names: Built-in policies, such as `expert`, whose names must not be read as paths.
    """
    given = [(label, place if place in names else locate(place)) for label, place in map(_split, keys.checkpoints)]
    labelled = list(dict.fromkeys((label, place) for label, place in given if label is not None))
    wanted = {place: _stem(place) for label, place in given if label is None} | _matches(keys)
    for _, place in labelled:
        wanted.pop(place, None)
    if not labelled and not wanted:
        raise InputError("there are no checkpoints; name some, or give --root and --glob")

    taken = {label for label, _ in labelled}
    kept = {place: label for label, place in earlier.items() if place in wanted and label not in taken}
    places = sorted(wanted, key=natural_key)
    # Labels that are already fixed take part, so that a new checkpoint of the same name gets a longer label.
    drafts = [(kept.get(place, wanted[place]), (*PurePath(place).parent.parts, _stem(place))) for place in places]
    fixed = [(label, (*PurePath(place).parent.parts, label)) for label, place in labelled]
    made = zip(places, distinct_names(drafts + fixed), strict=False)
    found = labelled + [(kept.get(place) or _as_label(name), place) for place, name in made]

    counts = Counter(label.casefold() for label, _ in found)
    for label, place in found:
        if counts[label.casefold()] > 1 or not _LABEL.fullmatch(label):
            problem = "is another checkpoint's too" if counts[label.casefold()] > 1 else "cannot name a folder here"
            raise InputError(f"{place}: its label {label!r} {problem}; give it another with LABEL=PATH")
    return dict(found)


def _split(text: str) -> tuple[str | None, str]:
    """Splits `LABEL=PATH`, unless the whole text is a path, such as Lightning's `epoch=3-step=900.ckpt`."""
    label, equals, place = text.partition("=")
    if not equals or "/" in label or os.path.lexists(text):
        return None, text
    return label, place


def _matches(keys: SweepKeys) -> dict[str, str]:
    """Returns the preferred label of each path that `glob` matches. It does not depend on the other matches."""
    if keys.glob is None:
        return {}
    root = Path(locate(keys.root or "."))
    matches = [PurePath(match) for match in glob.glob(keys.glob, root_dir=root, recursive=True)]  # noqa: PTH207
    if not matches:
        raise InputError(f"{root}: nothing there matches {keys.glob!r}; check --root and --glob")
    return {str(root / match): _as_label(str(match.parent / _stem(str(root / match)))) for match in matches}


def _stem(place: str) -> str:
    if is_url(place):
        return place.partition("://")[2].partition(",")[0]
    return PurePath(place).name if Path(place).is_dir() else PurePath(place).stem


def _as_label(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", name)[-_MAX_LABEL:].lstrip(".+-")
