"""Evaluation inside an rsl_rl runner, on an env of our own."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import warp as wp

from motion_lib.errors import InputError
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.base import FrozenAgent
from protomotions_eval.evaluator.mimic import MimicEvaluator
from protomotions_eval.evaluator.periodic import PeriodicEvaluation
from protomotions_eval.evaluator.reweighting import Reweighter, ReweightingConfig
from protomotions_eval.evaluator.rollout import check_fit
from protomotions_eval.hosts.live_actor import ActorCopy
from protomotions_eval.hosts.live_env import clip_of_runner, contract_of_runner
from protomotions_eval.hosts.sampling import Sampling
from protomotions_eval.motions import Motions
from protomotions_eval.policies.contract import Contract
from protomotions_eval.policies.contract_files import choose_contract
from protomotions_eval.policies.policy import Policy
from protomotions_eval.results.result import Result
from protomotions_eval.scoring import ScoreConfig, open_inputs

if TYPE_CHECKING:
    from lightning.fabric import Fabric

INFOS_KEY = "protomotions-eval/sampling"
"""Where a checkpoint's `infos` hold the sampling weights."""
FORMAT_VERSION = 1

_log = logging.getLogger(__name__)


class HookConfig(ScoreConfig):
    reweighting: ReweightingConfig | None = ReweightingConfig()  # type: ignore[assignment]


