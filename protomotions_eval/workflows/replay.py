"""Plays one episode of a stored result again, and writes its video."""

import difflib
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from motion_lib.errors import InputError, error_context
from motion_lib.library import MotionLib
from motion_lib.paths import user_path
from protomotions_eval.integrations.loading import load_policy
from protomotions_eval.model.config import MotionsConfig
from protomotions_eval.model.contract import Contract
from protomotions_eval.model.motions import Motions, as_library, is_in_memory, load_motions
from protomotions_eval.model.robot import Robot
from protomotions_eval.policies.policy import Policy
from protomotions_eval.rendering.video import check_video_replaceable
from protomotions_eval.reporting.report import write_report
from protomotions_eval.reporting.report.page import PAGE
from protomotions_eval.results.media import add_media, check_media, read_media
from protomotions_eval.results.provenance import Provenance, differences
from protomotions_eval.results.stored import StoredResult, load_result, load_summary
from protomotions_eval.sim import SimConfig
from protomotions_eval.tasks.config import ScoreConfig
from protomotions_eval.utils.files import is_url, prepare_folder, result_lock, staging_folder
from protomotions_eval.utils.ownership import check_replaceable
from protomotions_eval.workflows.trajectories import Row, play_again
from protomotions_eval.workflows.videos import SECONDS, VideoComposer, video_path, write_episode_video

_SELECTION = {"motions", "only", "exclude", "skip_bad"}
_CLIP_KEYS = sorted(MotionsConfig.model_fields.keys() - _SELECTION)
_SETTABLE = [*SimConfig.model_fields, *_CLIP_KEYS, "robot", "custom_metrics"]


class ReplayMismatchError(InputError):
    """Raised when a replay does not reproduce the scored episode."""


@dataclass(frozen=True)
class Replay:
    """An episode that `replay` played again, and the path of its video."""

    video: Path
    caption: str
    clip: str
    repeat: int
    last_step: int
    """The step on which the replay failed the primary rule, or else its last."""
    failure: str
    """The empty string for a success."""
    qpos: np.ndarray
    """[last_step, 7 + joints], the pose after each step. A last one that is not finite is left out."""
    difference: str | None
    """How the replay differs from the result's row. None: it is the scored episode."""


def replay(
    folder: str | Path,
    clip: str,
    repeat: int | None = None,
    *,
    policy: str | Path | Policy | None = None,
    motions: Motions | None = None,
    meshes: str | Path | None = None,
    seconds: float = SECONDS,
    out: str | Path | None = None,
    allow_different: bool = False,
    **settings: Any,
) -> Replay:
    """Plays an episode of a result again, and adds its video to the result's media and page.

    Args:
        clip: Its name, or its `clip_sha256`.
        repeat: None: the first that failed, or else 0.
        policy, motions: Needed only if they have moved or had no file. They must have the recorded hashes.
        meshes: A folder of Unitree's STL files for the G1's links.
        seconds: The video's greatest length.
        out: An `.mp4` file to write instead, which leaves the result's folder as it is.
        allow_different: Whether to render a replay that is not the scored episode. Its video says so.
        settings: `robot`, `custom_metrics`, and the keys of `score` that choose the simulator or read clips.

    Raises:
        ReplayMismatchError: If the replay does not end on the row's step, or has other errors on the way.
    """
    folder, out = user_path(folder), None if out is None else user_path(out)
    if not 0 < seconds < math.inf:
        raise InputError(f"seconds is {seconds:g}; give a length above 0")
    if out is not None and (out.suffix.lower() != ".mp4" or out.is_dir()):
        raise InputError(f"{out}: expected the name of a file that ends in .mp4")
    result = load_result(folder)
    origin = result.provenance
    if "task" in origin:
        raise InputError(f"{folder}: it is the result of a task, which films its own episodes; give one of `score`")
    row = _find_row(result, clip, repeat)
    prepare_folder(folder if out is None else out.parent)
    if out is None:
        check_replaceable(folder, [PAGE])
        check_media(folder)
        read_media(folder)  # Raises on a damaged index before the episode is played.
    else:
        check_video_replaceable(out)

    config = stored_config(origin, settings)
    robot, policy = stored_robot(origin, config), stored_policy(origin, policy)
    library = library_with(row, origin, motions, policy, robot, config)
    composer = VideoComposer(robot, config, library.fps, None if meshes is None else Path(meshes))
    (trajectory,) = play_again(policy, library, config, [row])
    if (difference := row.difference(trajectory.row)) and not allow_different:
        raise ReplayMismatchError(
            f"{row.clip}, repeat {row.repeat}, did not repeat: {difference}. "
            f"{_likely_cause(origin, trajectory.provenance)}; pass --allow-different to film this other episode"
        )

    video = out or video_path(folder, row, trajectory)
    if out is None:
        # The video is staged, because another process may replace the result and write a video of the same name.
        with staging_folder(prepare_folder(video.parent)) as staging:
            item = write_episode_video(composer, row, trajectory, staging / video.name, seconds)
            with result_lock(folder):
                if load_summary(folder) != result.summary:
                    raise InputError(f"{folder}: another result has replaced this one; replay the episode again")
                (staging / video.name).replace(video)
                add_media(folder, [item])
                write_report(folder, result)
    else:
        item = write_episode_video(composer, row, trajectory, video, seconds)
    played, qpos = trajectory.row, trajectory.qpos[1 : trajectory.row.last_step + 1]
    return Replay(video, item.caption, row.clip, row.repeat, played.last_step, played.failure, qpos, difference)


