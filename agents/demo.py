"""The first minutes: the whole loop on generated clips."""

from pathlib import Path

from agents.config import TrainConfig
from agents.trainer import BEST, train
from motion_lib import packed
from motion_lib.demo import FPS, demo_clips
from motion_lib.library import MotionLib
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER
from protomotions_eval.results.announcing import announce
from protomotions_eval.results.files import prepare_folder, save_library
from protomotions_eval.results.terminal import console
from protomotions_eval.robot.robot import g1
from protomotions_eval.scoring import score
from protomotions_eval.sim import SimConfig, choose_device

_NUM_ENVS = {"cuda": 4096, "cpu": 128}


def run_demo(folder: str | Path, device_name: str | None = None) -> None:
    screen = console()
    device = choose_device(SimConfig.load(overrides={"device": device_name}))
    out = prepare_folder(folder)
    clips, library = out / f"clips{packed.SUFFIX}", MotionLib(demo_clips(g1()), FPS, g1())
    save_library(library, g1().joint_names, clips)
    screen.print(f"Generated {len(library)} clips, on which to fine-tune the shipped tracker.")

    settings = {
        "motions": clips,
        "device": str(device),
        "num_envs": _NUM_ENVS[device.type],
        "init_from": SHIPPED_TRACKER,
        "epochs": 40,
        "eval_every": 10,
        # Small steps, since a CPU's batch is small and noisy.
        "ppo": {"learning_rate": 1e-5, "target_kl": None, "minibatches": 2},
    }
    chances = train(TrainConfig.load(overrides=settings), out).agent.env.motion_manager.weights
    hardest = int(chances.argmax())
    screen.print(
        f"Sampled most: {library.clips[hardest].name} ({chances[hardest]:.0%}; uniform is {1 / len(library):.0%})\n"
    )

    announce(score(out / BEST, clips, out=out / "score", device=str(device), progress=True), out / "score")
    screen.print(f"For the curves: tensorboard --logdir {out}")
