"""What only a GPU can show. The Warp tests of the other files also run on it where there is one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from protomotions_eval.runtime.graph import shared_stream
from tests.support.helpers import make_evaluator, mixed_clips, rows, swaying

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def host_calls_of_a_step(**settings):
    evaluator, rollouts = make_evaluator("warp", mixed_clips(), 64, **settings), []
    evaluator.on_progress = lambda now: rollouts.append(now.rollout)
    evaluator.evaluate()
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with (
        shared_stream(evaluator.env.device),
        torch.profiler.profile(activities=activities) as profile,
        torch.profiler.record_function("step"),
    ):
        rollouts[0].step()
    step = next(
        event.time_range for event in profile.events() if event.name == "step" and event.device_type.name == "CPU"
    )
    during = (event for event in profile.events() if step.start <= event.time_range.start <= step.end)
    return [event.name for event in during if event.device_type.name == "CPU"]


def test_a_step_is_one_graph_launch_and_never_waits():
    calls = host_calls_of_a_step(custom_metrics={"height": lambda state: state.qpos[:, 2]})
    assert calls.count("cudaGraphLaunch") == 1
    assert not [call for call in calls if "Synchronize" in call or "Memcpy" in call]


def test_a_function_that_waits_runs_between_two_graphs():
    calls = host_calls_of_a_step(custom_metrics={"height": lambda state: state.qpos[:, 2].cpu().cuda()})
    assert calls.count("cudaGraphLaunch") == 2
    assert "cudaStreamSynchronize" in calls


def test_two_lanes_give_the_rows_of_one():
    clips = mixed_clips()
    few, many = (rows(make_evaluator("warp", clips, envs, repeats=420).evaluate()) for envs in (1000, 4200))
    assert few == many


def test_the_trainers_precision_changes_no_row():
    expected = rows(make_evaluator("warp", mixed_clips(), 8).evaluate())
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cuda"):
            assert rows(make_evaluator("warp", mixed_clips(), 8).evaluate()) == expected
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.slow
@pytest.mark.parametrize(("joints", "claim"), [(42, "True"), (43, "False")])
def test_a_robot_is_called_repeatable_only_if_it_repeats(joints, claim):
    script = Path(__file__).parents[2] / "benchmarks" / "robots_repeat.py"
    command = [sys.executable, script, str(joints), "none", "--repeats=150", "--num-envs", "1050", "1050"]
    assert f"| {claim} |" in subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(("steps", "moves"), [(40, False), (3000, True)])
def test_by_default_the_tail_moves_only_if_that_repays_recording_a_graph(steps, moves):
    clips, sizes = [*(swaying(i, 4) for i in range(70)), swaying(99, steps)], set()
    evaluator = make_evaluator("warp", clips, 72, stop_at_failure=False)
    evaluator.on_progress = lambda now: sizes.add(now.rollout.env.num_envs)
    result = evaluator.evaluate()
    assert (sizes != {72}) == moves
    assert rows(result) == rows(make_evaluator("warp", clips, 72, stop_at_failure=False, shrink=False).evaluate())
