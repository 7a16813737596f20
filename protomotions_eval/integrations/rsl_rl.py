"""Evaluation inside an rsl_rl runner, on an env of our own."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, is_dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
import warp as wp
from torch import nn

from motion_lib.errors import InputError, error_context
from motion_lib.library import MotionLib
from protomotions_eval.env.motion_manager import MimicMotionManager
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.mimic import FrozenAgent, MimicEvaluator
from protomotions_eval.evaluator.reweighting import Reweighter, ReweightingConfig
from protomotions_eval.evaluator.rollout import check_policy_input
from protomotions_eval.integrations.loading import open_inputs
from protomotions_eval.integrations.periodic import PeriodicEvaluation
from protomotions_eval.model.contract import Contract
from protomotions_eval.model.motions import Motions
from protomotions_eval.policies.contract_files import BUILT_IN, SourcedContract, choose_contract, contract_of_run
from protomotions_eval.policies.foreign_yaml import Settings
from protomotions_eval.policies.policy import Policy
from protomotions_eval.policies.run_params import contract_from_live_env, env_of_run, trained_clip
from protomotions_eval.results.result import Result
from protomotions_eval.tasks.tracking import ScoreConfig

if TYPE_CHECKING:
    from lightning.fabric import Fabric


_KNOWN_ACTORS = ("rsl_rl.models.mlp_model.MLPModel", "rsl_rl.models.rnn_model.RNNModel")

INFOS_KEY = "protomotions-eval/sampling"
"""Where a checkpoint's `infos` hold the sampling weights."""
FORMAT_VERSION = 1

_log = logging.getLogger(__name__)


class Sampling:
    """Where training episodes should start, as of one evaluation.

    Attributes:
        names: The distinct clips.
        chances: float64 [clips], which add up to 1.
    """

    def __init__(self, motion_lib: MotionLib, manager: MimicMotionManager) -> None:
        self.names = [clip.name for clip in motion_lib.clips]
        self.chances = manager.weights / manager.weights.sum()
        self._steps, self._bins, self._start_chances = motion_lib.steps, manager.bins, manager.start_chances
        self._ids = {name: i for i, clip in enumerate(motion_lib.clips) for name in (clip.name, *clip.aliases)}

    def of_clips(self, names: Iterable[str]) -> np.ndarray:
        """The chances of these clips, in this order. Clips of the same content share one chance."""
        ids = self._find(names)
        return self.chances[ids] / np.bincount(ids)[ids]

    def of_frames(self, names: Iterable[str]) -> np.ndarray:
        """Each frame's chance of being a start, for these clips laid end to end at the control rate.

        A clip's last frame has none, since no step follows it.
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


class ActorCopy(nn.Module):
    """The deterministic action of an `MLPModel` or `RNNModel`. Its context is the RNN's state, layer by layer.

    A copy leaves the actor's train mode and memory alone. It also stays at the addresses that recorded graphs read,
    which the actor does not: rsl_rl 5 gives its normaliser a new tensor on every update.
    """

    noise_size = 0

    def __init__(self, actor: Any) -> None:
        super().__init__()
        kind = type(actor)
        if f"{kind.__module__}.{kind.__name__}" not in _KNOWN_ACTORS:  # A subclass may compute anything.
            raise InputError(
                f"the actor is a {kind.__name__}, and only rsl_rl's MLPModel and RNNModel can be hooked; "
                "export it to ONNX as it trains, and use `protomotions-eval watch`"
            )
        exported = actor.as_jit()  # Deep copies of its parts.
        self.obs_normalizer, self.mlp, self.head = exported.obs_normalizer, exported.mlp, exported.deterministic_output
        self.rnn: nn.RNNBase | None = exported.rnn if actor.is_recurrent else None
        states = 2 if isinstance(self.rnn, nn.LSTM) else 1
        self._memory_shape = (0,) if self.rnn is None else (states, self.rnn.num_layers, self.rnn.hidden_size)
        self.context_size = torch.Size(self._memory_shape).numel()

    def follow(self, actor: Any) -> None:
        """Takes the actor's present weights, in place. With several ranks, all must call it, and all get rank 0's.

        In rsl_rl 5.4 each rank has a normaliser of its own, and rank 0's is the one in the checkpoint.
        """
        live = nn.ModuleDict({"obs_normalizer": actor.obs_normalizer, "mlp": actor.mlp, "head": self.head})
        if self.rnn is not None:
            live["rnn"] = actor.rnn.rnn
        weights = [{name: tensor.cpu() for name, tensor in live.state_dict().items()}]
        if torch.distributed.is_initialized():
            torch.distributed.broadcast_object_list(weights)
        self.load_state_dict(weights[0])

    def initial_context(self, noise: torch.Tensor) -> torch.Tensor:
        return noise.new_zeros(len(noise), self.context_size)

    def forward(self, observation: torch.Tensor, context: torch.Tensor | None = None) -> Any:
        latent = self.obs_normalizer(observation)
        if self.rnn is None or context is None:
            return self.head(self.mlp(latent))
        memory = context.unflatten(1, self._memory_shape).movedim(0, 2).contiguous()  # [states, layers, envs, width]
        is_lstm = isinstance(self.rnn, nn.LSTM)
        latent, state = self.rnn(latent[None], tuple(memory) if is_lstm else memory[0])
        memory = torch.stack(state) if is_lstm else state[None]
        return self.head(self.mlp(latent[0])), memory.movedim(2, 0).flatten(1)


def contract_of_runner(runner: Any) -> SourcedContract:
    """The live env goes before the run's files: every rank has it, and it knows the order of its joints."""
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


def clip_of_runner(runner: Any) -> Path | None:
    folder = runner.logger.log_dir
    return trained_clip(_live_settings(runner.env) or ({} if folder is None else env_of_run(Path(folder, "params"))))


def _live_settings(env: Any) -> Settings | None:
    """What a manager-based env of mjlab or Isaac Lab would write to `env.yaml`. None for any other env."""
    config: Any = env.cfg
    if not (hasattr(config, "observations") and is_dataclass(type(config))):
        return None
    return _plain(config.to_dict() if hasattr(config, "to_dict") else asdict(config))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if callable(value) and not isinstance(value, str):
        return getattr(value, "__name__", type(value).__name__)
    return value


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
    check_policy_input(policy, env)  # Now: in an evaluation, a wrong contract would only be logged.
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
