"""The Fabric loop: train, evaluate, reweight, save."""

import time
from functools import partial
from pathlib import Path

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import TensorBoardLogger

from agents.checkpoints import Counters, resume, take_checkpoint
from agents.config import TrainConfig
from agents.model import ActorCritic
from agents.ppo import PpoAgent
from motion_lib.errors import InputError, blamed_on
from motion_lib.library import MotionLib
from motion_lib.wording import counted
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.base import FrozenAgent
from protomotions_eval.evaluator.mimic import MimicEvaluator
from protomotions_eval.evaluator.periodic import PeriodicEvaluation
from protomotions_eval.motions import load_motions
from protomotions_eval.policies.checkpoint import SUFFIX, Checkpoint
from protomotions_eval.results.files import prepare_folder, remove_unfinished, write_atomically
from protomotions_eval.results.result import Result
from protomotions_eval.results.terminal import counting_bar
from protomotions_eval.runtime.state import section
from protomotions_eval.sim import choose_device

LAST, BEST = f"last{SUFFIX}", f"best{SUFFIX}"


def train(
    config: TrainConfig, out: str | Path, motion_lib: MotionLib | None = None, validation: MotionLib | None = None
) -> "Trainer":
    """Runs, or resumes, the run in `out`. Libraries that are not given are read as the config says."""
    device, out = choose_device(config), prepare_folder(out)
    logger = TensorBoardLogger(out, name="tensorboard", version="", default_hp_metric=False)
    precision = torch.get_float32_matmul_precision()
    try:
        if device.type == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32. Evaluation switches it off for itself.
        fabric = Fabric(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" and config.ranks == 1 else config.ranks,
            strategy="ddp" if config.ranks > 1 else "auto",
            loggers=logger,
        )
        fabric.launch()
        trainer = Trainer(config, fabric, out, motion_lib, validation)
        trainer.fit()
    finally:
        torch.set_float32_matmul_precision(precision)
        logger.finalize("finished")
    return trainer


