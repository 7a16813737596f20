"""Scores the checkpoints of any trainer as they appear."""

import hashlib
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import sleep
from typing import Any, NamedTuple

from motion_lib.errors import InputError, error_context, printable
from motion_lib.formats.pickles import load_torch
from motion_lib.library import MotionLib
from motion_lib.paths import user_path
from motion_lib.sources import Paths
from protomotions_eval.env.robot_env import check_contract
from protomotions_eval.evaluator.config import EvaluatorConfig
from protomotions_eval.integrations.loading import load_policy
from protomotions_eval.model.motions import load_motions
from protomotions_eval.model.robot import Robot
from protomotions_eval.policies.checkpoint import SUFFIX, Checkpoint
from protomotions_eval.policies.contract_files import load_contract
from protomotions_eval.policies.policy import Policy
from protomotions_eval.policies.rsl_rl import RslActor
from protomotions_eval.policies.run_params import env_of_run, trained_clip
from protomotions_eval.sim.engines import choose_device, choose_engine
from protomotions_eval.tasks.config import ScoreConfig
from protomotions_eval.utils.files import exclusive
from protomotions_eval.workflows.score import Scorer
from protomotions_eval.workflows.scoreboard import Scoreboard, Scored

_log = logging.getLogger(__name__)

# Only the first pattern that matches is used, because mjlab exports each model_N.pt to ONNX as well.
PATTERNS = ("model_*.pt", f"*{SUFFIX}", "*.onnx", "*.pt")
# Matches the iteration in model_500, policy-500 and iter500, but nothing in policy_g1 or 2026-01-31_10-00-00.
_NUMBERED = re.compile(r"(?:^|_|[a-z][-=]|iter|step|epoch)(\d{1,18})$", re.IGNORECASE)


def _warn_of_broken(path: Path, error: InputError) -> None:
    _log.warning("not scored: %s", printable(str(error)))


def watch(
    run: str | Path,
    motions: Paths | MotionLib | None = None,
    *,
    out: str | Path | None = None,
    pattern: str | None = None,
    once: bool = False,
    interval: float = 2.0,
    on_scored: Callable[[Scored, Scoreboard], None] = lambda scored, board: None,
    on_broken: Callable[[Path, InputError], None] = _warn_of_broken,
    config: str | Path | None = None,
    **settings: Any,
) -> Scoreboard:
    """Scores each checkpoint in the folder `run` that has not been scored, and then each new one, until Ctrl-C.

    Args:
        motions: Paths or a library. None: the config's, or else the run's own clip or that in its ONNX exports.
        out: The folder for results and curves. None: `watch` in the run's folder.
        pattern: A glob inside `run`. None: the first of `model_*.pt`, `*.safetensors`, `*.onnx` and `*.pt` to match.
        once: Whether to return after the checkpoints that are there at the start.
        interval: Seconds between scans of the folder. A file is read once two scans find it unchanged.
        on_scored: Called after each score is on disk.
        on_broken: Called for a checkpoint that cannot be scored. It is tried again if it changes.
        config, settings: As for `score`.
    """
    run = user_path(run).absolute()
    if not run.is_dir():
        raise InputError(f"{run}: no such folder; give the one that the trainer saves its checkpoints in")
    if not 0 <= interval <= 86_400:
        raise InputError("the interval must be from 0 to 86,400 seconds")
    if pattern is not None:
        check_pattern(pattern)
    library = motions if isinstance(motions, MotionLib) else None
    if motions is not None:
        settings["motions"] = None if library else motions
    options = ScoreConfig.load(config, settings)
    if options.save_rollouts is not None:
        raise InputError("each checkpoint would overwrite save_rollouts; remove it, and use `score` for one of them")
    if options.contract is not None:  # A bad contract fails here once. `mjlab` stands in for the policy's own.
        load_contract(options.contract, own=partial(load_contract, "mjlab"))
    out = run / "watch" if out is None else user_path(out)
    if run.resolve().is_relative_to(out.resolve()):
        raise InputError(f"{out}: the results need a folder of their own, such as {run / 'watch'}")

    with exclusive(out, "another watch is writing here; stop it, or give another --out"):
        watcher = _Watcher(run, Scoreboard(out), options, library, on_scored, on_broken)
        scan = partial(list_checkpoints, run, pattern, avoid=out.resolve())
        found = scan()
        if not found:
            nothing = f"{run}: it holds no {pattern or ', '.join(PATTERNS)}"
            below = next((path.parent for glob in PATTERNS for path in sorted(run.glob(f"*/{glob}"))), None)
            hint = "" if below is None else f" ({below} has checkpoints)"
            if once:
                raise InputError(f"{nothing}; check the path or pass --pattern{hint}")
            _log.warning(printable(f"{nothing} yet; waiting{hint}"))
        while (waiting := {path: it for path, it in found.items() if watcher.processed.get(path) != it}) or not once:
            sleep(interval)
            unsettled = [path for path, stamp in waiting.items() if not watcher.process(path, stamp)]
            # With `once`, it waits for files that were still being written, but ignores newer ones.
            found = {path: stamp_of(path) for path in unsettled if path.exists()} if once else scan()
    return watcher.board


