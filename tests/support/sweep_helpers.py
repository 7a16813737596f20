"""Checkpoints for sweeps, and a metric that kills, breaks or stalls its worker on certain actions."""

import json
import os
import pickle
import signal
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import onnx

from protomotions_eval.policies.export import METADATA_KEY
from protomotions_eval.workflows.sweep.driver import run_sweep
from protomotions_eval.workflows.sweep.worker import Worker
from tests.support.helpers import CONTRACT, JOINTS, WIDTH, mixed_clips
from tests.support.policy_exports import graph_model

KILL, RAISE, HANG, MARKED = 11.0, 12.0, 13.0, 0.25
"""Values of a checkpoint's last action. What `MARKED` does depends on the files in the working directory."""
SETTINGS = {
    "sim": "mujoco",
    "fps": 50,
    "quat_order": "wxyz",
    "modes": "nominal,execution",
    "repeats": 2,
    "max_steps": 15,
}


def write_checkpoint(path, seed=0, last_action=0.0, contract=CONTRACT):
    weights = np.random.default_rng(seed).normal(0, 0.1, (WIDTH, JOINTS)).astype(np.float32)
    bias = np.zeros(JOINTS, np.float32)
    weights[:, -1], bias[-1] = 0, last_action
    model = graph_model(
        [onnx.helper.make_node("Gemm", ["obs", "w", "b"], ["actions"])], {"w": weights, "b": bias}, WIDTH
    )
    described = {"contract": contract.model_dump(mode="json"), "context_size": 0, "noise_size": 0}
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(described)})
    Path(path).write_bytes(model.SerializeToString())
    return path


def write_inputs(folder):
    (folder / "clips").mkdir()
    for clip in mixed_clips(4):
        np.savetxt(folder / f"clips/{clip.name}.csv", clip.qpos, delimiter=",")
    write_checkpoint(folder / "first.onnx", 1)
    write_checkpoint(folder / "second.onnx", 2, MARKED)


def trap(state):
    order = state.action[:, -1].max().item()
    if order == KILL:
        with Path("kills").open("a") as kills:
            kills.write("x")
    if order == KILL or (order == MARKED and _take("kill-worker")):
        os.kill(os.getpid(), signal.SIGKILL)
    if order == RAISE:
        raise RuntimeError("an illegal memory access")
    if order == MARKED and _take("hold"):
        Path("held").write_text(str(os.getpid()))
        order = HANG
    if order == HANG:
        time.sleep(600)
    return state.action[:, 0]


def _take(name):
    try:
        Path(name).unlink()
    except FileNotFoundError:
        return False
    return True


def sweep(checkpoints=("first.onnx", "second.onnx"), out="out", motions="clips", **settings):
    return run_sweep(checkpoints, motions, out=out, custom_metrics={"trap": trap}, **SETTINGS | settings)


def all_rows(folder):
    return {str(file.parent.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("episodes.csv")}


def stamps(folder):
    """Returns each summary's inode and time, which change when it is written again."""
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in Path(folder).rglob("summary.json")}


def settled(answer):
    future = Future()
    (future.set_exception if isinstance(answer, Exception) else future.set_result)(answer)
    return future


class InlineWorker:
    def __init__(self, target):
        self.worker = Worker(pickle.loads(pickle.dumps(target)))

    def ask(self, *request):
        return settled(self.worker.answer(*request))

    def stop(self):
        pass
