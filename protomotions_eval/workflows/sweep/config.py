"""The keys that a sweep adds to those of one run, and the checkpoints that they name."""

import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from motion_lib.errors import InputError
from motion_lib.paths import distinct_names, user_path
from protomotions_eval.integrations.remote.connection import Connection
from protomotions_eval.policies.contract_files import BUILT_IN
from protomotions_eval.utils.config import CommaSeparated, Config, OneOrMoreNames
from protomotions_eval.utils.files import is_url

MAX_RUNS, MAX_SEEDS = 100_000, 1000
_PLURALS = {"mode": "modes", "seed": "seeds"}
# These keys change only the time taken.
_SPEED_KEYS = {"num_envs", "threads", "shrink"}
# A run stores what these keys resolve to instead: its engine, its mode's ranges, its seed and its contract's digest.
_RESOLVED_KEYS = {"sim", "device", "mode", "modes", "seed", "contract"}

_Seed = Annotated[int, Field(ge=0, lt=2**31)]

_MAX_LABEL = 100
# A label names a folder beside the sweep's own files.
_LABEL = re.compile(rf"\w[\w.+-]{{0,{_MAX_LABEL - 1}}}(?<!\.json)(?<!\.html)(?<!\.csv)", re.IGNORECASE)


def _from_mapping(value: Any) -> Any:
    return [f"{label}={place}" for label, place in value.items()] if isinstance(value, dict) else value


class SweepKeys(Config):
    """The keys that every sweep has. A subclass also extends the config of one run, and adds `modes`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    checkpoints: Annotated[tuple[str, ...], OneOrMoreNames, BeforeValidator(_from_mapping)] = ()
    """The checkpoints, each as `PATH` or `LABEL=PATH`, or a mapping from label to path."""
    root: Path | None = None
    """The folder that `glob` searches. None: the working directory."""
    glob: str | None = None
    """A pattern for more checkpoints, such as `*/model_*.pt`. `**` matches any depth of folders."""
    seeds: Annotated[tuple[_Seed, ...] | None, CommaSeparated] = Field(None, min_length=1, max_length=MAX_SEEDS)
    """The seeds that each checkpoint is scored with. None: only `seed`, which is 0 unless set."""
    fresh_process: bool = False
    """Whether each run gets a process of its own. It changes the time taken and no result."""
    workers: PositiveInt | None = Field(None, le=1024)
    """The number of workers. Two or more use Ray. None: one, or with `ray` one per GPU (per machine on CPUs)."""
    ray: str | None = None
    """The address of a Ray cluster to run on, or `local` to start one on this machine."""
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

    def result_settings(self, exclude: Collection[str]) -> dict[str, Any]:
        """Returns, as JSON, the settings that must stay the same for results to share a folder."""
        return self.model_dump(mode="json", exclude={*SweepKeys.model_fields, *_SPEED_KEYS, *_RESOLVED_KEYS, *exclude})

    @field_validator("isaac_scene", check_fields=False)
    @classmethod
    def _refuse_live_scene(cls, scene: Any) -> None:
        if scene is not None:
            raise ValueError("a sweep's workers are other processes and cannot use a running scene; remove it")

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.root is not None and self.glob is None:
            raise ValueError("root needs a pattern; add glob (--glob), such as '*.onnx'")
        for one, many in _PLURALS.items():
            if getattr(self, many) is not None and getattr(self, one) != type(self).model_fields[one].default:
                raise ValueError(f"both {one} and {many} are set; keep {many}")
        return self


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
