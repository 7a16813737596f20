"""The training run of the `demo` command: it fine-tunes the shipped tracker on generated clips."""

from pathlib import Path

from agents.config import TrainConfig
from agents.launch import find_layout
from agents.run_folder import BEST, LAST, check_folder, refuse_if_in_use
from agents.trainer import train
from motion_lib import PACKED_SUFFIX
from motion_lib.demo import FPS, demo_clips
from motion_lib.errors import InputError, error_context
from motion_lib.library import MotionLib
from motion_lib.paths import user_path
from protomotions_eval.model.motions import load_motions, save_library
from protomotions_eval.model.robot import g1
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER, Checkpoint
from protomotions_eval.reporting.terminal import console
from protomotions_eval.sim import SimConfig
from protomotions_eval.sim.engines import choose_device

_NUM_ENVS = {"cuda": 4096, "cpu": 128}
_SCHEDULE = {"epochs": 40, "eval_every": 10}


def train_demo(folder: str | Path, device_name: str | None = None) -> tuple[Path, TrainConfig]:
    """Generates clips in the folder and trains on them. Returns the best checkpoint and the settings of the run."""
    screen = console()
    device = choose_device(SimConfig.load(overrides={"device": device_name}))
    layout, out = find_layout(None), user_path(folder)
    if layout.nodes * layout.ranks_per_node > 1:
        raise InputError(f"the demo runs in one process; start it without {layout.launcher}, or as a single task")
    clips, library = out / f"clips{PACKED_SUFFIX}", MotionLib(demo_clips(g1()), FPS, g1())
    settings = {"motions": clips, "device": str(device), "num_envs": _NUM_ENVS[device.type]}
    config = TrainConfig.load(overrides=settings | {"init_from": SHIPPED_TRACKER} | _SCHEDULE)
    check_folder(out, config, validating=False)
    _refuse_foreign_files(out, clips, library)
    if not clips.exists():
        save_library(library, g1().joint_names, clips)
    screen.print(f"Generated {len(library)} clips, on which to fine-tune the shipped tracker.")

    weights = train(config, out).agent.env.motion_manager.weights
    hardest = int(weights.argmax())
    screen.print(
        f"Sampled most: {library.clips[hardest].name} ({weights[hardest]:.0%}; uniform is {1 / len(library):.0%})\n"
    )
    return out / BEST, config


def _refuse_foreign_files(out: Path, clips: Path, library: MotionLib) -> None:
    """Raises if a file that the demo would write exists and does not come from an earlier demo."""
    if clips.exists() or clips.is_symlink():
        try:
            # Compare names, because generated frames may round differently on another machine.
            names = {clip.name for clip in load_motions(clips).clips}
        except InputError:
            names = set()
        if names != {clip.name for clip in library.clips}:
            raise InputError(f"{clips}: these are not the demo's clips; choose another --out")
    if not (out / LAST).exists():
        refuse_if_in_use(out / "score")
        return
    with error_context(out / LAST):
        stored = Checkpoint.read(out / LAST).header.trainer["config"]
        trained_on = [Path(path).name for path in stored["motions"] or ()]
        if trained_on != [clips.name] or not clips.exists() or not _SCHEDULE.items() <= stored.items():
            raise InputError("its run is not the demo's; choose another --out")
