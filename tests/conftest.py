import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it, and so would ours.


@pytest.fixture(scope="session")
def data():
    """Real clips and trackers, which are not ours to ship. docs/development.md lists them."""
    folder = Path(os.environ.get("PROTOMOTIONS_EVAL_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"the real clips and trackers are not in {folder}; set PROTOMOTIONS_EVAL_DATA")
    return folder


@pytest.fixture(scope="session")
def isaaclab():
    """The simulator's name. Isaac Lab lives in the environment that .ci/isaaclab builds, where it must be found."""
    if find_spec("isaaclab") is None:
        missing = pytest.fail if os.environ.get("PROTOMOTIONS_EVAL_NEEDS_ISAACLAB") else pytest.skip
        missing("Isaac Lab is not installed; .ci/isaaclab runs this test")
    return "isaaclab"


@pytest.fixture
def always_shrink(monkeypatch):
    """Makes a GPU move to a smaller batch whenever the jobs fit one. The tests' clips are too short to repay a move."""
    monkeypatch.setattr("protomotions_eval.evaluator.scheduler._RECORDING", 0)


@pytest.fixture(params=["mujoco", "warp"])
def sim(request):
    """Each simulator on its default device: Warp runs on the GPU where there is one."""
    return request.param
