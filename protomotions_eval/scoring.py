"""Scoring a policy outside a training loop."""

from pathlib import Path
from typing import Any

from motion_lib.clip import Clip
from motion_lib.errors import InputError, blamed_on
from motion_lib.library import MotionLib
from protomotions_eval.env.tracking import TrackingEnv, check_contract
from protomotions_eval.evaluator.base import FrozenAgent
from protomotions_eval.evaluator.config import EvaluatorConfig
from protomotions_eval.evaluator.mimic import MimicEvaluator
from protomotions_eval.motions import MotionsConfig, Paths, load_motions
from protomotions_eval.policies.loading import load_policy
from protomotions_eval.policies.policy import Policy
from protomotions_eval.results.files import prepare_folder, save_result
from protomotions_eval.results.result import Result
from protomotions_eval.results.terminal import progress_bar
from protomotions_eval.robot.robot import g1
from protomotions_eval.sim import SimConfig


class ScoreConfig(EvaluatorConfig, SimConfig, MotionsConfig):
    """Every key of `score`: the same in YAML, on the command line and in Python."""

    reweighting: None = None


def score(
    policy: str | Path | Policy,
    motions: Paths | MotionLib | list[Clip] | None = None,
    *,
    out: str | Path | None = None,
    config: str | Path | None = None,
    progress: bool = False,
    **settings: Any,
) -> Result:
    """Scores a policy on each distinct clip.

    Args:
        policy: An ONNX export, or a `Policy`.
        motions: Paths, a library, or a list of clips. None: the config's, or else the policy's embedded clip.
        out: A folder for the result files.
        config: A YAML file of `ScoreConfig` keys.
        progress: Whether to show a progress bar on a terminal.
        settings: `ScoreConfig` keys, which override the file's.
    """
    policy, motion_lib, options = open_inputs(ScoreConfig, policy, motions, config, settings)
    if out is not None:
        prepare_folder(Path(out))
    with progress_bar(progress) as update:
        evaluator = standalone_evaluator(policy, motion_lib, options)
        evaluator.on_progress = update
        result = evaluator.evaluate()
    if out is not None:
        save_result(result, out)
    return result


def standalone_evaluator(policy: Policy, motion_lib: MotionLib, config: ScoreConfig) -> MimicEvaluator:
    """The evaluator of training, on an agent that does not learn and has no more envs than episodes."""
    env = TrackingEnv(motion_lib, policy.contract, config, seed=config.seed, max_envs=len(motion_lib) * config.repeats)
    return MimicEvaluator(FrozenAgent(policy, env), None, config)


def open_inputs(
    schema: type[ScoreConfig],
    policy: str | Path | Policy,
    motions: Any,
    config: str | Path | None,
    settings: dict[str, Any],
) -> tuple[Policy, MotionLib, Any]:
    """The policy, the library and the validated settings, from the arguments of `score`."""
    in_memory = isinstance(motions, MotionLib) or (
        isinstance(motions, list) and any(isinstance(it, Clip) for it in motions)
    )
    options = schema.load(config, settings if in_memory or motions is None else settings | {"motions": motions})
    if not isinstance(policy, Policy):
        policy = load_policy(policy)
    with blamed_on(policy.source or "the policy"):
        check_contract(policy.contract, g1())
    control_fps = policy.contract.control_fps
    if in_memory:
        return policy, motions if isinstance(motions, MotionLib) else MotionLib(motions, control_fps, g1()), options
    paths = options.motions if options.motions is not None else policy.source
    if paths is None:
        raise InputError("there are no clips to score; pass motions")
    return policy, load_motions(paths, control_fps=control_fps, **options.clip_settings()), options
