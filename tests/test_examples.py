"""The example of a loop that is not ours, as users run it. with_mjlab.py runs the other."""

import json
import subprocess
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

EXAMPLE = Path(__file__).parents[1] / "examples/own_loop.py"
# With None in its place, importing our trainer is an error.
WITHOUT_AGENTS = (
    "import runpy, sys; sys.modules['agents'] = None; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


def test_a_plain_fabric_loop_is_evaluated_and_reweighted(tmp_path):
    command = [sys.executable, "-c", WITHOUT_AGENTS, EXAMPLE, "run", "--epochs", "4"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    assert "Epoch 4: success 67%; sampling bend_elbow 29%, fly 42%, twist 29%" in finished.stdout
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    errors = events.Scalars("eval/joint_error/mean")
    assert [it.step for it in errors] == [2, 4]
    assert errors[0].value != errors[1].value  # It is the learning network that is scored.
    assert json.loads((tmp_path / "run/eval/summary.json").read_text())["num_clips"] == 3
