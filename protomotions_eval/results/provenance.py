"""What a result records about how it was made, and how two sets of settings differ.

A provenance is a plain dict, in memory and in `summary.json`. `load_summary` validates it against these types. A key is
optional if an earlier release, another command or another env does not write it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Required

from pydantic import PositiveFloat, PositiveInt
from typing_extensions import TypedDict  # Pydantic refuses typing's before Python 3.12.

_LONGEST_VALUE = 200  # Characters. A message leaves out longer values, such as a contract's observation terms.


class StoredRule(TypedDict):
    name: str
    limits: dict[str, float]
    """By metric, the value above which an episode fails."""


class StoredMode(TypedDict, total=False):
    """A `Mode` as JSON, in which a range is a list of its two bounds. Only the keys that are read here are declared."""

    name: Required[str]
    sensor_noise: dict[str, float]
    noise_scale: list[float]
    com_shift: float


class StoredContract(TypedDict):
    """A `Contract` as JSON. Only the key that reports read is declared."""

    control_fps: PositiveFloat


class EvaluatorSettings(TypedDict, total=False):
    """The `EvaluatorConfig` as JSON, which describes each key. `repeats` and `max_steps` are those that were played."""

    criteria: Required[list[StoredRule]]
    extra_metrics: list[str]
    custom_metrics: dict[str, str]
    max_steps: int | None
    stop_at_failure: bool
    mode: StoredMode
    repeats: Required[PositiveInt]
    start_nudge: float
    seed: int
    action_ema: float | None
    start_lift: float
    shrink: bool
    save_rollouts: str | None
    reweighting: dict[str, Any] | None


class MotionsSource(TypedDict):
    paths: list[str]
    """The absolute paths from which the clips were read."""
    settings: dict[str, Any]
    """The keys of `MotionsConfig` that select and convert clips."""


class TaskSettings(TypedDict, total=False):
    name: Required[str]
    instruction: str
    """The sentence that the camera policy was given."""
    policy: str
    """The camera policy's name, folder or URL."""
    privileged: bool
    """Whether the policy read the simulator's state."""
    action_format: str
    """`latent64` or `semantic_v3`."""
    tracker: str | None
    """The tracker that carried out the policy's actions."""
    tracker_sha256: str | None
    image_size: list[int]
    """Height and width in pixels."""
    camera: dict[str, Any]
    """The camera's mount and field of view."""
    lookahead: str
    """This key and the next two are those of `TaskConfig`."""
    chunk_steps: int | None
    blind: bool


class SweepInfo(TypedDict, total=False):
    label: str
    """The checkpoint's name in the sweep."""
    worker: str
    """The host and process id that scored the run."""
    runs_in_batch: int
    """The number of runs that shared the batch, whose whole effort each of them reports."""
    start_seconds: float | None
    """The time from the end of the worker's previous batch to the first steps of this one."""
    made_from: dict[str, Any]
    """The hashes and settings that must be unchanged for a resumed sweep to keep the run."""


class Provenance(TypedDict, total=False):
    """All that is needed to reproduce a result."""

    commit: str | None
    """This package's git commit, if it is known."""
    checkpoint: Required[str | None]
    """The policy's path or URL as it was given. In a task, the camera policy's."""
    checkpoint_sha256: str | None
    checkpoint_path: str | None
    """The absolute path at which `replay` looks for the policy."""
    policy_noise: bool
    """Whether the policy takes random noise as an input."""
    library_sha256: str
    """A hash of the clips' content."""
    motions: MotionsSource | None
    """None: the clips were passed in memory."""
    skipped_files: list[str]
    """The clip files that `skip_bad` left out, each with the reason."""
    engine: Required[str]
    """The simulator's name."""
    device: Required[str]
    """The GPU's name, or the CPU's architecture."""
    versions: dict[str, str | None]
    """Of Python and of each package that can change a score. None: it is not installed."""
    num_envs: int
    num_workers: int
    """The number of ranks that shared the evaluation."""
    cpu_threads: int | None
    robot: dict[str, Any]
    """The robot's description, and a hash of its model as `model_sha256`."""
    robot_path: str | None
    """The absolute path of that description. None: the built-in G1."""
    room: dict[str, Any]
    """The sizes of the simulator's contact and constraint buffers."""
    physics_timestep: float
    """In seconds."""
    contract: Required[StoredContract]
    contract_source: str
    """Where the policy's contract was found."""
    rule: str
    """The primary rule's name."""
    seed: Required[int]
    evaluator: Required[EvaluatorSettings]
    repeatable: Required[bool]
    """Whether the same settings are known to give the same bits on this engine and kind of device."""
    task: TaskSettings
    sweep: SweepInfo


class Difference(NamedTuple):
    """A setting that has two values."""

    key: str
    part: str | None
    """The entry that differs, if both values are dicts."""
    first: Any
    second: Any

    def describe(self, first_name: str, second_name: str) -> str:
        """For example, `mode.push_interval is 3.0 for a and 2.0 for b`."""
        name = self.key if self.part is None else f"{self.key}.{self.part}"
        first, second = ("unset" if value is None else str(value) for value in (self.first, self.second))
        if max(len(first), len(second)) > _LONGEST_VALUE:
            return f"{name} differs between {first_name} and {second_name}"
        return f"{name} is {first} for {first_name} and {second} for {second_name}"


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[Difference]:
    """Lists the settings of `first` that have another value in `second`, where a missing one counts as None."""
    found = []
    for key, a in first.items():
        b, within = second.get(key), []
        if isinstance(a, dict) and isinstance(b, dict):
            within = [Difference(key, part, a.get(part), b.get(part)) for part in a | b if a.get(part) != b.get(part)]
        if a != b:
            found += within or [Difference(key, None, a, b)]
    return found
