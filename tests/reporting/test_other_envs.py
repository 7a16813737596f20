"""The result of an env that has no robot, none of the built-in metrics and no failure bodies."""

from dataclasses import replace

import numpy as np
import pytest

import protomotions_eval as pe
from protomotions_eval.reporting import tags
from protomotions_eval.reporting.terminal import print_result
from protomotions_eval.results.result import Verdicts
from tests.support.result_writers import made_up


def pendulum_result(success, metric="angle_error"):
    rule = {"name": "upright", "limits": {"angle_error": 0.5}}
    result = made_up(success, evaluator={"criteria": [rule]}, engine="pendulum", contract_source="Python")
    episodes = result.episodes
    episodes = replace(
        episodes,
        verdicts={"upright": Verdicts(np.where(success, "", "angle_error"), episodes.primary.steps)},
        metrics={metric: episodes.metrics["joint_error"]} if metric else {},
        failure_bodies=np.full(len(success), ""),
    )
    ours = ("robot", "room", "physics_timestep", "cpu_threads")
    provenance = {key: value for key, value in result.provenance.items() if key not in ours}
    return pe.Result(episodes, result.effort, provenance | {"contract": {"control_fps": 20.0}})


@pytest.mark.parametrize("metric", ["angle_error", None])
def test_it_is_saved_loaded_reported_and_compared(tmp_path, metric):
    for name, success in (("a", [True, True, False]), ("b", [True, False, False])):
        result = pendulum_result(success, metric)
        pe.save_result(result, tmp_path / name)
        assert pe.load_result(tmp_path / name).summary["metrics"] == result.summary()["metrics"]
        assert "angle_error" in pe.write_report(tmp_path / name).read_text()
    comparison = pe.compare([tmp_path / "a", tmp_path / "b"], out=tmp_path / "out")
    assert comparison.summary["modes"]["nominal"]["pairs"][0]["lost"] == ["clip000001"]


def test_it_is_printed_and_logged_with_its_own_metrics(capsys):
    result = pendulum_result([True, True, True, False])
    print_result(result)
    mean = result.summary()["metrics"]["angle_error"]["mean"]
    assert f"{mean:.4g}" in capsys.readouterr().out
    scalars = tags.scalars(result)
    assert (scalars["eval/angle_error/mean"], scalars["eval/angle_error/failure_rate"]) == (mean, 0.25)
    assert tags.worst_clips(result, 1).split()[1:] == ["angle_error", "clip000003"]
