"""The keys that a sweep adds to those of one run, and the checkpoints that they name."""

import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from motion_lib.errors import InputError
from motion_lib.paths import distinct_names, user_path
from protomotions_eval.integrations.remote.link import Link
from protomotions_eval.policies.contract_files import BUILT_IN
from protomotions_eval.utils.config import CommaSeparated, Config
from protomotions_eval.utils.files import is_url

MAX_RUNS, MAX_SEEDS = 100_000, 1000
# They change only the time taken, or results are held to what they lead to: the engine, a mode's ranges, a contract.
_INCIDENTAL_KEYS = {
    "num_envs",
    "threads",
    "shrink",
    "sim",
    "device",
    "mode",
    "modes",
    "seed",
    "contract",
    "isaac_scene",
}
_PLURALS = {"mode": "modes", "seed": "seeds"}


_Seed = Annotated[int, Field(ge=0, lt=2**31)]

_MAX_LABEL = 100
# A label names a folder beside the sweep's own files.
_LABEL = re.compile(rf"\w[\w.+-]{{0,{_MAX_LABEL - 1}}}(?<!\.json)(?<!\.html)(?<!\.csv)", re.IGNORECASE)


def _as_checkpoints(value: Any) -> Any:
    """A mapping stands for `LABEL=PATH` texts, and one path for a list of one."""
    if isinstance(value, dict):
        return [f"{label}={place}" for label, place in value.items()]
    if isinstance(value, str | Path):
        return [str(value)]
    return [str(item) if isinstance(item, Path) else item for item in value] if hasattr(value, "__iter__") else value


class SweepKeys(Config):
    """A base for the config of one run, which must add `modes`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    checkpoints: Annotated[tuple[str, ...], BeforeValidator(_as_checkpoints)] = ()
    """Each is `PATH` or `LABEL=PATH`. A mapping from label to path does as well."""
    root: Path | None = None
    """The folder in which `glob` looks. None: the working directory."""
    glob: str | None = None
    """A pattern for more checkpoints, such as `*/model_*.pt`. `**` reaches into all folders."""
    seeds: Annotated[tuple[_Seed, ...] | None, CommaSeparated] = Field(None, min_length=1, max_length=MAX_SEEDS)
    """None: `seed` alone."""
    fresh_process: bool = False
    """Whether each run gets a process of its own. It changes the time taken and no result."""
    workers: PositiveInt | None = Field(None, le=1024)
    """More than one run on Ray. None: one, or on Ray one for each GPU, or for each machine if none is used."""
    ray: str | None = None
    """`local` starts a Ray cluster on this machine. Anything else is the address of one."""
    retries: int = Field(2, ge=0, le=100)
    """How often runs are started again after their worker crashed or was lost."""
    timeout: PositiveFloat | None = None
    """Seconds after which a worker that has not finished one batch counts as lost. None: no limit."""

    @classmethod
    def load(cls, file: str | Path | None = None, overrides: Mapping[str, Any] | None = None) -> Self:
        """An override of `modes` also replaces the file's `mode`, and the other way round. Likewise for seeds."""
        overrides = dict(overrides or {})
        for given, other in [*_PLURALS.items(), *zip(_PLURALS.values(), _PLURALS, strict=True)]:
            if given in overrides:
                overrides.setdefault(other, cls.model_fields[other].default)
        return super().load(file, overrides)

    @property
    def uses_ray(self) -> bool:
        return self.ray is not None or (self.workers or 1) > 1

    def decisive(self, but: Collection[str]) -> dict[str, Any]:
        """As JSON, the settings that must stay the same for results to share a folder."""
        return self.model_dump(mode="json", exclude={*SweepKeys.model_fields, *_INCIDENTAL_KEYS, *but})

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.root is not None and self.glob is None:
            raise ValueError("root needs a pattern; add glob (--glob), such as '*.onnx'")
        for one, many in _PLURALS.items():
            if getattr(self, many) is not None and getattr(self, one) != type(self).model_fields[one].default:
                raise ValueError(f"both {one} and {many} are set; keep {many}")
        return self


def locate(place: str | Path) -> str:
    """A place that means the same to a worker in another directory.

    Links stay, since a run's settings are looked for beside the link as well as beside its target. A URL that holds a
    secret is refused.
    """
    if is_url(place):
        return ",".join(Link(url).url for url in str(place).split(","))
    return str(user_path(place).absolute())


def locate_contract(source: Path | None) -> Path | None:
    return source if source is None or str(source) in BUILT_IN else Path(locate(source))


def natural_key(text: str) -> tuple[list[str | int], str]:
    """Puts `model_900` before `model_1000`."""
    return [int(part) if i % 2 else part.casefold() for i, part in enumerate(re.split(r"(\d+)", text))], text


def find_checkpoints(keys: SweepKeys, earlier: Mapping[str, str], names: Collection[str] = ()) -> dict[str, str]:
    """Each checkpoint's place by its label: labelled ones as given, then the rest in natural order.

    Args:
        earlier: Places by label, from earlier sweeps into the folder. They keep their labels whatever is added.
        names: Places that are no paths.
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
    # Labels that are settled take part, so that a newcomer of the same name gets a longer one.
    wishes = [(kept.get(place, wanted[place]), (*PurePath(place).parent.parts, _stem(place))) for place in places]
    settled = [(label, (*PurePath(place).parent.parts, label)) for label, place in labelled]
    made = zip(places, distinct_names(wishes + settled), strict=False)
    found = labelled + [(kept.get(place) or _as_label(name), place) for place, name in made]

    counts = Counter(label.casefold() for label, _ in found)
    for label, place in found:
        if counts[label.casefold()] > 1 or not _LABEL.fullmatch(label):
            problem = "is another checkpoint's too" if counts[label.casefold()] > 1 else "cannot name a folder here"
            raise InputError(f"{place}: its label {label!r} {problem}; give it another with LABEL=PATH")
    return dict(found)


def _split(text: str) -> tuple[str | None, str]:
    """Lightning's files have names such as `epoch=3-step=900.ckpt`."""
    label, equals, place = text.partition("=")
    if not equals or "/" in label or os.path.lexists(text):
        return None, text
    return label, place


def _matches(keys: SweepKeys) -> dict[str, str]:
    """The label that each match wants, by its place. It depends on no other match."""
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
