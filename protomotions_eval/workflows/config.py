"""The settings of `sweep` and `serve`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ConfigDict, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from protomotions_eval.model.conditions import Mode
from protomotions_eval.tasks.config import TrackingConfig
from protomotions_eval.utils.config import CommaSeparated, Config, OneOrMoreNames

MAX_VIDEOS = 1000
MAX_RUNS, MAX_SEEDS = 100_000, 1000
_PLURALS = {"mode": "modes", "seed": "seeds"}
# These keys change only the time taken.
_SPEED_KEYS = {"num_envs", "threads", "shrink"}
# A run stores what these keys resolve to instead: its engine, its mode's ranges, its seed and its contract's digest.
_RESOLVED_KEYS = {"sim", "device", "mode", "modes", "seed", "contract"}

_Seed = Annotated[int, Field(ge=0, lt=2**31)]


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


class SweepConfig(SweepKeys, TrackingConfig):
    """Every key of `sweep`: the same in YAML, on the command line and in Python."""

    modes: Annotated[tuple[Mode, ...] | None, CommaSeparated] = Field(None, min_length=1)
    """The modes to score in: `nominal`, `base_test`, `execution`, YAML files, or a task's modes. None: only `mode`."""
    contracts: dict[str, Path] = Field(default_factory=dict)
    """Contracts by label or pattern of labels. The first match counts, and other checkpoints get `contract`."""
    videos: int = Field(0, ge=0, le=MAX_VIDEOS)
    """How many failures, and how many successes, of each new run are replayed as videos."""
    meshes: Path | None = None
    """A folder of Unitree's STL files for the G1 in the videos. None: primitive shapes."""


class ServeConfig(Config):
    """Every key of `serve`."""

    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. Any but a loopback address needs a token in `$PROTOMOTIONS_EVAL_TOKEN`."""
    port: int = Field(8443, ge=0, lt=2**16)
    """The port to listen on. 0 picks a free one."""
    device: str | None = Field(None, pattern=r"^(cpu|cuda(:\d+)?)$")
    """The device that runs the policy: cpu, cuda or cuda:N. The default is the GPU if there is one."""
    contract: Path | None = None
    """A tracker's contract, as for `score`: a file, a run's folder or a built-in name."""
    robot: Path | None = None
    """A tracker's robot, as for `score`. The default is the G1."""
    max_request_mib: int = Field(64, ge=1, le=4096)
    """The largest request that is accepted, in MiB."""
    tls_cert_file: Path | None = None
    """A TLS certificate in PEM format. With one, the server uses HTTPS."""
    tls_key_file: Path | None = None
    """The certificate's private key. By default it is read from the certificate's file."""
