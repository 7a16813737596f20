"""Tiny inputs under the names that the docs use, and the variables that their Python snippets take as given."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.fabric import Fabric
from torch import nn

import protomotions_eval as pe
from tests.support import policy_writers as writers
from tests.support.clip_writers import write_npz
from tests.support.helpers import JOINTS, swaying

ROOT = Path(__file__).parents[2]
CLIP_NAMES = ("run_001", "spin_kick", "walk_001", "walk_004", "walk_007")
TINY_TRAINING = "epochs: 1\nnum_envs: 4\nnetwork: {hidden: [16]}\nppo: {horizon: 4, passes: 1, minibatches: 1}\n"


def write_inputs(folder):
    for name in ("clips", "held_out", "run", "wbc", "logs/run", "logs/my_run", "logs/rsl_rl/g1_tracking/my_run"):
        (folder / name).mkdir(parents=True)
    shutil.copytree(ROOT / "configs", folder / "configs")
    (folder / "run.yaml").write_text(TINY_TRAINING + "motions: clips\n")
    for seed, name in enumerate(CLIP_NAMES):
        write_npz(swaying(seed, 4), folder / f"clips/{name}.npz")
    write_npz(swaying(9, 4), folder / "held_out/wave.npz")

    # `export` replaces only its own files, so the ONNX files are exports of our checkpoints.
    for kind, names in {"recurrent": ("b", "new"), "mlp": ("policy", "a", "old", "wbc/policy")}.items():
        checkpoint = writers.our_checkpoint(folder, kind)
        for name in names:
            pe.export_policy(checkpoint, folder / f"{name}.onnx")
    shutil.copy(checkpoint, folder / "run/best.safetensors")
    for name in ("twist2", "twist2_1017_20k"):
        writers.save_onnx(folder / f"{name}.onnx", _still(1432), inputs={"obs": torch.zeros(1, 1432)})
    for name in ("logs/my_run", "logs/rsl_rl/g1_tracking/my_run", "logs/run"):
        checkpoint, _ = writers.rsl_rl_run(folder / name)
    checkpoint.rename(folder / "logs/run/model_2999.pt")


def prepare(page):
    """Adds to the working directory what this page expects an earlier command to have left there."""
    if page == "clips.md":  # It packs the failures of a score.
        write_npz(swaying(8, 12, rise=3.5), "clips/jump.npz")
    if page == "report.md":
        pe.score("policy.onnx", "clips", repeats=1, out="results")
        pe.run_sweep(["a.onnx"], "clips", repeats=1, out="sweep")


class Variables(dict):
    """The globals of a page's snippets. A variable that stands for the reader's own object is made on first use."""

    def __init__(self):
        super().__init__(__name__="__main__", pe=pe, torch=torch, SimpleNamespace=SimpleNamespace)
        self.given = {}

    def __missing__(self, name):
        if name not in self.given:
            self.given |= _MAKERS[name]()
        return self.given[name]


def _still(width):
    layer = nn.Linear(width, JOINTS, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def _rsl_rl_runner():
    pytest.importorskip("rsl_rl")
    from tests.support.hook_worker import make_runner

    runner = make_runner(Path("logs/my_run"))
    learn = runner.learn
    runner.learn = lambda iterations: learn(min(iterations, 2))
    return {"runner": runner}


def _sampler():
    return {"my_sampler": SimpleNamespace(clip_chances=torch.zeros(len(CLIP_NAMES))), "my_clip_names": CLIP_NAMES}


def _own_loop():
    library = pe.load_motions("clips")
    env = pe.TrackingEnv(library, writers.CONTRACT, pe.SimConfig(num_envs=4, device="cpu"))
    loop = {"library": library, "env": env, "contract": writers.CONTRACT, "network": _still(writers.WIDTH)}
    loop |= {"fabric": Fabric(accelerator="cpu", devices=1), "out": "runs/own", "epochs": 200}
    return loop | {"train_epoch": lambda *arguments: None, "model": None, "optimizer": None}


_MAKERS = {
    "module": lambda: {"module": _still(88)},
    "runner": _rsl_rl_runner,
    "my_sampler": _sampler,
    "network": _own_loop,
}
