"""Scoring a policy outside a training loop."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from motion_lib.errors import InputError, error_context
from motion_lib.library import MotionLib
from motion_lib.paths import user_path
from protomotions_eval.env.robot_env import check_contract
from protomotions_eval.evaluator.config import Trial
from protomotions_eval.evaluator.mimic import FrozenAgent, MimicEvaluator
from protomotions_eval.evaluator.scheduler import Progress
from protomotions_eval.integrations.loading import open_inputs
from protomotions_eval.model.motions import Motions
from protomotions_eval.policies.policy import Policy
from protomotions_eval.reporting.publishing import claim_folder, publish
from protomotions_eval.reporting.terminal import progress_bar
from protomotions_eval.results.result import Result
from protomotions_eval.tasks.config import ScoreConfig, TrackingConfig
from protomotions_eval.tasks.tracking import build_evaluator


def score(
    policy: str | Path | Policy,
    motions: Motions | None = None,
    *,
    out: str | Path | None = None,
    config: str | Path | None = None,
    progress: bool = False,
    videos: int = 0,
    meshes: str | Path | None = None,
    **settings: Any,
) -> Result:
    """Scores a policy on each distinct clip.

    Args:
        policy: A file that `load_policy` opens, or a `Policy`.
        motions: Paths, a library, or a list of clips. None: the config's, or else the policy's embedded clip.
        out: A folder for the result files and the report.
        config: A YAML file of `ScoreConfig` keys.
        progress: Whether to show a progress bar on a terminal.
        videos: The number of failures, and of successes, to play again and film.
        meshes: A folder of Unitree's STL files for the G1 in the videos.
        settings: `ScoreConfig` keys, which override the file's.
    """
    film = _filming(videos, meshes, out, progress)
    policy, motion_lib, options = open_inputs(ScoreConfig, policy, motions, config, settings)
    out = None if out is None else claim_folder(out, dict(options))
    with progress_bar(progress) as update:
        result = Scorer(motion_lib, options, on_progress=update).score(policy)
    if out is not None:
        publish(result, out, partial(film, policy, motion_lib, options, result, out) if film else None)
    return result


def _filming(
    videos: int, meshes: str | Path | None, out: str | Path | None, progress: bool
) -> Callable[..., object] | None:
    """Checks a request for videos before the run, and returns the function that makes them, if any."""
    if not videos:
        return None
    from protomotions_eval.rendering.looks import mesh_folder
    from protomotions_eval.workflows.config import MAX_VIDEOS
    from protomotions_eval.workflows.videos import add_videos

    if out is None or not 0 < videos <= MAX_VIDEOS:
        raise InputError(f"videos needs a folder (out) and a number from 0 to {MAX_VIDEOS:,}")
    return partial(add_videos, count=videos, meshes=None if meshes is None else mesh_folder(meshes), progress=progress)


class Scorer:
    """Scores one policy after another on one library. The simulator is kept while their contract stays the same.

    Args:
        trials: The modes and seeds that will be asked for. By default, the config's own.
    """

    def __init__(
        self,
        motion_lib: MotionLib,
        config: TrackingConfig,
        trials: Sequence[Trial] = (),
        on_progress: Callable[[Progress], None] = lambda progress: None,
    ) -> None:
        self.motion_lib, self.config, self.trials = motion_lib, config, list(trials) or [config.trial]
        self._on_progress = on_progress
        self._evaluator: MimicEvaluator | None = None

    def score(self, policy: Policy) -> Result:
        """Scores the policy in the first trial."""
        return self.score_trials(policy, self.trials[:1])[0]

    def score_trials(self, policy: Policy, trials: Sequence[Trial]) -> list[Result]:
        """Scores the policy in several of the scorer's trials. They share one batch, whose effort each one reports."""
        evaluator, indices = self.evaluator(policy), [self.trials.index(trial) for trial in trials]
        jobs = [evaluator.table.jobs_of(np.arange(len(self.motion_lib)), index) for index in set(indices)]
        results = evaluator.evaluate_jobs(np.concatenate(jobs))
        for result in results.values():
            result.provenance.update(self._locations(policy))  # type: ignore[typeddict-item]
        return [results[index] for index in indices]

    def evaluator(self, policy: Policy) -> MimicEvaluator:
        """Returns the evaluator, set to this policy. It is built anew if the contract has changed."""
        evaluator = self._evaluator
        if evaluator is None or evaluator.agent.policy.contract != policy.contract:
            self._evaluator = evaluator = None  # This frees its memory for the next.
            with error_context(policy.source or "the policy"):
                check_contract(policy.contract, self.config.load_robot())
            self._evaluator = evaluator = build_evaluator(policy, self.motion_lib, self.config, trials=self.trials)
            evaluator.on_progress = self._on_progress
        elif evaluator.agent.policy is not policy:
            evaluator.agent = FrozenAgent(policy, evaluator.env)
        return evaluator

    def _locations(self, policy: Policy) -> dict[str, Any]:
        """Returns the paths at which `replay` finds the inputs again, from any working directory."""
        config, motions = self.config, None
        if config.motions is not None:
            motions = {"paths": list(map(_absolute, config.motions)), "settings": config.clip_settings()}
        return {"checkpoint_path": _absolute(policy.source), "robot_path": _absolute(config.robot), "motions": motions}


def _absolute(path: Path | None) -> str | None:
    return None if path is None else str(user_path(path).absolute())
