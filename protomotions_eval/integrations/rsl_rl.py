"""Evaluates an rsl_rl runner's actor during training, on a separate env."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import warp as wp
from torch import nn

from motion_lib.errors import InputError, error_context
from motion_lib.library import MotionLib
from protomotions_eval.env.motion_manager import MimicMotionManager
from protomotions_eval.evaluator.config import ReweightingConfig
from protomotions_eval.evaluator.mimic import Ranks
from protomotions_eval.evaluator.reweighting import Reweighter
from protomotions_eval.evaluator.rollout import check_policy_input
from protomotions_eval.integrations.loading import open_inputs
from protomotions_eval.integrations.periodic import PeriodicEvaluation, TrainingLog
from protomotions_eval.model.contract import Contract
from protomotions_eval.model.motions import Motions
from protomotions_eval.policies.contract_files import BUILT_IN, SourcedContract, choose_contract, contract_of_run
from protomotions_eval.policies.foreign_yaml import Settings
from protomotions_eval.policies.policy import ContextModule, Policy
from protomotions_eval.policies.run_params import contract_from_live_env, env_of_run, trained_clip
from protomotions_eval.results.result import Result
from protomotions_eval.tasks.config import ScoreConfig
from protomotions_eval.tasks.tracking import build_evaluator

_KNOWN_ACTORS = ("rsl_rl.models.mlp_model.MLPModel", "rsl_rl.models.rnn_model.RNNModel")

INFOS_KEY = "protomotions-eval/sampling"
"""The key of the sampling weights in a checkpoint's `infos`."""
FORMAT_VERSION = 1

_log = logging.getLogger(__name__)


class HookConfig(ScoreConfig):
    """The keys of `score`, and how evaluations change the sampling weights."""

    reweighting: ReweightingConfig | None = ReweightingConfig()


