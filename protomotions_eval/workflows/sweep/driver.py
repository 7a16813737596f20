"""Plans a sweep, hands out the runs that are not done yet, and writes what comes back."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.table import Column, Table

from motion_lib.errors import InputError, counted
from motion_lib.paths import user_path
from protomotions_eval.model.motions import Motions, is_in_memory
from protomotions_eval.reporting.checkpoints import Checkpoint, load_checkpoint
from protomotions_eval.reporting.publishing import check_folder
from protomotions_eval.reporting.report import write_sweep_report
from protomotions_eval.reporting.terminal import cap_note, console, interval_text
from protomotions_eval.utils.config import read_yaml
from protomotions_eval.workflows.config import MAX_RUNS, SweepConfig
from protomotions_eval.workflows.sweep.folder import Run, SweepFolder, locked
from protomotions_eval.workflows.sweep.pool import Call, ProcessWorker, WorkerPool
from protomotions_eval.workflows.sweep.target import Identity, SweepTarget
from protomotions_eval.workflows.sweep.trackers import Trackers
from protomotions_eval.workflows.sweep.worker import Failure


class Success(NamedTuple):
    """A checkpoint's success in one mode under the primary rule, over all seeds and repeats."""

    rate: float
    interval_95: list[float]
    episodes: int

    def __str__(self) -> str:
        return f"{self.rate:.1%} ({interval_text(self.interval_95)})"


@dataclass(frozen=True)
class SweepResult:
    """What `run_sweep` found. `report` is the path of the sweep's page."""

    report: Path
    modes: list[str]
    success: dict[str, dict[str, Success]]
    """The success rate by label and mode. A mode is left out unless all of its seeds were scored."""
    errors: dict[str, str]
    """By label, why a checkpoint could not be scored."""
    num_scored: int
    """The number of runs that this call scored."""
    num_kept: int
    """The number of runs that were finished already."""

    def table(self) -> Table:
        """Returns a table for the terminal, with each mode's checkpoints from best to worst."""
        names = Column("Mode", overflow="fold"), Column("Checkpoint", overflow="fold")
        table = Table(*names, Column("Success (95% interval)", no_wrap=True), box=box.SIMPLE_HEAD, show_edge=False)
        for mode in self.modes:
            rates = {label: by_mode[mode].rate if mode in by_mode else -1 for label, by_mode in self.success.items()}
            for place, label in enumerate(sorted(rates, key=rates.__getitem__, reverse=True)):
                table.add_row("" if place else mode, label, str(self.success[label].get(mode, "error")))
        return table

    def lines(self) -> list[str]:
        """Returns the webhook's lines. Errors and the best checkpoints come first, since a long post is cut."""
        whole = {label: by_mode for label, by_mode in self.success.items() if label not in self.errors}
        ranked = sorted(whole, key=lambda label: -sum(success.rate for success in whole[label].values()))
        return [
            f"Sweep of {counted(len(self.success), 'checkpoint')}: success with its 95% interval",
            *(f"{label}: error: {message}" for label, message in self.errors.items()),
            *(f"{label}: " + ", ".join(f"{mode} {it}" for mode, it in whole[label].items()) for label in ranked),
        ]


