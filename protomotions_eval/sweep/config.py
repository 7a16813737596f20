"""The keys that a sweep adds to those of one run."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from protomotions_eval.config import CommaSeparated, Config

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


def _as_checkpoints(value: Any) -> Any:
    """A mapping stands for `LABEL=PATH` texts, and one path for a list of one."""
    if isinstance(value, dict):
        return [f"{label}={place}" for label, place in value.items()]
    if isinstance(value, str | Path):
        return [str(value)]
    return [str(item) if isinstance(item, Path) else item for item in value] if hasattr(value, "__iter__") else value


_Seed = Annotated[int, Field(ge=0, lt=2**31)]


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