class _Checkpoint(NamedTuple):
    path: Path
    stamp: str
    policy: Policy
    iteration: int | None
    content: bytes


class _Watcher:
    """Scores all checkpoints with one `Scorer`. It is built for the first, since the clips need its control rate."""

    def __init__(
        self,
        run: Path,
        board: Scoreboard,
        options: ScoreConfig,
        library: MotionLib | None,
        on_scored: Callable[[Scored, Scoreboard], None],
        on_broken: Callable[[Path, InputError], None],
    ) -> None:
        self.board, self._run, self._library = board, run, library
        self._options = options.resuming(board.settings)
        self._on_scored, self._on_broken = on_scored, on_broken
        self._robot = options.load_robot()
        self._scorer: Scorer | None = None
        self.processed = {run / scored.checkpoint: scored.stamp for scored in board.scored}
        board.check_settings(_score_settings(self._options, self._robot))
        if board.scored:  # Other clips or another contract are refused even if there is nothing new to score.
            self._open_stated_clips(board.settings["control_fps"])
            self._check_earlier_contract()

    def process(self, path: Path, stamp: str) -> bool:
        """Scores the file or reports it as broken. Does neither and returns False if it is still being written."""
        if stamp_of(path) != stamp:
            return False
        checkpoint = self._read(path, stamp)
        if stamp_of(path) != stamp:
            return False
        self.processed[path] = stamp
        if isinstance(checkpoint, InputError):
            self._on_broken(path, checkpoint)
        elif checkpoint.policy.digest() not in (scored.sha256 for scored in self.board.scored):
            self._score(checkpoint)
        return True

    def _read(self, path: Path, stamp: str) -> _Checkpoint | InputError:
        try:
            policy = load_policy(path, self._options.contract)
            with error_context(path):
                check_contract(policy.contract, self._robot)
                return _Checkpoint(path, stamp, policy, iteration_of(path, policy), path.read_bytes())
        except InputError as error:
            return error
        except OSError as error:  # The trainer deleted the file between two reads.
            return InputError(f"{path}: {error.strerror}")

    def _score(self, checkpoint: _Checkpoint) -> None:
        path, policy, iteration = checkpoint.path, checkpoint.policy, checkpoint.iteration
        if self.board.scored and self.board.contract_of(self.board.scored[-1]) not in (None, policy.contract):
            self._check_earlier_contract(changed_for=path)
        scorer = self._scorer or self._start(checkpoint)  # An error here would recur for every checkpoint.
        try:
            if self._library is None and self._embedded_clips(checkpoint).digest != scorer.motion_lib.digest:
                raise InputError(f"{path}: it embeds another clip than the earlier checkpoints; pass --motions")
            result = scorer.score(policy)
        except InputError as error:
            self._on_broken(path, error if str(path) in str(error) else InputError(f"{path}: {error}"))
            return
        if iteration is None:
            iteration = 1 + max((scored.iteration for scored in self.board.scored), default=0)
        name = path.relative_to(self._run).as_posix()
        self._on_scored(self.board.add(result, name, iteration, checkpoint.stamp, checkpoint.content), self.board)

    def _check_earlier_contract(self, changed_for: Path | None = None) -> None:
        """Refuses to go on if the run's files, such as `deploy.yaml`, no longer give the contract of earlier scores.

        Checkpoints that state different contracts themselves can be ranked together. To tell the two cases apart, the
        latest scored checkpoint that is still there is read again.

        Args:
            changed_for: A new checkpoint whose contract is not the latest score's.
        """
        for scored in reversed(self.board.scored):
            earlier = self._read(self._run / scored.checkpoint, scored.stamp)
            if isinstance(earlier, _Checkpoint) and earlier.policy.digest() == scored.sha256:
                if self.board.contract_of(scored) in (None, earlier.policy.contract):
                    return
                changed_for = earlier.path
                break
        if changed_for is not None:
            raise InputError(
                f"{self.board.folder}: its scores were taken with another contract than {changed_for} has now; "
                "restore the run's files, or give another --out to score all checkpoints with the new one"
            )

    def _start(self, first: _Checkpoint) -> Scorer:
        self._open_stated_clips(first.policy.contract.control_fps)
        if self._library is None and first.path.suffix.lower() != ".onnx":
            self._library = self._clips_of_export(first.policy.contract.control_fps)
        library = self._library or self._embedded_clips(first)
        self._check_clips(library)
        self._scorer = Scorer(library, self._options)
        self._scorer.evaluator(first.policy)
        return self._scorer

    def _open_stated_clips(self, control_fps: float) -> None:
        """Loads the user's clips, or else the one that the run's params name. With neither, `_library` stays None."""
        if self._library is None:
            if self._options.motions is None and (clip := trained_clip(env_of_run(self._run / "params"))):
                # Release 0.2.0 played it at the file's own rate, and a folder that was scored so stays that way.
                as_trained = self._load(clip, control_fps).digest != self.board.settings.get("clips")
                self._options = self._options.model_copy(update={"motions": (clip,), "frame_per_step": as_trained})
            if self._options.motions is not None:
                self._library = self._load(self._options.motions, control_fps)
        if self._library is not None:
            self._check_clips(self._library)

    def _embedded_clips(self, checkpoint: _Checkpoint) -> MotionLib:
        return self._load(checkpoint.path, checkpoint.policy.contract.control_fps)

    def _clips_of_export(self, control_fps: float) -> MotionLib:
        """Loads the clip that mjlab's ONNX export embeds, for a run whose `motion_file` is on another machine."""
        problem = "there are no clips to score; pass motions (--motions)"
        if len(exports := list(self._run.glob("*.onnx"))) != 1:
            raise InputError(problem)
        try:
            return self._load(exports, control_fps)
        except InputError as error:
            raise InputError(f"{problem}. The run's export gives none: {error}") from None

    def _load(self, paths: Paths, control_fps: float) -> MotionLib:
        return load_motions(paths, control_fps=control_fps, robot=self._robot, **self._options.clip_settings())

    def _check_clips(self, library: MotionLib) -> None:
        self.board.check_settings({"clips": library.digest, "control_fps": library.fps})


