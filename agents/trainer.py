"""The Fabric loop: train, evaluate, reweight, save."""

import hashlib
import json
import signal
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import cast

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import TensorBoardLogger

from agents.checkpoints import Counters, RunRecord, make_checkpoint, rescored, resume
from agents.config import TrainConfig
from agents.launch import ErrorReporter, find_layout, holding_folder, launch, reported_by_rank_zero
from agents.model import ActorCritic
from agents.ppo import PpoAgent
from agents.run_folder import BEST, LAST, VALIDATION, check_folder, continuing, file_sha256, with_model_of
from motion_lib.errors import InputError, counted, error_context, printable
from motion_lib.library import MotionLib
from motion_lib.paths import user_path
from protomotions_eval.env.tracking import TrackingEnv
from protomotions_eval.evaluator.mimic import MimicEvaluator
from protomotions_eval.integrations.periodic import PeriodicEvaluation
from protomotions_eval.model.motions import load_motions
from protomotions_eval.policies.checkpoint import Checkpoint
from protomotions_eval.reporting.terminal import counting_bar
from protomotions_eval.results.result import Result
from protomotions_eval.runtime.state import section
from protomotions_eval.tasks.tracking import build_evaluator
from protomotions_eval.utils.files import remove_unfinished, write_atomically
from protomotions_eval.utils.interrupts import Interrupted, StopRequest, Terminated, stops_deferred


def train(
    config: TrainConfig,
    out: str | Path,
    motion_lib: MotionLib | None = None,
    validation: MotionLib | None = None,
    *,
    reporter: ErrorReporter = nullcontext,
) -> "Trainer":
    """Runs, or resumes, the run in `out`. Libraries that are not given are read as the config says.

    Args:
        reporter: Makes the context that reports an error. Only one rank reports, whichever ranks fail.

    Raises:
        KeyboardInterrupt, SystemExit: After Ctrl-C and SIGTERM, once the epoch is finished and saved.
    """
    out = user_path(out)
    with reported_by_rank_zero(reporter):
        logger = TensorBoardLogger(out, name="tensorboard", version="", default_hp_metric=False)
        layout = find_layout(config.ranks)
        fabric = launch(config, layout, logger)
    config = config.model_copy(update={"ranks": layout.ranks_per_node})
    precision = torch.get_float32_matmul_precision()
    with holding_folder(fabric, out, reporter):
        try:
            if fabric.device.type == "cuda":
                torch.set_float32_matmul_precision("high")  # TF32. Evaluation switches it off for itself.
            trainer = Trainer(config, fabric, out, motion_lib, validation)
            trainer.fit()
        except (Interrupted, Terminated):
            if layout.launcher is None and not fabric.is_global_zero:
                # Rank 0 gives the run's exit status. Fabric would kill rank 0 if this child's status were not 0.
                raise SystemExit(0) from None
            raise
        finally:
            torch.set_float32_matmul_precision(precision)
            logger.finalize("finished")
    return trainer