def _find_row(result: StoredResult, clip: str, repeat: int | None) -> Row:
    columns = result.columns
    scored_as = {alias: name for name, aliases in result.summary["duplicates"].items() for alias in aliases}
    rows = np.flatnonzero((columns["clip"] == clip) | (columns["clip_sha256"] == clip))
    if not len(rows) and clip in scored_as:
        rows = np.flatnonzero(columns["clip"] == scored_as[clip])
    if not len(rows):
        close = difflib.get_close_matches(clip, {*columns["clip"].tolist(), *scored_as}, n=1)
        fix = f"did you mean {close[0]!r}?" if close else "episodes.csv lists the names"
        raise InputError(f"{result.folder}: it has no clip {clip!r}; {fix}")
    if len(set(columns["clip_sha256"][rows])) > 1:
        raise InputError(f"{result.folder}: several clips are named {clip!r}; give the clip_sha256 of one instead")
    if repeat is None:
        return Row.at(columns, rows[columns["success"][rows].argmin()])
    if repeat not in (repeats := columns["repeat"][rows].tolist()):
        raise InputError(f"{result.folder}: {clip!r} has no repeat {repeat}; choose from 0 to {max(repeats)}")
    return Row.at(columns, rows[repeats.index(repeat)])


def _likely_cause(origin: Provenance, replayed: Provenance) -> str:
    then, now = ({"engine": it["engine"], "device": it["device"]} | it.get("versions", {}) for it in (origin, replayed))
    if changes := ", ".join(change.describe("the result", "the replay") for change in differences(then, now)):
        return f"Episodes repeat only with the same engine, kind of device and versions, and {changes}"
    if not origin["repeatable"]:
        return "The result says that its run is not repeatable to the bit"
    return "The robot's MJCF, this package's code or the result's files may have changed"


