"""One policy on both simulators."""

import csv
import errno
import itertools
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.workflows.score import Scorer
from protomotions_eval.workflows.sim2sim import SimToSim, print_sim_to_sim, sim_to_sim
from tests.support.clip_writers import write_npz
from tests.support.commands import SCORE, contents
from tests.support.helpers import mlp_policy, swaying
from tests.support.policy_writers import mjlab_export

SIMS = ("mujoco", "warp")


@pytest.mark.slow
def test_it_keeps_each_result_and_lists_the_clips_whose_verdicts_differ(tmp_path, capsys):
    (clips := tmp_path / "clips").mkdir()
    for clip in [swaying(0, 4, name="=[b]close"), swaying(1, 6, rise=9.0), swaying(2, 1)]:
        write_npz(clip, clips / f"{clip.name}.npz")
    (policy, _), out = mjlab_export(tmp_path), tmp_path / "out"
    command = ["sim2sim", str(policy), "--motions", str(clips), "--repeats", "1", "--out", str(out)]

    # The engines agree so closely that only a limit between their two errors on a clip parts their verdicts.
    alone = {sim: pe.score(policy, clips, sim=sim, repeats=1, out=tmp_path / sim) for sim in SIMS}
    assert main(command) == 0
    assert "differ on 0 of 3 episodes" in capsys.readouterr().out
    for sim in SIMS:
        assert (out / sim / "episodes.csv").read_bytes() == (tmp_path / sim / "episodes.csv").read_bytes()
    assert (out / "differing_clips.txt").read_text() == ""

    peaks = {sim: result.episodes.metrics["global_pos_error"].maxima[0] for sim, result in alone.items()}
    passing, failing = sorted(SIMS, key=peaks.get)
    assert peaks[passing] < peaks[failing]
    rule = [{"name": "edge", "limits": {"global_pos_error": float(peaks[passing])}}]
    assert main([*command, "--set", f"criteria={json.dumps(rule)}"]) == 0
    screen = capsys.readouterr().out
    assert "differ on 1 of 3 episodes" in screen
    assert "=[b]close" in screen
    (row,) = csv.DictReader((out / "differences.csv").read_text().splitlines())
    assert (row["clip"], row[f"success/{passing}"], row[f"success/{failing}"]) == ("'=[b]close", "1", "0")
    assert row[f"failure/{failing}"] == "global_pos_error"
    assert [clip.name for clip in pe.load_motions(out / "differing_clips.txt").clips] == ["=[b]close"]
    rates = json.loads((out / "sim2sim.json").read_text())["success_rates"]
    assert rates[passing] - rates[failing] == pytest.approx(1 / 3)


def test_the_screen_has_one_row_for_a_clip_of_many_repeats(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    clips = [swaying(i, 2, name=name) for i, name in enumerate(["chancy", "same", "worse\x1b[2J"])]
    result = pe.score(mlp_policy(), clips, sim="mujoco", repeats=10)

    def failing(*rows):
        failure = np.where(np.isin(np.arange(30), rows), "anchor_ori", "")
        verdicts = {"tracking": replace(result.episodes.primary, failure=failure)}
        return replace(result, episodes=replace(result.episodes, verdicts=verdicts))

    print_sim_to_sim(SimToSim({"mujoco": failing(0, 1), "warp": failing(2, 3, *range(20, 30))}))
    lines = [re.split(r"\s{2,}", line.strip()) for line in capsys.readouterr().out.splitlines() if line.strip()]
    assert lines[-3:] == [
        [r"worse\x1b[2J", "10/10 succeed", "0/10 succeed (anchor_ori)"],
        ["chancy", "8/10 succeed (anchor_ori)", "8/10 succeed (anchor_ori)"],
        ["Fragile clips, whose repeats also differ within one simulator: 1 (chancy)"],
    ]


@pytest.mark.parametrize(
    ("owner", "step", "calls_before", "error", "status"),
    [
        (Scorer, "score", 1, KeyboardInterrupt(), 130),
        (Scorer, "score", 1, torch.OutOfMemoryError("CUDA out of memory"), 1),
        # Each simulator has three files, and so have the differences.
        *((Path, "write_bytes", calls, OSError(errno.ENOSPC, "No space left on device"), 1) for calls in (0, 3, 8)),
    ],
)
@pytest.mark.slow
def test_a_run_cut_short_leaves_the_earlier_one(
    tmp_path, monkeypatch, capsys, owner, step, calls_before, error, status
):
    words = ["sim2sim", *map(str, SCORE[1:]), "--out", str(tmp_path), "--max-steps"]
    assert main([*words, "2"]) == 0
    before, original, calls = contents(tmp_path), getattr(owner, step), itertools.count()

    def failing(*arguments):
        if next(calls) == calls_before:
            raise error
        return original(*arguments)

    monkeypatch.setattr(owner, step, failing)
    assert main([*words, "3"]) == status
    assert capsys.readouterr().err.endswith(". Earlier results and checkpoints are intact.\n")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sims": "mujoco"}, "two or more different"),
        ({"sims": "warp, warp"}, "two or more different"),
        ({"sim": "warp"}, "none in sim"),
        ({"sims": "mujoco,bullet"}, "'mujoco'"),
        ({"save_rollouts": "a.motionlib"}, "would overwrite"),
        ({"sims": "mujoco,isaaclab"}, "isaaclab is not installed"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, monkeypatch, settings, message):
    monkeypatch.setattr("protomotions_eval.sim.isaaclab.find_spec", lambda name: None)
    with pytest.raises(pe.InputError, match=message):
        sim_to_sim(mjlab_export(tmp_path)[0], [swaying(0, 3)], out=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()