class Sampling:
    """The probabilities with which training should sample clips and start frames, as of one evaluation.

    Attributes:
        names: The names of the distinct clips.
        chances: The probability of each of those clips, as float64 [clips] that sum to 1.
    """

    def __init__(self, motion_lib: MotionLib, manager: MimicMotionManager) -> None:
        self.names = [clip.name for clip in motion_lib.clips]
        self.chances = manager.weights / manager.weights.sum()
        self._steps, self._bins, self._start_chances = motion_lib.steps, manager.bins, manager.start_chances
        self._ids = {name: i for i, clip in enumerate(motion_lib.clips) for name in (clip.name, *clip.aliases)}

    def of_clips(self, names: Iterable[str]) -> np.ndarray:
        """Returns the probabilities of these clips, in order. Clips with the same content split one probability."""
        ids = self._find(names)
        return self.chances[ids] / np.bincount(ids)[ids]

    def of_frames(self, names: Iterable[str]) -> np.ndarray:
        """Returns each frame's probability of starting an episode, for these clips concatenated at the control rate.

        A clip's last frame has probability 0, since no step follows it.
        """
        names, bins, frames = list(names), self._bins, []
        for clip, chance in zip(self._find(names), self.of_clips(names), strict=True):
            frame_bins = np.arange(self._steps[clip]) // bins.frames
            shares = self._start_chances[bins.starts[clip] + frame_bins] / np.bincount(frame_bins)[frame_bins]
            frames.append(np.append(chance * shares, 0))
        return np.concatenate(frames)

    def _find(self, names: Iterable[str]) -> np.ndarray:
        try:
            return np.array([self._ids[name] for name in names], int)
        except KeyError as error:
            raise InputError(f"no clip {error} was evaluated; names are like {self.names[0]!r}") from None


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
        motions: The clips, as for `score`. The default is the config's, or else the clip that the runner trains on.
        every: The number of iterations between evaluations. The last iteration is evaluated too.
        on_weights: Called on every rank with the sampling weights: at once, after `runner.load`, and after each
            evaluation that changes them. Without it there is no reweighting.
        contract: The actor's contract. The default is the config's, or else that of the runner's env or `params/`.
        config: A YAML file with the keys of `ScoreConfig` and `reweighting`.
        settings: Keys that override those of the file.
    """
    if not (hasattr(runner, "logger") and hasattr(getattr(runner, "alg", None), "get_policy")):
        raise InputError("expected a runner of rsl_rl 5 or later; for an older one use `protomotions-eval watch`")
    if not isinstance(every, int) or every < 1:
        raise InputError("every must be a whole number of iterations, at least 1")
    if on_weights is not None and runner.current_learning_iteration:
        raise InputError("the runner has resumed without its sampling weights; call hook_rsl_rl before runner.load")
    if on_weights is None:
        settings["reweighting"] = None
    stated = HookConfig.load(config, settings)
    if stated.isaac_scene is not None:
        raise InputError("the hook evaluates on an env of its own, so that training's is untouched; remove isaac_scene")
    contract, contract_source, _ = choose_contract(contract or stated.contract, partial(_contract_of_runner, runner))
    if motions is None and stated.motions is None:
        motions, settings["frame_per_step"] = _clip_of_runner(runner), True
    if stated.device is None and stated.sim != "mujoco":
        settings["device"] = str(runner.device)

    actor, ranks = ActorCopy(runner.alg.get_policy()), Ranks(runner.gpu_global_rank, runner.gpu_world_size)
    policy = Policy(actor, contract, contract_source=contract_source)
    _, motion_lib, options = open_inputs(HookConfig, policy, motions, config, settings | {"contract": None})
    with _keeping_warp_log_level():
        evaluator = build_evaluator(policy, motion_lib, options, fabric=ranks)
    check_policy_input(policy, evaluator.env)  # During an evaluation, a wrong contract would only be logged.
    log = TrainingLog(ranks.global_rank, lambda: runner.logger.writer)  # The writer is created in `learn`.
    return RunnerHook(runner, actor, PeriodicEvaluation(evaluator, log, runner.logger.log_dir), every, on_weights)


class RunnerHook:
    """The evaluation that `hook_rsl_rl` has attached to a runner.

    It wraps `logger.log`, which rsl_rl 5 and 6 call on every rank between an update and its checkpoint.

    Attributes:
        evaluator: The `MimicEvaluator` that scores the actor.
        result: The latest evaluation's result. It is None before the first evaluation and after a failed one.
    """

    def __init__(
        self,
        runner: Any,
        actor: "ActorCopy",
        evaluation: PeriodicEvaluation,
        every: int,
        on_weights: Callable[[Sampling], None] | None,
    ) -> None:
        self.evaluator = evaluation.evaluator
        self.result: Result | None = None
        self._runner, self._actor, self._evaluation = runner, actor, evaluation
        self._every, self._on_weights = every, on_weights
        self._evaluated_at: int | None = None
        self._report_weights()
        runner.logger.log = partial(self._log_and_evaluate, runner.logger.log)
        if (reweighter := self.evaluator.reweighter) is not None:
            runner.save = partial(self._save_with_weights, runner.save, reweighter)
            runner.load = partial(self._load_with_weights, runner.load, reweighter)

    def _log_and_evaluate(self, log: Callable[..., None], *, it: int, total_it: int, **rest: Any) -> None:
        log(it=it, total_it=total_it, **rest)
        scheduled = it % self._every == 0
        # rsl_rl 5 resumes with the iteration that it saved, whose results must not be counted twice.
        if (scheduled or it == total_it - 1) and it != self._evaluated_at:
            self._actor.copy_weights(self._runner.alg.get_policy())
            with _keeping_warp_log_level():
                self.result = self._evaluation(it, reweight=scheduled)
            self._evaluated_at = it
            if scheduled and self.result is not None:
                self._report_weights()

    def _report_weights(self) -> None:
        evaluator = self.evaluator
        if self._on_weights is not None and evaluator.reweighter is not None:
            self._on_weights(Sampling(evaluator.motion_lib, evaluator.motion_manager))

    def _save_with_weights(
        self, save: Callable[..., None], reweighter: Reweighter, path: str, infos: dict[str, Any] | None = None
    ) -> None:
        """Stores the weights inside the checkpoint, since mjlab and Isaac Lab resume a run in a new folder."""
        stored = {
            "format_version": FORMAT_VERSION,
            "evaluated_at": self._evaluated_at,
            "state": reweighter.state_dict(),
        }
        save(path, (infos or {}) | {INFOS_KEY: stored})

    def _load_with_weights(
        self, load: Callable[..., Any], reweighter: Reweighter, path: str, *arguments: Any, **keywords: Any
    ) -> Any:
        infos = load(path, *arguments, **keywords)
        if (stored := (infos or {}).get(INFOS_KEY)) is None:
            return infos
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path}: its sampling weights are of a newer format; upgrade protomotions-eval")
        try:
            reweighter.load_state_dict({name: tensor.cpu() for name, tensor in stored["state"].items()})
        except InputError:  # These trainers also resume in order to fine-tune on other clips.
            _log.warning("%s was trained on other clips; the sampling weights start anew", path)
            return infos
        self._evaluated_at = stored["evaluated_at"]
        self._report_weights()
        return infos


class ActorCopy(ContextModule):
    """A deterministic copy of an `MLPModel` or `RNNModel`. Its context is the RNN's state, layer by layer.

    Evaluating a copy leaves the actor's train mode and memory untouched. The copy's tensors also keep the addresses
    that CUDA graphs read, whereas rsl_rl 5 gives the actor's normaliser a new tensor on every update.
    """

    def __init__(self, actor: Any) -> None:
        super().__init__()
        kind = type(actor)
        if f"{kind.__module__}.{kind.__name__}" not in _KNOWN_ACTORS:  # A subclass may compute anything.
            raise InputError(
                f"the actor is a {kind.__name__}, and only rsl_rl's MLPModel and RNNModel can be hooked; "
                "export it to ONNX as it trains, and use `protomotions-eval watch`"
            )
        exported = actor.as_jit()  # This deep-copies the actor's parts.
        self.obs_normalizer, self.mlp, self.head = exported.obs_normalizer, exported.mlp, exported.deterministic_output
        self.rnn: nn.RNNBase | None = exported.rnn if actor.is_recurrent else None
        states = 2 if isinstance(self.rnn, nn.LSTM) else 1
        self._memory_shape = (0,) if self.rnn is None else (states, self.rnn.num_layers, self.rnn.hidden_size)
        self.context_size = torch.Size(self._memory_shape).numel()

    def copy_weights(self, actor: Any) -> None:
        """Copies the actor's current weights in place. With several ranks, all must call it, and all get rank 0's.

        In rsl_rl 5.4 each rank has its own normaliser, and the checkpoint stores that of rank 0.
        """
        live = nn.ModuleDict({"obs_normalizer": actor.obs_normalizer, "mlp": actor.mlp, "head": self.head})
        if self.rnn is not None:
            live["rnn"] = actor.rnn.rnn
        weights = [{name: tensor.cpu() for name, tensor in live.state_dict().items()}]
        if torch.distributed.is_initialized():
            torch.distributed.broadcast_object_list(weights)
        self.load_state_dict(weights[0])

    def forward(self, observation: torch.Tensor, context: torch.Tensor | None = None) -> Any:
        latent = self.obs_normalizer(observation)
        if self.rnn is None or context is None:
            return self.head(self.mlp(latent))
        memory = context.unflatten(1, self._memory_shape).movedim(0, 2).contiguous()  # [states, layers, envs, width]
        is_lstm = isinstance(self.rnn, nn.LSTM)
        latent, state = self.rnn(latent[None], tuple(memory) if is_lstm else memory[0])
        memory = torch.stack(state) if is_lstm else state[None]
        return self.head(self.mlp(latent[0])), memory.movedim(2, 0).flatten(1)


def _contract_of_runner(runner: Any) -> SourcedContract:
    """Reads the contract. The live env is preferred to the run's files: every rank has it, with its joint order."""
    if (settings := _live_settings(runner.env)) is not None:
        groups, joints = runner.alg.get_policy().obs_groups, runner.env.unwrapped.scene["robot"].joint_names
        with error_context("the runner's env"):
            contract = contract_from_live_env(settings, groups, joints, runner.env.clip_actions)
        return SourcedContract(contract, "the runner's env")
    if runner.logger.log_dir is not None and (stored := contract_of_run(Path(runner.logger.log_dir))) is not None:
        return stored
    raise InputError(
        "neither the runner's env nor a params/ in its log folder says what the actor observes; "
        f"pass contract= with a Contract, a YAML file or one of {', '.join(BUILT_IN)}"
    )


def _clip_of_runner(runner: Any) -> Path | None:
    folder = runner.logger.log_dir
    return trained_clip(_live_settings(runner.env) or ({} if folder is None else env_of_run(Path(folder, "params"))))


def _live_settings(env: Any) -> Settings | None:
    """Returns what a manager-based env of mjlab or Isaac Lab would write to `env.yaml`, or None for any other env."""
    config: Any = env.cfg
    if not (hasattr(config, "observations") and is_dataclass(type(config))):
        return None
    return _as_yaml_data(config.to_dict() if hasattr(config, "to_dict") else asdict(config))


def _as_yaml_data(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_yaml_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_yaml_data(item) for item in value]
    if callable(value) and not isinstance(value, str):
        return getattr(value, "__name__", type(value).__name__)
    return value


@contextmanager
def _keeping_warp_log_level() -> Iterator[None]:
    """Restores Warp's log level, which opening a device changes. The trainer may use Warp too."""
    level = wp.config.log_level
    try:
        yield
    finally:
        wp.config.log_level = level