def hook_rsl_rl(
    runner: Any,
    motions: Motions | None = None,
    *,
    every: int = 200,
    on_weights: Callable[[Sampling], None] | None = None,
    contract: Contract | str | Path | None = None,
    config: str | Path | None = None,
    **settings: Any,
) -> "RunnerHook":
    """Makes a runner of rsl_rl 5 or later evaluate its actor as it learns. Call it on every rank, before `load`.

    Args:
        motions: As for `score`. None: the config's, or else the clip that the runner's env trains on.
        every: Iterations between evaluations. The last iteration is evaluated too.
        on_weights: Gets the sampling weights on every rank: now, after `runner.load`, and whenever an evaluation
            has moved them. None: there is no reweighting.
        contract: None: the config's, or else what the runner's env or the `params/` in its log folder say.
        config: A YAML file of `ScoreConfig` keys and `reweighting`.
        settings: Such keys, which override the file's.
    """
    _check_runner(runner, every, reweighting=on_weights is not None)
    if on_weights is None:
        settings["reweighting"] = None
    stated = HookConfig.load(config, settings)
    if stated.isaac_scene is not None:
        raise InputError("the hook evaluates on an env of its own, so that training's is untouched; remove isaac_scene")
    contract, contract_source, _ = choose_contract(contract or stated.contract, partial(contract_of_runner, runner))
    if motions is None and stated.motions is None:
        motions, settings["frame_per_step"] = clip_of_runner(runner), True
    if stated.device is None and stated.sim != "mujoco":
        settings["device"] = str(runner.device)

    actor, fabric = ActorCopy(runner.alg.get_policy()), cast("Fabric", _RunnerAsFabric(runner))
    policy = Policy(actor, contract, contract_source=contract_source)
    _, motion_lib, options = open_inputs(HookConfig, policy, motions, config, settings | {"contract": None})
    episodes_per_rank = -(-len(motion_lib) * options.repeats_for(len(motion_lib)) // fabric.world_size)
    with _warp_settings_kept():
        robot, modes = options.load_robot(), [options.mode]
        env = TrackingEnv(motion_lib, contract, options, robot=robot, modes=modes, max_envs=episodes_per_rank)
        evaluator = MimicEvaluator(FrozenAgent(policy, env), fabric, options)
    check_fit(policy, env)  # Now: in an evaluation, a wrong contract would only be logged.
    evaluation = PeriodicEvaluation(evaluator, fabric, runner.logger.log_dir)
    return RunnerHook(runner, actor, evaluation, every, on_weights)


class RunnerHook:
    """Wraps `logger.log`, which rsl_rl 5 and 6 both call on every rank, between an update and its checkpoint.

    Attributes:
        evaluator: The `MimicEvaluator`.
        result: That of the latest evaluation. None before the first, and if it failed.
    """

    def __init__(
        self,
        runner: Any,
        actor: ActorCopy,
        evaluation: PeriodicEvaluation,
        every: int,
        on_weights: Callable[[Sampling], None] | None,
    ) -> None:
        self.evaluator = evaluation.evaluator
        self.result: Result | None = None
        self._runner, self._actor, self._evaluation = runner, actor, evaluation
        self._every, self._on_weights = every, on_weights
        self._evaluated_at: int | None = None
        self._hand_over_weights()
        runner.logger.log = partial(self._log_and_evaluate, runner.logger.log)
        if (reweighter := self.evaluator.reweighter) is not None:
            runner.save = partial(self._save_with_weights, runner.save, reweighter)
            runner.load = partial(self._load_with_weights, runner.load, reweighter)

    def _log_and_evaluate(self, log: Callable[..., None], *, it: int, total_it: int, **rest: Any) -> None:
        log(it=it, total_it=total_it, **rest)
        scheduled = it % self._every == 0
        # rsl_rl 5 resumes with the iteration that it saved, whose verdicts must not count twice.
        if (scheduled or it == total_it - 1) and it != self._evaluated_at:
            self._actor.follow(self._runner.alg.get_policy())
            with _warp_settings_kept():
                self.result = self._evaluation(it, reweight=scheduled)
            self._evaluated_at = it
            if scheduled and self.result is not None:
                self._hand_over_weights()

    def _hand_over_weights(self) -> None:
        evaluator = self.evaluator
        if self._on_weights is not None and evaluator.reweighter is not None:
            self._on_weights(Sampling(evaluator.motion_lib, evaluator.motion_manager))

    def _save_with_weights(
        self, save: Callable[..., None], reweighter: Reweighter, path: str, infos: dict[str, Any] | None = None
    ) -> None:
        """In the checkpoint itself, since mjlab and Isaac Lab resume a run in a new folder."""
        ours = {"format_version": FORMAT_VERSION, "evaluated_at": self._evaluated_at, "state": reweighter.state_dict()}
        save(path, (infos or {}) | {INFOS_KEY: ours})

    def _load_with_weights(
        self, load: Callable[..., Any], reweighter: Reweighter, path: str, *arguments: Any, **keywords: Any
    ) -> Any:
        infos = load(path, *arguments, **keywords)
        if (ours := (infos or {}).get(INFOS_KEY)) is None:
            return infos
        if ours["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path}: its sampling weights are of a newer format; upgrade protomotions-eval")
        try:
            reweighter.load_state_dict({name: tensor.cpu() for name, tensor in ours["state"].items()})
        except InputError:  # Resuming is also how these trainers fine-tune.
            _log.warning("%s was trained on other clips; the sampling weights start anew", path)
            return infos
        self._evaluated_at = ours["evaluated_at"]
        self._hand_over_weights()
        return infos


class _RunnerAsFabric:
    """The little that an evaluation asks of Fabric. A real one would start a process group beside the runner's."""

    def __init__(self, runner: Any) -> None:
        self.global_rank, self.world_size = runner.gpu_global_rank, runner.gpu_world_size
        self.is_global_zero = self.global_rank == 0
        self._logger = runner.logger  # Its writer exists from `learn` on, on rank 0, and with a log folder.

    @property
    def loggers(self) -> list[SimpleNamespace]:
        return [SimpleNamespace(experiment=self._logger.writer)]

    def log_dict(self, scalars: Mapping[str, float], step: int) -> None:
        if self._logger.writer is not None:
            for tag, value in scalars.items():
                self._logger.writer.add_scalar(tag, value, step)


def _check_runner(runner: Any, every: int, reweighting: bool) -> None:
    if not (hasattr(runner, "logger") and hasattr(getattr(runner, "alg", None), "get_policy")):
        raise InputError("expected a runner of rsl_rl 5 or later; for an older one use `protomotions-eval watch`")
    if not isinstance(every, int) or every < 1:
        raise InputError("every must be a whole number of iterations, at least 1")
    if reweighting and runner.current_learning_iteration:
        raise InputError("the runner has resumed without its sampling weights; call hook_rsl_rl before runner.load")


@contextmanager
def _warp_settings_kept() -> Iterator[None]:
    """Opening a device quietens Warp, which the trainer may use too."""
    level = wp.config.log_level
    try:
        yield
    finally:
        wp.config.log_level = level