def run_sweep(
    checkpoints: str | Path | Iterable[str | Path] | Mapping[str, str | Path] | None = None,
    motions: Motions | None = None,
    *,
    out: str | Path,
    config: str | Path | None = None,
    progress: bool = False,
    **settings: Any,
) -> SweepResult:
    """Scores each checkpoint in each mode with each seed, except for what `out` holds already.

    A broken checkpoint raises nothing. It is listed in the result's `errors`, and the rest go on.

    Args:
        checkpoints: Paths, or paths by label. None: the config's.
        motions: Paths, a library, or a list of clips. None: the config's.
        out: The sweep's folder.
        config: A YAML file of `SweepConfig` keys or, if there is a `task`, of `TaskSweepConfig` keys.
        progress: Whether to print a line for each run as it ends.
        settings: Such keys, which override the file's.
    """
    is_task = "task" in settings or (config is not None and "task" in read_yaml(config))
    clips: Any = motions if is_in_memory(motions) and not is_task else None
    given = {"checkpoints": checkpoints, "motions": motions if clips is None else None}
    settings |= {key: value for key, value in given.items() if value is not None}
    make_target: Callable[[SweepFolder], SweepTarget]
    if is_task:  # Only tasks need the renderer, which is slow to import.
        from protomotions_eval.workflows.sweep.cameras import CameraPolicies, TaskSweepConfig

        make_target = partial(CameraPolicies, TaskSweepConfig.load(config, settings))
    else:
        make_target = partial(Trackers, SweepConfig.load(config, settings), clips)
    with locked(user_path(out)) as folder:
        return _Sweep(make_target(folder), folder, console().print if progress else lambda line: None).run()