def _score_settings(options: ScoreConfig, robot: Robot) -> dict[str, Any]:
    """Returns the settings that change a score, apart from the clips."""
    # A contract file is identified by its hash, so that it may move but not change.
    contract, is_file = options.contract, options.contract is not None and options.contract.is_file()
    return options.model_dump(mode="json", include=EvaluatorConfig.model_fields.keys() - {"shrink"}) | {
        "reweighting": None,
        "sim": choose_engine(options),
        "isaac_physics": options.isaac_physics,
        "device": choose_device(options).type,
        "robot": robot.portable_identity,
        "trim_start": options.trim_start,
        "contract": contract and (hashlib.sha256(contract.read_bytes()).hexdigest() if is_file else str(contract)),
    }


def list_checkpoints(run: Path, pattern: str | None, avoid: Path) -> dict[Path, str]:
    """Returns each checkpoint's stamp by path, ordered by iteration and then by modification time."""
    for candidate in PATTERNS if pattern is None else [pattern]:
        found = []
        for path in run.glob(candidate):
            hidden = any(part.startswith(".") for part in path.relative_to(run).parts)
            with suppress(FileNotFoundError):  # A trainer may delete its older checkpoints at any time.
                if path.is_file() and not hidden and not path.resolve().is_relative_to(avoid):
                    found.append((_number_in_name(path) or 0, path.stat().st_mtime_ns, path))
        if found:
            return {path: stamp_of(path) for *_, path in sorted(found)}
    return {}


def stamp_of(path: Path) -> str:
    """Returns the size and time of the file, and of the weights that torch's ONNX exporter puts beside it."""
    parts = []
    for file in (path, path.with_name(f"{path.name}.data")):
        with suppress(FileNotFoundError):
            status = file.stat()
            parts.append(f"{status.st_size}:{status.st_mtime_ns}")
    return " ".join(parts)


def iteration_of(path: Path, policy: Policy) -> int | None:
    """Returns the training iteration that the file stores, or else the number that its name ends in."""
    stored = None
    if path.suffix.lower() == SUFFIX:
        counters = Checkpoint.read(path).header.trainer.get("counters")
        stored = counters.get("epoch") if isinstance(counters, dict) else None
    elif isinstance(policy.module, RslActor):
        stored = load_torch(path).get("iter")
    return stored if isinstance(stored, int) and 0 <= stored < 10**18 else _number_in_name(path)


def check_pattern(pattern: str) -> None:
    parts = Path(pattern).parts
    if not parts or Path(pattern).is_absolute() or ".." in parts:
        raise InputError(f"the pattern {pattern!r} must lie inside the run's folder, like 'exported/*.onnx'")
    if any("**" in part and part != "**" for part in parts):
        raise InputError(f"in the pattern {pattern!r}, ** must stand for whole folders, like '**/*.pt'")


def _number_in_name(path: Path) -> int | None:
    # mjlab names its export after the run, whose name may end in a number such as a seed.
    match = None if path.stem == path.parent.name else _NUMBERED.search(path.stem)
    return None if match is None else int(match[1])