class Trainer:
    """One rank of a training run, with its agent, its evaluations and its checkpoints."""

    def __init__(
        self,
        config: TrainConfig,
        fabric: Fabric,
        out: Path,
        motion_lib: MotionLib | None = None,
        validation: MotionLib | None = None,
    ) -> None:
        self.fabric, self.out, self.counters = fabric, out, Counters()
        self.result: Result | None = None  # The latest result, on the validation clips if there are any.
        check_folder(out, config, validating=validation is not None or config.validation_motions is not None)
        self._resuming = (out / LAST).exists()
        source = out / LAST if self._resuming else config.init_from
        checkpoint = None
        if source is not None:
            with error_context(source):
                checkpoint = Checkpoint.read(source)
                config = (continuing if self._resuming else with_model_of)(checkpoint, config)
        self.config = config
        motion_lib = motion_lib or _load(config, config.motions)
        if validation is None and config.validation_motions is not None:
            validation = _load(config.model_copy(update={"only": None, "exclude": None}), config.validation_motions)

        seed = config.seed * 1024 + fabric.global_rank
        on_rank = config.model_copy(update={"device": str(fabric.device)})
        modes = [config.evaluator.mode]
        env = TrackingEnv(motion_lib, config.contract, on_rank, modes=modes, variations=config.variations, seed=seed)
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
            settings = config.evaluator.model_copy(update={"reweighting": None, "save_rollouts": None})
            validator = build_evaluator(self.agent.policy, validation, settings, sim=on_rank, fabric=fabric)
            self.evaluations.append(PeriodicEvaluation(validator, fabric, out, VALIDATION))

        self.agent.restart_episodes()  # This must follow the evaluator, which excludes clips from sampling.
        if checkpoint is not None and self._resuming:
            with error_context(source):
                self.counters = resume(checkpoint, self.agent, self.evaluator.reweighter, config, fabric)
            self._record = RunRecord.of(checkpoint)
            self._print(f"Resuming {out} after epoch {self.counters.epoch}")
        else:
            self._record = RunRecord(init_sha256=None if source is None else file_sha256(source))
        self._record.scored_on = _digest_of_scoring(self.evaluations[-1].evaluator)
        self._outdated_best = self._read_best()
        if fabric.broadcast((self._resuming, self.counters)) != (self._resuming, self.counters):
            raise InputError(f"{out}: the ranks find different runs there; choose a folder that all nodes share")
        if fabric.is_global_zero:
            remove_unfinished(out)

    def fit(self) -> None:
        """Trains to the last epoch. Ctrl-C or SIGTERM on any rank is raised on all once the epoch is saved."""
        config, counters, env = self.config, self.counters, self.agent.env
        ranks = f" on each of {self.fabric.world_size} ranks" if self.fabric.world_size > 1 else ""
        self._print(
            f"Training on {counted(len(env.motion_lib), 'clip')} in {counted(env.num_envs, 'env')} ({env.device})"
            f"{ranks}, to evaluate every {counted(config.eval_every, 'epoch')} and save every {config.save_every:,}."
        )
        with (
            stops_deferred(signal.SIGINT, signal.SIGTERM) as stop,
            counting_bar("Epoch", counters.epoch, config.epochs, self.fabric.is_global_zero) as advance,
        ):
            if not self._resuming:
                self._save([LAST])  # It is written first, so a folder without it cannot be from a run.
            self._stop_if_asked(stop)
            if counters.best_success_rate < 0:
                self._score_starting_point()
            if self._evaluation_is_due():
                self._print(self._status(self._evaluate()))
            while counters.epoch < config.epochs:
                self._stop_if_asked(stop)
                scalars = self._train_epoch()
                if self._evaluation_is_due():
                    self._save([LAST])  # An evaluation can outlast the time that a scheduler grants after SIGTERM.
                    self._stop_if_asked(stop)
                    self._print(self._status(self._evaluate(), scalars))
                elif counters.epoch % config.save_every == 0:
                    self._save([LAST])
                    self._print(self._status([], scalars))
                advance()

    def _read_best(self) -> Checkpoint | None:
        """Reads the success rate to beat from the best checkpoint. Returns the checkpoint if it must be rescored."""
        self.counters.best_success_rate = Counters.best_success_rate
        if not (self.out / BEST).exists():
            return None
        with error_context(self.out / BEST):
            best = Checkpoint.read(self.out / BEST)
            with_model_of(best, self.config)
            if RunRecord.of(best).init_sha256 not in (None, self._record.init_sha256):
                raise InputError(f"it is from another run than {LAST}; move it out of the folder")
        if RunRecord.of(best).scored_on != self._record.scored_on:
            return best
        self.counters.best_success_rate = best.header.trainer["counters"]["best_success_rate"]
        return None

    def _score_starting_point(self) -> None:
        """Makes `best` the better of the current policy and the earlier best, on the current clips and settings."""
        best, self._outdated_best = self._outdated_best, None
        if best is not None:
            policy = self.agent.policy
            current = {name: tensor.clone() for name, tensor in policy.state_dict().items()}
            try:
                policy.load_state_dict(section(best.tensors, "model.policy"))
                self.counters.best_success_rate = self.evaluations[-1].score_library().success_rate
            finally:
                policy.load_state_dict(current)
            self._print(f"{BEST} scores {self.counters.best_success_rate:.1%} on these clips and settings.")
        results = [evaluation.baseline(self.counters.epoch) for evaluation in self.evaluations]
        if self._update_best(results[-1]):
            self._save([BEST, LAST])
        elif best is not None and self.fabric.is_global_zero:
            best = rescored(best, self.counters.best_success_rate, self._record.scored_on)
            write_atomically(self.out, {BEST: best.to_bytes()})
        self._print(self._status(results))

    def _evaluation_is_due(self) -> bool:
        epoch = self.counters.epoch
        return not self._record.evaluated and (epoch % self.config.eval_every == 0 or epoch == self.config.epochs)

    def _evaluate(self) -> list[Result | None]:
        epoch = self.counters.epoch
        results = [evaluation(epoch, reweight=epoch % self.config.eval_every == 0) for evaluation in self.evaluations]
        self._record.evaluated = True  # A resumed run must neither repeat the reweighting nor miss it.
        self._save([BEST, LAST] if self._update_best(results[-1]) else [LAST])
        return results

    def _stop_if_asked(self, stop: StopRequest) -> None:
        """Saves and stops on all ranks if any of them has received a signal."""
        number = stop.number
        if self.fabric.world_size > 1:
            own = torch.tensor(number, device=self.fabric.device)
            number = int(torch.as_tensor(self.fabric.all_reduce(own, reduce_op="max")))
        if number:
            self._save([LAST])
            self.fabric.barrier()  # A launcher may kill rank 0 as soon as another rank has exited.
            self._print(f"Saved after epoch {self.counters.epoch:,}. The same command resumes the run.")
            stop.number = number
            stop.raise_if_pending()

    def _train_epoch(self) -> dict[str, float]:
        steps, started = self.config.ppo.horizon * self.agent.env.num_envs * self.fabric.world_size, time.perf_counter()
        scalars = self.agent.train_epoch()
        scalars["env_steps_per_second"] = steps / (time.perf_counter() - started)
        self.counters.epoch += 1
        self.counters.env_steps += steps
        self._record.evaluated = False
        self.fabric.log_dict({f"train/{name}": value for name, value in scalars.items()}, self.counters.epoch)
        return scalars

    def _update_best(self, result: Result | None) -> bool:
        """Stores the latest result and returns whether it is the best so far. Ties go to the newer."""
        self.result = result
        if result is None or result.success_rate < self.counters.best_success_rate:
            return False
        self.counters.best_success_rate = result.success_rate
        return True

    def _status(self, results: Sequence[Result | None], scalars: dict[str, float] | None = None) -> str:
        rates = ("error" if result is None else f"{result.success_rate:.1%}" for result in results)
        parts = [f"{name} {rate}" for name, rate in zip(("success", "validation"), rates, strict=False)]
        if scalars is not None:
            parts += [f"reward {scalars['reward']:.2f}", f"{scalars['env_steps_per_second']:,.0f} env-steps/s"]
        return f"Epoch {self.counters.epoch:,}/{self.config.epochs:,}: {', '.join(parts)}"

    def _print(self, line: str) -> None:
        if self.fabric.is_global_zero:
            print(printable(line), flush=True)

    def _save(self, names: list[str]) -> None:
        reweighter = self.evaluator.reweighter
        checkpoint = make_checkpoint(self.agent, reweighter, self.counters, self._record, self.config, self.fabric)
        if self.fabric.is_global_zero:
            write_atomically(self.out, dict.fromkeys(names, checkpoint.to_bytes()))


def _digest_of_scoring(evaluator: MimicEvaluator) -> str:
    """Hashes everything that a policy's success rate depends on, which excludes the number of envs and ranks."""
    env = cast(TrackingEnv, evaluator.env)
    settings = evaluator.config.model_dump(mode="json", exclude={"reweighting", "save_rollouts", "shrink"})
    described = json.dumps([env.motion_lib.digest, env.sim.name, env.device.type, settings], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()


def _load(config: TrainConfig, paths: tuple[Path, ...] | None) -> MotionLib:
    if paths is None:
        raise InputError("there are no clips to train on; pass --motions or set motions in the config")
    return load_motions(paths, control_fps=config.contract.control_fps, **config.clip_settings())