class _Sweep:
    def __init__(self, target: SweepTarget, folder: SweepFolder, print_line: Callable[[str], None]) -> None:
        self._target, self._folder, self._print = target, folder, print_line
        self._modes = {trial.mode.name: trial.mode.model_dump(mode="json") for trial in target.trials}
        self._seeds = list(dict.fromkeys(trial.seed for trial in target.trials))
        if len(target.trials) != len({name.casefold() for name in self._modes}) * len(self._seeds):
            raise InputError("a mode's name or a seed is given twice; give each once")
        if (runs := len(target.checkpoints) * len(target.trials)) > MAX_RUNS:
            raise InputError(f"that is {runs:,} runs and the limit is {MAX_RUNS:,}; use fewer seeds and more repeats")
        self._settings = target.settings()
        self._inputs = cache(target.read_inputs)
        self._identities: dict[str, Identity] = {}
        self._errors: dict[str, str] = {}

    def run(self) -> SweepResult:
        before = len(self._folder.done)
        kept = sum(run in self._folder.done for label in self._target.checkpoints for run in self._runs(label))
        with _pool(self._target) as pool:
            self._identify(pool)
            self._settings["engine"] = pool.machine.engine
            self._read_inputs()
            for run, made_from in self._folder.done.items():
                self._folder.refuse_other(run, self._made_from(run, made_from["control_fps"]))
            for run in (run for label in self._identities for run in self._runs(label) if run not in self._folder.done):
                check_folder(self._folder.folder_of(run))
            self._save_plan()
            self._score(pool, kept)
        success = {label: self._success(label) for label in self._target.checkpoints}
        scored = len(self._folder.done) - before
        report = write_sweep_report(self._folder.path)
        return SweepResult(report, list(self._modes), success, self._errors, scored, kept)

    def _identify(self, pool: WorkerPool) -> None:
        """Opens every checkpoint first, so that a bad file is reported at the start of the sweep."""
        calls = [Call("identify", label, server=self._target.server_of(label)) for label in self._target.checkpoints]
        for call, answer in pool.run(calls):
            if isinstance(answer, Failure):
                self._fail(call.label, answer.message)
            else:
                self._identities[call.label] = answer

    def _read_inputs(self) -> None:
        """Loads the clips at each control rate. If that fails for one rate, only its checkpoints become errors."""
        rates, refusals = {identity.control_fps for identity in self._identities.values()}, {}
        for rate in sorted(rates):
            try:
                self._inputs(rate)
            except InputError as error:
                refusals[rate] = error
                if len(refusals) == len(rates):
                    raise
        for label, identity in list(self._identities.items()):
            if identity.control_fps in refusals:
                self._fail(label, str(refusals[self._identities.pop(label).control_fps]))

    def _made_from(self, run: Run, control_fps: float) -> dict[str, Any]:
        """Returns the hashes and settings that decide the run's rows. It omits a label or mode not in this sweep."""
        own = self._identities[run.label]._asdict() if run.label in self._identities else {}
        own.pop("max_envs", None)
        mode = {"mode": self._modes[run.mode]} if run.mode in self._modes else {}
        return own | self._settings | mode | {"clips": self._inputs(control_fps).digest}

    def _score(self, pool: WorkerPool, kept: int) -> None:
        calls = self._calls(pool)
        planned, ended = sum(len(call.arguments[1]) for call in calls), 0
        self._print(f"{counted(planned, 'run')} to score, {kept:,} done already, with {pool.machine.engine}")
        if (cap := self._target.config.max_steps) is not None:
            self._print(cap_note(cap))
        for call, answer in pool.run(calls, fresh=self._target.config.fresh_process):
            if isinstance(answer, Failure):
                self._fail(call.label, answer.message)
                self._save_plan()
                continue
            identity, trials = call.arguments
            for trial, (result, media) in zip(trials, answer, strict=True):
                run, ended = Run(call.label, trial.mode.name, trial.seed), ended + 1
                self._folder.save_run(run, result, media, self._made_from(run, identity.control_fps))
                self._print(f"[{ended}/{planned}] {run.label}, {run.mode}, seed {run.seed}: {result.success_rate:.1%}")

    def _calls(self, pool: WorkerPool) -> list[Call]:
        """Batches the missing runs. A kill loses the running batches, so each holds just enough to fill its envs."""
        target, missing = self._target, {}
        for label in filter(self._identities.__contains__, target.checkpoints):
            runs = zip(target.trials, self._runs(label), strict=True)
            missing[label] = [trial for trial, run in runs if run not in self._folder.done]
        most = 1 if target.config.fresh_process else math.ceil(sum(map(len, missing.values())) / pool.size)
        by_contract: dict[str, list[Call]] = {}  # A worker rebuilds its env whenever the contract changes.
        for label, trials in missing.items():
            identity = self._identities[label]
            inputs = self._inputs(identity.control_fps)
            envs = min(pool.machine.batch_size, identity.max_envs)
            size = max(1, min(math.ceil(envs / inputs.episodes), most))
            batches = (trials[start : start + size] for start in range(0, len(trials), size))
            calls = by_contract.setdefault(identity.contract, [])
            calls += [Call("score", label, (identity, batch), inputs, target.server_of(label)) for batch in batches]
        return [call for calls in by_contract.values() for call in calls]

    def _runs(self, label: str) -> list[Run]:
        return [Run(label, trial.mode.name, trial.seed) for trial in self._target.trials]

    def _success(self, label: str) -> dict[str, Success]:
        folder, whole = self._folder, []
        for mode in self._modes:
            runs = [Run(label, mode, seed) for seed in self._seeds]
            whole += runs if all(run in folder.done for run in runs) else []
        try:
            pools = load_checkpoint(Checkpoint(label, [folder.folder_of(run) for run in whole]), None)
        except InputError as error:  # A result was damaged after it was written.
            self._fail(label, str(error))
            return {}
        rates = {mode: pools[mode].success() for mode in self._modes if mode in pools}
        return {mode: Success(it.mean, it.interval, len(pools[mode].column("repeat"))) for mode, it in rates.items()}

    def _fail(self, label: str, message: str) -> None:
        self._errors.setdefault(label, message)
        self._print(f"{label}: error: {message}")

    def _save_plan(self) -> None:
        plan = {"modes": list(self._modes), "seeds": self._seeds, "settings": self._settings}
        self._folder.save_plan(self._target.checkpoints, plan, self._errors)


@contextmanager
def _pool(target: SweepTarget) -> Iterator[WorkerPool]:
    with ExitStack() as stack:
        if target.config.uses_ray:
            from protomotions_eval.workflows.sweep.cluster import ray_workers

            pool = WorkerPool(*stack.enter_context(ray_workers(target)), target.config)
        else:
            pool = WorkerPool(partial(ProcessWorker, target), 1, target.config)
        stack.callback(pool.close)
        yield pool
