"""What only a GPU can show of tasks."""

import pytest
import torch

from protomotions_eval.runtime.graph import shared_stream
from protomotions_eval.workflows.task import TaskConfig, TaskScorer
from tests.support.task_helpers import Watching

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_step_between_requests_is_one_graph_launch_and_never_waits():
    rollouts = []
    config = TaskConfig(task="touch", episodes=8, image_size=32)
    scorer = TaskScorer(config, on_progress=lambda now: rollouts.append(now.rollout))
    scorer.score(Watching("touch"))
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with (
        shared_stream(scorer.device),
        torch.profiler.profile(activities=activities) as profile,
        torch.profiler.record_function("step"),
    ):
        rollouts[0].step()
    on_host = [event for event in profile.events() if event.device_type.name == "CPU"]
    step = next(event.time_range for event in on_host if event.name == "step")
    calls = [event.name for event in on_host if step.start <= event.time_range.start <= step.end]
    assert calls.count("cudaGraphLaunch") == 1
    assert not [call for call in calls if "Synchronize" in call or "Memcpy" in call]
