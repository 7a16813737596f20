"""A sweep of motion trackers over a library of clips."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from motion_lib.clip import Clip
from motion_lib.errors import InputError, error_context
from motion_lib.library import MotionLib
from motion_lib.packed import open_packed
from protomotions_eval.env.robot_env import check_contract
from protomotions_eval.evaluator.config import Trial
from protomotions_eval.integrations.loading import load_policy
from protomotions_eval.model.config import MotionsConfig
from protomotions_eval.model.motions import as_library, load_motions
from protomotions_eval.policies.policy import Policy
from protomotions_eval.rendering.looks import mesh_folder
from protomotions_eval.results.result import Result
from protomotions_eval.workflows.config import SweepConfig
from protomotions_eval.workflows.score import Scorer
from protomotions_eval.workflows.sweep.checkpoints import find_checkpoints, locate, locate_contract
from protomotions_eval.workflows.sweep.folder import SweepFolder
from protomotions_eval.workflows.sweep.target import Identity, Inputs, SweepTarget, contract_digest, digest_of
from protomotions_eval.workflows.videos import add_videos


class _Packed(NamedTuple):
    """A packed library that workers open themselves, because sending it would take longer than scoring it."""

    file: Path
    digest: str

    def open(self) -> MotionLib:
        with error_context(self.file):
            library, _ = open_packed(self.file)
            if _digest_with_names(library) != self.digest:
                raise InputError("it changed during the sweep; sweep a copy of it")
        return library


class Trackers(SweepTarget):
    config: SweepConfig

    def __init__(self, config: SweepConfig, clips: MotionLib | list[Clip] | None, folder: SweepFolder) -> None:
        """`clips`, if given, replace the config's `motions`."""
        config = config.resuming(folder.settings)
        if clips is None and config.motions is None:
            raise InputError("there are no clips to score; pass motions (--motions)")
        self._clips, self._robot = clips, config.load_robot()
        self.checkpoints = find_checkpoints(config, folder.labels)
        self._contracts = _contracts(config, list(self.checkpoints))
        modes, seeds = config.modes or [config.mode], config.seeds or [config.seed]
        self.trials = [Trial(mode=mode, seed=seed) for mode in modes for seed in seeds]
        places = {
            "motions": tuple(Path(locate(path)) for path in config.motions or ()) if clips is None else None,
            "robot": config.robot and Path(locate(config.robot)),
            "meshes": config.meshes and mesh_folder(config.meshes),
        }
        self.config = config.model_copy(update=places)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("_clips", "_robot")}

    def settings(self) -> dict[str, Any]:
        exclude = {*MotionsConfig.model_fields, "contracts", "videos", "meshes"}
        return self.config.result_settings(exclude) | {"robot": self._robot.portable_identity}

    def read_inputs(self, control_fps: float) -> Inputs:
        config = self.config
        if self._clips is None:
            settings = config.clip_settings()
            library = load_motions(config.motions or (), control_fps=control_fps, robot=self._robot, **settings)
        else:
            library = as_library(self._clips, control_fps, self._robot)
        digest = _digest_with_names(library)
        content = _Packed(library.file, digest) if library.file and self.has_local_workers else library
        return Inputs(content, digest, len(library) * config.repeats_for(len(library)))

    def open(self, label: str) -> tuple[Policy, Identity]:
        policy = load_policy(self.checkpoints[label], self._contracts[label])
        return policy, Identity(policy.digest(), contract_digest(policy.contract), policy.contract.control_fps)

    def identify(self, label: str) -> Identity:
        policy, identity = self.open(label)
        with error_context(self.checkpoints[label]):
            check_contract(policy.contract, self.config.load_robot())
        return identity

    def make_scorer(self, content: MotionLib | _Packed, trials: Sequence[Trial], on_progress: Any) -> Scorer:
        return Scorer(content.open() if isinstance(content, _Packed) else content, self.config, trials, on_progress)

    def add_media(self, scorer: Scorer, policy: Policy, result: Result, folder: Path) -> None:
        add_videos(policy, scorer.motion_lib, self.config, result, folder, self.config.videos, self.config.meshes)


def _digest_with_names(library: MotionLib) -> str:
    return digest_of("\n".join(f"{clip.digest} {clip.name}" for clip in library.clips))


def _contracts(config: SweepConfig, labels: list[str]) -> dict[str, Path | None]:
    for pattern in config.contracts:
        if not any(fnmatchcase(label, pattern) for label in labels):
            raise InputError(f"contracts: no checkpoint has the label {pattern!r}; choose from {', '.join(labels)}")

    def contract_of(label: str) -> Path | None:
        fitting = (source for pattern, source in config.contracts.items() if fnmatchcase(label, pattern))
        return locate_contract(next(fitting, config.contract))

    return {label: contract_of(label) for label in labels}
