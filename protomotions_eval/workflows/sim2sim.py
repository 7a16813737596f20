"""One policy on several simulators, and the clips on which they disagree."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from motion_lib.errors import InputError, counted
from motion_lib.library import ClipInfo
from motion_lib.lists import list_line
from protomotions_eval.integrations.loading import open_inputs
from protomotions_eval.model.motions import Motions
from protomotions_eval.policies.policy import Policy
from protomotions_eval.reporting.publishing import check_folder, publish_together
from protomotions_eval.reporting.terminal import cap_note, console, count_and_list, interval_text, progress_bar
from protomotions_eval.results.result import Episodes, Result
from protomotions_eval.results.stored import as_csv
from protomotions_eval.sim import SimConfig, isaaclab
from protomotions_eval.sim.engines import choose_device
from protomotions_eval.tasks.config import ScoreConfig
from protomotions_eval.utils.files import prepare_folder
from protomotions_eval.utils.ownership import check_replaceable, refuse_inputs
from protomotions_eval.workflows.score import Scorer

FORMAT_VERSION = 1
SUMMARY, TABLE, LIST = "sim2sim.json", "differences.csv", "differing_clips.txt"
_ROWS_ON_SCREEN = 20


@dataclass(frozen=True)
class SimToSim:
    """What `sim_to_sim` found: one policy's results on several simulators, and where their verdicts differ."""

    results: dict[str, Result]
    """The result by simulator. All have the same episodes, in the same order and under the same conditions."""

    @property
    def differing(self) -> np.ndarray:
        """The indices of the episodes that pass the primary rule on one simulator and fail it on another."""
        success = np.array([result.episodes.primary.success for result in self.results.values()])
        return np.flatnonzero(success.any(axis=0) & ~success.all(axis=0))

    @property
    def differing_clips(self) -> list[ClipInfo]:
        """The clips of those episodes."""
        return list(dict.fromkeys(self._episodes.clips[i] for i in self.differing))

    def columns(self) -> dict[str, np.ndarray]:
        """Returns the table of `differences.csv`."""
        episodes = self._episodes
        names = np.array([clip.name for clip in episodes.clips])
        columns = {"clip": names, "repeat": episodes.repeats, "steps_total": episodes.clip_steps}
        for sim, result in self.results.items():
            verdicts = result.episodes.primary
            columns |= {f"{field}/{sim}": getattr(verdicts, field) for field in ("success", "failure", "steps")}
        differing = self.differing
        return {name: column[differing] for name, column in columns.items()}

    def summary(self) -> dict[str, Any]:
        """Returns the content of `sim2sim.json`."""
        return {
            "format_version": FORMAT_VERSION,
            "rule": next(iter(self._episodes.verdicts)),
            "success_rates": {sim: result.success_rate for sim, result in self.results.items()},
            "num_evaluated": len(self._episodes.clips),
            "num_differing": len(self.differing),
            "differing_clips": [clip.name for clip in self.differing_clips],
        }

    @property
    def _episodes(self) -> Episodes:
        return next(iter(self.results.values())).episodes


def sim_to_sim(
    policy: str | Path | Policy,
    motions: Motions | None = None,
    *,
    sims: str | Sequence[str] = ("mujoco", "warp"),
    out: str | Path | None = None,
    config: str | Path | None = None,
    progress: bool = False,
    **settings: Any,
) -> SimToSim:
    """Scores a policy on each of `sims` in turn. The other arguments are those of `score`.

    Args:
        sims: At least two, as a list or separated by commas. `mujoco` runs on the CPU whatever the `device`.
        out: A folder for the differences, with each simulator's result files in a folder of its name.
    """
    sims = [sim.strip() for sim in sims.split(",")] if isinstance(sims, str) else list(sims)
    if "sim" in settings or len(sims) < 2 or len(set(sims)) < len(sims):
        raise InputError("name two or more different simulators in sims (--sims mujoco,warp), and none in sim")
    for sim in sims:
        SimConfig.load(overrides={"sim": sim})
    settings["sim"] = "isaaclab" if "isaaclab" in sims else sims[0]  # The isaac_* keys need this `sim` to validate.
    policy, motion_lib, options = open_inputs(ScoreConfig, policy, motions, config, settings)
    if options.save_rollouts is not None:
        raise InputError("each simulator would overwrite save_rollouts; remove it, and use `score` for one of them")
    configs = [_config_for(sim, options) for sim in sims]
    for on_sim in configs:  # A missing GPU or extra is found before the first run, not after it.
        choose_device(on_sim)
        if on_sim.sim == "isaaclab" and on_sim.isaac_scene is None:
            isaaclab.check_installed(on_sim.isaac_physics)
    if out is not None:
        out = prepare_folder(out)
        check_replaceable(out, (SUMMARY, TABLE, LIST))
        refuse_inputs(out, [LIST], dict(options))
        for sim in sims:
            check_folder(out / sim, dict(options))

    results = {}
    for sim, on_sim in zip(sims, configs, strict=True):
        with progress_bar(progress) as update:
            results[sim] = Scorer(motion_lib, on_sim, on_progress=update).score(policy)
    comparison = SimToSim(results)
    if out is not None:
        files = {
            TABLE: as_csv(comparison.columns()),
            LIST: "".join(f"{list_line(clip)}\n" for clip in comparison.differing_clips),
            SUMMARY: json.dumps(comparison.summary(), indent=2) + "\n",
        }
        publish_together(out, {out / sim: result for sim, result in results.items()}, files)
    return comparison


