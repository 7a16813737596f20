"""A full disk, Ctrl-C and too little memory, in real processes."""

import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from protomotions_eval.utils.exits import shortage_behind
from tests.support.commands import CLIPS, SCORE, contents

pytestmark = pytest.mark.slow

TRAIN = ["train", Path(__file__).parents[2] / "configs/train.yaml", *CLIPS, "--num-envs", 4]
TRAIN += ["--set", "network.hidden=[8]", "--set", "eval_every=1"]
# A shell shows both as 130. Python ends by the signal itself if that came inside an `exec`, such as a dataclass's.
INTERRUPTED = [(status, "error: interrupted. Earlier results and checkpoints are intact.") for status in (130, -2)]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def start(out, *arguments, limit=None):
    def prepare():
        if limit is not None:
            resource.setrlimit(limit[0], (limit[1], limit[1]))

    command = [sys.executable, "-m", "protomotions_eval", *map(str, arguments), "--out", out]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, preexec_fn=prepare)


def ending(process):
    errors = process.communicate(timeout=600)[1]
    # TensorBoard's writer thread prints its own error on a full disk. The command itself prints one line.
    assert errors.count("Traceback") == 0 or errors.startswith("Exception in thread")
    return process.returncode, errors.splitlines()[-1] if errors else ""


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    out = tmp_path_factory.mktemp("scored")
    assert ending(start(out, *SCORE))[0] == 0
    return out, contents(out)


def test_a_full_disk_leaves_the_earlier_result(scored):
    out, before = scored
    status, message = ending(start(out, *SCORE, "--max-steps", 3, limit=(resource.RLIMIT_FSIZE, 4000)))
    assert status == 1 and message.startswith("error: the disk is full")
    assert contents(out) == before


@pytest.mark.parametrize("seconds", [2, 4, 9])
def test_ctrl_c_leaves_the_earlier_result(scored, seconds):
    out, before = scored
    process = start(out, *SCORE, "--repeats", 20_000, "--num-envs", 16)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(seconds)
    process.send_signal(signal.SIGINT)
    assert ending(process) in INTERRUPTED
    assert contents(out) == before


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("command", ["score", "sweep", "train"])
def test_too_little_memory_leaves_the_earlier_result(scored, tmp_path, command, device):
    out, before = scored
    envs, limit = (4000, (resource.RLIMIT_DATA, 4 * 10**9)) if device == "cpu" else (262_144, None)
    words = TRAIN if command == "train" else [command, *SCORE[1:], "--repeats", envs // 4]
    huge = ["--device", device, "--sim", "warp", "--num-envs", envs, "--set", "room.constraints=8192"]
    status, message = ending(start(out if command == "score" else tmp_path, *words, *huge, limit=limit))
    assert status == 1 and "out of memory" in message and "--num-envs" in message
    assert command == "sweep" or message.startswith("error: out of memory")  # A sweep names the checkpoint first.
    assert contents(out) == before


def test_errors_that_cause_each_other_are_no_shortage():
    first, second = OSError("Input/output error"), ValueError("cannot log")
    first.__context__, second.__cause__ = second, first
    assert shortage_behind(second) is None


def test_training_survives_ctrl_c_and_a_full_disk(tmp_path):
    process = start(tmp_path, *TRAIN)
    next(line for line in process.stdout if line.startswith("Epoch 2"))
    process.send_signal(signal.SIGINT)
    assert ending(process) == (130, "error: interrupted. Earlier results and checkpoints are intact.")

    last = (tmp_path / "last.safetensors").read_bytes()
    for room in (len(last) // 2, 100):  # Too little for the checkpoint, and then even for TensorBoard's log.
        status, message = ending(start(tmp_path, *TRAIN, limit=(resource.RLIMIT_FSIZE, room)))
        assert status == 1 and message.startswith("error: the disk is full")
        assert (tmp_path / "last.safetensors").read_bytes() == last
        assert not list(tmp_path.glob(".writing-*"))
