"""Stores every format of a release. Run it in that checkout: python -m tests.support.write_release FOLDER."""

import os
import shutil
import sys
from pathlib import Path

import protomotions_eval as pe
from agents.config import TrainConfig
from agents.trainer import train
from protomotions_eval.env.terms import TERMS
from protomotions_eval.model.motions import save_library
from tests.support.helpers import CONTRACT, swaying
from tests.support.hook_worker import hooked, make_runner

CLIPS, POLICY = "clips.motionlib", "last.safetensors"


def write_run():
    """A tiny policy that observes every built-in term, so that the noise of each one shows in its scores."""
    settings = {
        "motions": CLIPS,
        "device": "cpu",
        "num_envs": 3,
        "epochs": 2,
        "eval_every": 2,
        "contract": CONTRACT.with_changes(observations=list(TERMS)),
        "network": {"hidden": [4]},
        "variations": {"action_delay": [0, 0.01]},
        "ppo": {"horizon": 4, "passes": 1, "minibatches": 1},
    }
    train(TrainConfig.load(overrides=settings), "run")
    shutil.move(f"run/{POLICY}", POLICY)
    shutil.rmtree("run")


def write_results():
    noisy = {"name": "noisy", "sensor_noise": dict.fromkeys(TERMS, 2.0)}
    pe.score(POLICY, CLIPS, out="results", sim="mujoco", save_rollouts="rollouts.motionlib")
    pe.replay("results", "sway00", seconds=0.04)
    pe.score(POLICY, CLIPS, out="execution", sim="mujoco", mode="execution", repeats=4, seed=3)
    pe.score(POLICY, CLIPS, out="noisy", sim="mujoco", mode=noisy)
    pe.run_sweep({"first": POLICY}, CLIPS, out="sweep", sim="mujoco", repeats=2)
    pe.compare(["results"], out="comparison")
    pe.watch(".", CLIPS, out="watch", once=True, interval=0, sim="mujoco")
    pe.sim_to_sim(POLICY, CLIPS, out="sim2sim", sims=["mujoco", "warp"], device="cpu")


def write_hook_checkpoint():
    runner = make_runner(Path("hook"), hidden_dims=[4])
    hooked(runner, on_weights=lambda sampling: None)
    runner.learn(1)
    runner.alg.optimizer.state.clear()
    runner.save("rsl_rl.ckpt")
    shutil.rmtree("hook")


def make_portable():
    """Paths become relative to the folder. Pages are written again from the other files, so one of a kind is kept."""
    for file in Path().rglob("*"):
        is_spare_page = file.name == "report.html" and file.parent.name not in ("results", "comparison")
        if is_spare_page or file.name == ".lock" or file.parent.name == "tensorboard":
            file.unlink()
        elif file.suffix in (".json", ".html", ".txt"):
            file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    save_library(pe.MotionLib([swaying(0, 15, rise=3.5), swaying(1, 12)], 50.0), pe.g1().joint_names, Path(CLIPS))
    write_run()
    write_results()
    write_hook_checkpoint()
    make_portable()