def print_sim_to_sim(comparison: SimToSim) -> None:
    summary, out = comparison.summary(), console()
    scores = Table("Simulator", "Success", "95% interval", "Progress", "joint_error", box=box.SIMPLE_HEAD)
    for sim, result in comparison.results.items():
        own = result.summary()
        interval, error = interval_text(own["success_interval_95"]), own["metrics"]["joint_error"]["mean"]
        shares = f"{own['success_rate']:.1%}", interval, f"{own['progress']:.1%}"
        scores.add_row(sim, *shares, "-" if error is None else f"{error:.4g} rad")
    count, total = summary["num_differing"], summary["num_evaluated"]
    out.print(scores)
    out.print(f"The verdicts under {summary['rule']} differ on {count:,} of {counted(total, 'episode')}.")
    results = list(comparison.results.values())
    episodes, cap = results[0].episodes, results[0].provenance["evaluator"]["max_steps"]
    if cap and episodes.capped.any():
        out.print(cap_note(cap))
    if not count:
        return

    # A clip has one row, however many repeats it has. Those whose success rates differ most come first.
    successes = np.array([np.bincount(episodes.motion_ids, result.episodes.primary.success) for result in results])
    gaps = np.ptp(successes, axis=0)
    differing = sorted(dict.fromkeys(episodes.motion_ids[comparison.differing]), key=lambda clip: -gaps[clip])
    clips = Table("Clip", *comparison.results, box=box.SIMPLE_HEAD)
    clips.columns[0].overflow = "fold"
    for clip in differing[:_ROWS_ON_SCREEN]:
        rows = np.flatnonzero(episodes.motion_ids == clip)
        clips.add_row(episodes.clips[rows[0]].name, *(_verdict(result.episodes, rows) for result in results))
    out.print(clips)
    if len(differing) > _ROWS_ON_SCREEN:
        out.print(f"{TABLE} has the other {counted(len(differing) - _ROWS_ON_SCREEN, 'clip')}.")
    fragile = {clip for result in results for clip in result.fragile_clips}
    if names := [clip.name for clip in comparison.differing_clips if clip in fragile]:
        out.print(f"Fragile clips, whose repeats also differ within one simulator: {count_and_list(names)}")


def _verdict(episodes: Episodes, rows: np.ndarray) -> str:
    """Describes one clip's episodes on one simulator. With several repeats, it names the most common failure."""
    verdicts, row = episodes.primary, rows[0]
    if len(rows) > 1:
        failures = Counter(filter(None, verdicts.failure[rows].tolist())).most_common(1)
        tally = f"{verdicts.success[rows].sum():,}/{len(rows):,} succeed"
        return f"{tally} ({failures[0][0]})" if failures else tally
    failure = verdicts.failure[row]
    return f"{failure} after {verdicts.steps[row]:,}/{episodes.clip_steps[row]:,} steps" if failure else "success"


def _config_for(sim: str, options: ScoreConfig) -> ScoreConfig:
    device = None if sim == "mujoco" else options.device
    scene = options.isaac_scene if sim == "isaaclab" else None
    return options.model_copy(update={"sim": sim, "device": device, "isaac_scene": scene})
