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
from protomotions_eval.robot.robot import Robot, g1
from protomotions_eval.sim import SimConfig


class ScoreConfig(EvaluatorConfig, SimConfig, MotionsConfig):
    """Every key of `score`: the same in YAML, on the command line and in Python."""

    reweighting: None = None
    contract: Path | None = None
    """A contract file, a run's folder, or a built-in contract's name. None: what the policy's own files say."""
    robot: Path | None = None
    """A robot's description, or its MJCF with the description beside it. None: the G1."""

    def load_robot(self) -> Robot:
        return g1() if self.robot is None else Robot(self.robot)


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
        policy: A file that `load_policy` opens, or a `Policy`.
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
    robot, episodes = config.load_robot(), len(motion_lib) * config.repeats
    env = TrackingEnv(motion_lib, policy.contract, config, robot=robot, seed=config.seed, max_envs=episodes)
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
        policy = load_policy(policy, options.contract)
    elif options.contract is not None:
        raise InputError("a Policy has its contract already; pass the contract to load_policy instead")
    robot = options.load_robot()
    with blamed_on(policy.source or "the policy"):
        check_contract(policy.contract, robot)
    control_fps = policy.contract.control_fps
    if in_memory:
        return policy, motions if isinstance(motions, MotionLib) else MotionLib(motions, control_fps, robot), options
    can_embed = policy.source is not None and policy.source.suffix.lower() == ".onnx"
    paths = policy.source if options.motions is None and can_embed else options.motions
    if paths is None:
        raise InputError("there are no clips to score; pass motions (--motions)")
    return policy, load_motions(paths, control_fps=control_fps, robot=robot, **options.clip_settings()), options