def checked(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings, and refuses any that would change the episode instead of where and how it runs."""
    if closed := [key for key in settings if key.partition(".")[0] not in _SETTABLE]:
        raise InputError(f"a replay cannot set {closed[0]!r}; it takes only {', '.join(_SETTABLE)}")
    return settings


def stored_config(origin: Provenance, settings: dict[str, Any]) -> ScoreConfig:
    """Returns the config that plays the result's episodes again under its primary rule."""
    evaluator, reading = origin["evaluator"], motions["settings"] if (motions := origin.get("motions")) else {}
    primary = evaluator["criteria"][0]
    needed = primary["limits"].keys() & evaluator.get("custom_metrics", {})
    if missing := sorted(needed - settings.get("custom_metrics", {}).keys()):
        raise InputError(f"the rule limits your own metric {missing[0]!r}; in Python, pass it in custom_metrics")
    sim, *remarks = origin["engine"].split("-")  # As in `isaaclab-physx-attached`.
    stored = {
        **{key: value for key, value in evaluator.items() if key != "reweighting"},
        **{key: value for key, value in reading.items() if key not in _SELECTION},
        **{"criteria": [primary], "extra_metrics": (), "custom_metrics": {}, "save_rollouts": None},
        "robot": origin.get("robot_path"),
        "sim": sim,
        "isaac_physics": "physx" if "physx" in remarks and settings.get("sim", sim) == sim else "newton",
        "room": origin.get("room", {}),
        "device": "cpu" if origin["device"].startswith("CPU") else None,
    }
    if "robot" not in settings and (robot := origin.get("robot_path")) is not None:
        _check_exists(robot, "--robot")
    return ScoreConfig.load(overrides=stored | checked(settings))


def stored_robot(origin: Provenance, config: ScoreConfig) -> Robot:
    robot = config.load_robot()
    for change in differences(origin.get("robot", {}) | {"model": None}, robot.portable_identity):
        difference = change.describe("the scored robot", str(config.robot or "the G1"))
        raise InputError(f"{difference}; pass the scored one (--robot)")
    return robot


def stored_policy(origin: Provenance, given: str | Path | Policy | None) -> Policy:
    if given is None:
        given = origin.get("checkpoint_path") or origin["checkpoint"]  # Release 0.1.0 stored only the latter.
        if given is None:
            raise InputError("the scored policy had no file; in Python, pass it as policy")
        if is_url(given):  # A result may come from someone else, so a URL in it is never contacted.
            raise InputError(f"{given}: the scored policy was served; give its URL or its file with --policy")
        _check_exists(given, "--policy")
    if isinstance(given, Policy):
        policy = given
        for change in differences(origin["contract"], policy.contract.model_dump(mode="json")):
            difference = change.describe("the scored policy's contract", "this one")
            raise InputError(f"{difference}; pass the policy as it was scored")
    else:
        stored: dict[str, Any] = dict(origin["contract"])
        for block in stored.get("observations", ()):
            if own := [term["name"] for term in (block, *block.get("terms", ())) if term.get("function")]:
                raise InputError(f"the policy observes your own term {own[0]!r}; in Python, pass the Policy itself")
        with error_context("the result's contract"):
            contract = Contract.load(overrides=stored)
        policy = load_policy(given, contract)
    if policy.digest() != origin.get("checkpoint_sha256"):
        raise InputError(
            f"{policy.source or 'the policy'}: it is not the policy that was scored, whose SHA-256 is "
            f"{origin.get('checkpoint_sha256')}; pass that one (--policy)"
        )
    return policy


def library_with(
    row: Row, origin: Provenance, given: Motions | None, policy: Policy, robot: Robot, config: ScoreConfig
) -> MotionLib:
    """Returns a library that holds the row's clip. The clip is matched by its hash, so it may have been renamed."""
    fps = policy.contract.control_fps
    if is_in_memory(given):
        library = as_library(given, fps)
    else:
        paths: Any = _stored_paths(origin, policy) if given is None else given
        reading: dict[str, Any] = config.clip_settings() | {"control_fps": fps, "robot": robot, "skip_bad": True}
        by_name: dict[str, Any] = reading | {"only": [row.clip]}  # This spares reading every other file.
        with suppress(InputError):
            if _holds(library := load_motions(paths, **by_name), row):
                return library
        try:
            library = load_motions(paths, **reading)
        except InputError as error:
            raise InputError(f"{error}\nTo say where {row.clip!r} is now, pass --motions.") from None
    if not _holds(library, row):
        raise InputError(
            f"none of the clips has the frames that were scored as {row.clip!r}; pass the clip as it was (--motions), "
            "with the --fps and other clip settings of that run"
        )
    return library


def _holds(library: MotionLib, row: Row) -> bool:
    return any(clip.digest == row.clip_sha256 for clip in library.clips)


def _stored_paths(origin: Provenance, policy: Policy) -> list[str | Path]:
    if (motions := origin.get("motions")) is None:
        if "motions" not in origin and policy.source is not None and policy.source.suffix.lower() == ".onnx":
            return [policy.source]
        raise InputError("the result does not say where its clips are; pass them (--motions)")
    # A clip that is embedded in the policy's file is read from wherever that file is now.
    return [policy.source or it if it == origin.get("checkpoint_path") else it for it in motions["paths"]]


def _check_exists(path: str, flag: str) -> None:
    if not Path(path).exists():
        raise InputError(f"{path}: it is no longer there; say where it is now with {flag}")