class Trainer:
    def __init__(
        self,
        config: TrainConfig,
        fabric: Fabric,
        out: Path,
        motion_lib: MotionLib | None = None,
        validation: MotionLib | None = None,
    ) -> None:
        self.fabric, self.out, self.counters = fabric, out, Counters()
        self.result: Result | None = None  # Of the latest evaluation, on the validation clips if there are any.
        resuming = (out / LAST).exists()
        source = out / LAST if resuming else config.init_from
        with blamed_on(source):
            checkpoint = None if source is None else Checkpoint.read(source)
            self.config = config = config if checkpoint is None else _with_model_of(checkpoint, config)
        motion_lib = motion_lib or _load(config, config.motions)
        if validation is None and config.validation_motions is not None:
            validation = _load(config.model_copy(update={"only": None, "exclude": None}), config.validation_motions)

        seed = config.seed * 1024 + fabric.global_rank
        on_rank = config.model_copy(update={"device": str(fabric.device)})
        make_env = partial(TrackingEnv, contract=config.contract, config=on_rank, modes=[config.evaluator.mode])
        env = make_env(motion_lib, variations=config.variations, seed=seed)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(config.seed)
            sizes = env.observation.shape[1], env.state.action.shape[1]
            model = ActorCritic(config.network, config.contract, *sizes, config.ppo.initial_std)
        if checkpoint is not None:
            model.load_state_dict(section(checkpoint.tensors, "model"))
        self.agent = PpoAgent(env, model, config, fabric, seed)
        self.evaluator = MimicEvaluator(self.agent, fabric, config.evaluator)
        self.evaluations = [PeriodicEvaluation(self.evaluator, fabric, out)]
        if validation is not None:
            held_out = make_env(validation, max_envs=len(validation) * config.evaluator.repeats)
            settings = config.evaluator.model_copy(update={"reweighting": None, "save_rollouts": None})
            validator = MimicEvaluator(FrozenAgent(self.agent.policy, held_out), fabric, settings)
            self.evaluations.append(PeriodicEvaluation(validator, fabric, out, "validation"))

        self.agent.restart_episodes()  # Only now are the excluded clips known.
        if checkpoint is not None and resuming:
            with blamed_on(source):
                self.counters = resume(checkpoint, self.agent, self.evaluator.reweighter, config, fabric)
            unread = "" if config.init_from is None else f"; {config.init_from} is read only by a run in a new folder"
            fabric.print(f"Resuming {out} after epoch {self.counters.epoch}{unread}")
        if fabric.is_global_zero:
            remove_unfinished(out)

    def fit(self) -> None:
        config, counters, env = self.config, self.counters, self.agent.env
        self.fabric.print(
            f"Training on {counted(len(env.motion_lib), 'clip')} in {counted(env.num_envs, 'env')} ({env.device}), "
            f"to evaluate every {counted(config.eval_every, 'epoch')} and save every {config.save_every:,}.",
            flush=True,
        )
        with counting_bar("Epoch", counters.epoch, config.epochs, self.fabric.is_global_zero) as advance:
            while counters.epoch < config.epochs:
                scalars = self._train_epoch()
                finished = counters.epoch == config.epochs
                evaluating = counters.epoch % config.eval_every == 0
                results = [it(counters.epoch, reweight=evaluating) for it in self.evaluations if evaluating or finished]
                # After the evaluation, so that a resumed run neither repeats its reweighting nor misses it.
                if results or counters.epoch % config.save_every == 0:
                    self._save([BEST, LAST] if results and self._is_best(results[-1]) else [LAST])
                    self.fabric.print(self._status(scalars, results), flush=True)
                advance()

    def _train_epoch(self) -> dict[str, float]:
        steps, started = self.config.ppo.horizon * self.agent.env.num_envs * self.fabric.world_size, time.perf_counter()
        scalars = self.agent.train_epoch()
        scalars["env_steps_per_second"] = steps / (time.perf_counter() - started)
        self.counters.epoch += 1
        self.counters.env_steps += steps
        self.fabric.log_dict({f"train/{name}": value for name, value in scalars.items()}, self.counters.epoch)
        return scalars

    def _is_best(self, result: Result | None) -> bool:
        """Takes note of the latest result. Ties go to the newer."""
        self.result = result
        if result is None or result.success_rate < self.counters.best_success_rate:
            return False
        self.counters.best_success_rate = result.success_rate
        return True

    def _status(self, scalars: dict[str, float], results: list[Result | None]) -> str:
        rates = ("error" if result is None else f"{result.success_rate:.1%}" for result in results)
        parts = [f"{name} {rate}" for name, rate in zip(("success", "validation"), rates, strict=False)]
        parts += [f"reward {scalars['reward']:.2f}", f"{scalars['env_steps_per_second']:,.0f} env-steps/s"]
        return f"Epoch {self.counters.epoch:,}/{self.config.epochs:,}: {', '.join(parts)}"

    def _save(self, names: list[str]) -> None:
        checkpoint = take_checkpoint(self.agent, self.evaluator.reweighter, self.counters, self.config, self.fabric)
        if self.fabric.is_global_zero:
            write_atomically(self.out, dict.fromkeys(names, checkpoint.to_bytes()))


def _with_model_of(checkpoint: Checkpoint, config: TrainConfig) -> TrainConfig:
    saved = {"network": checkpoint.header.network, "contract": checkpoint.header.contract}
    for key, value in saved.items():
        if key in config.model_fields_set and getattr(config, key) != value:
            raise InputError(f"it has another {key} than the config; remove that key, or train into another folder")
    return config.model_copy(update=saved)


def _load(config: TrainConfig, paths: tuple[Path, ...] | None) -> MotionLib:
    if paths is None:
        raise InputError("there are no clips to train on; pass --motions or set motions in the config")
    return load_motions(paths, control_fps=config.contract.control_fps, **config.clip_settings())
