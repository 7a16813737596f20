"""Real rsl_rl training on mjlab's G1 tracking task. `.ci/mjlab` runs this in an environment that has mjlab."""

import json
import runpy
import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import mjlab.tasks  # noqa: F401
import numpy as np
import pytest
import torch
from mjlab.scripts.train import TrainConfig, run_train
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg, register_mjlab_task
from mjlab.tasks.tracking.rl import MotionTrackingOnPolicyRunner
from scipy.spatial.transform import Rotation
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.integrations.rsl_rl import hook_rsl_rl
from tests.support.clip_writers import npz_fields
from tests.support.helpers import mixed_clips, mlp_policy, swaying

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

TASK, ITERATIONS = "Mjlab-Tracking-Flat-Unitree-G1", 3
TAG = "eval/joint_error/mean"


def write_clip(clip, path):
    """Writes a clip with true velocities, which mjlab reads."""
    fields = npz_fields(clip)
    rotations = [Rotation.from_quat(quats, scalar_first=True) for quats in fields["body_quat_w"]]
    turned = np.cumsum([(now * before.inv()).as_rotvec() for before, now in pairwise(rotations[:1] + rotations)], 0)
    paths = {"joint_vel": fields["joint_pos"], "body_lin_vel_w": fields["body_pos_w"], "body_ang_vel_w": turned}
    np.savez(path, **fields | {key: np.gradient(values, 1 / clip.fps, axis=0) for key, values in paths.items()})
    return path


def train(folder, clip, prepare):
    """Trains through mjlab's own script, with a task that is registered as its documentation says."""

    class Runner(MotionTrackingOnPolicyRunner):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            prepare(self)

    register_mjlab_task(
        name := f"Test-{folder.name}", load_env_cfg(TASK), load_env_cfg(TASK), load_rl_cfg(TASK), Runner
    )
    config = TrainConfig.from_task(name)
    config.env.scene.num_envs, config.env.commands["motion"].motion_file = 4, str(clip)
    short = {"max_iterations": ITERATIONS, "save_interval": 1, "num_steps_per_env": 6, "clip_actions": 5.0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # On a GPU, mjlab's own training does not repeat.
        run_train(name, replace(config, agent=replace(config.agent, logger="tensorboard", **short)), folder)
    return folder


def weights(run):
    saved = torch.load(run / f"model_{ITERATIONS - 1}.pt")
    return {(key, name): it.tolist() for key in ("actor", "critic") for name, it in saved[f"{key}_state_dict"].items()}


def curve(folder):
    return [(it.step, it.value) for it in EventAccumulator(str(folder)).Reload().Scalars(TAG)]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(swaying(0, 20), tmp_path_factory.mktemp("clip") / "sway.npz")


@pytest.fixture(scope="module")
def hooked(tmp_path_factory, clip):
    """Hooks a run with no clips or contract given. It evaluates on Warp, which mjlab uses in the same process."""
    run = SimpleNamespace(handed=[])

    def prepare(runner):
        run.runner, run.hook = runner, hook_rsl_rl(runner, every=1, on_weights=run.handed.append, sim="warp")

    run.folder = train(tmp_path_factory.mktemp("hooked"), clip, prepare)
    run.runner.logger.writer.flush()
    return run


def test_training_gives_the_same_weights_with_and_without_the_hook(tmp_path, clip, hooked):
    def evaluate_carelessly(runner):
        log = runner.logger.log
        runner.logger.log = lambda **values: (log(**values), runner.get_inference_policy())

    plain = weights(train(tmp_path / "plain", clip, lambda runner: None))
    assert len(hooked.handed) == 1 + ITERATIONS
    assert weights(hooked.folder) == plain
    assert weights(train(tmp_path / "control", clip, evaluate_carelessly)) != plain


def test_the_live_env_gives_the_contract_of_the_runs_params(hooked):
    live = hooked.hook.evaluator.env.contract
    assert live == pe.load_contract(hooked.folder).with_changes(joint_names=pe.g1().joint_names)
    assert live.action_clip == 5


def test_watch_scores_that_run_with_no_contract_and_draws_the_hooks_curve(hooked, capsys):
    assert main(["watch", str(hooked.folder), "--once", "--interval", "0", "--sim", "warp", "--device", "cpu"]) == 0
    assert f"Best of {ITERATIONS}: model_" in capsys.readouterr().out
    points = curve(hooked.folder / "watch/tensorboard")
    assert [step for step, _ in points] == list(range(ITERATIONS))
    assert len({value for _, value in points}) == ITERATIONS
    assert points == [(step, pytest.approx(value, rel=1e-5)) for step, value in curve(hooked.folder)]


def test_watch_scores_its_export_on_the_clip_that_it_embeds(tmp_path, hooked):
    shutil.copy(hooked.folder / f"{hooked.folder.name}.onnx", tmp_path / "policy.onnx")
    assert main(["watch", str(tmp_path), "--once", "--interval", "0"]) == 0
    assert curve(tmp_path / "watch/tensorboard") == [(1, pytest.approx(curve(hooked.folder)[-1][1], rel=0.05))]


@pytest.mark.parametrize("mode", ["nominal", "base_test"])
def test_warp_runs_on_mjlabs_release_and_says_that_it_is_not_repeatable(tmp_path, mode):
    on_warp = pe.score(mlp_policy(), mixed_clips(3), sim="warp", mode=mode, repeats=1, out=tmp_path)
    origin = json.loads((tmp_path / "summary.json").read_text())["provenance"]
    assert (origin["versions"]["mujoco-warp"][:5], origin["engine"], origin["repeatable"]) == ("3.11.", "warp", False)
    on_mujoco = pe.score(mlp_policy(), mixed_clips(3), sim="mujoco", mode=mode, repeats=1)
    assert on_mujoco.provenance["repeatable"]
    ours, theirs = on_warp.episodes, on_mujoco.episodes
    assert ours.primary.success.tolist() == theirs.primary.success.tolist() == [False, True, True]
    assert ours.metrics["joint_error"].means == pytest.approx(theirs.metrics["joint_error"].means, rel=0.02)


def test_the_example_starts_mjlabs_episodes_by_our_weights(tmp_path):
    clips = [swaying(1, 8, name="z_easy"), swaying(2, 15, name="hard", rise=3.5)]
    files = [write_clip(clip, tmp_path / f"{clip.name}.npz") for clip in clips]
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/mjlab_clips.py"))
    faster = write_clip(replace(clips[0], fps=60.0), tmp_path / "faster.npz")
    with pytest.raises(SystemExit, match="it has 60 frames a second"):
        example["main"]([*files, faster], tmp_path / "run", num_envs=4, iterations=2, every=1)
    runner = example["main"](files, tmp_path / "run", num_envs=4, iterations=2, every=1)
    command = runner.env.unwrapped.command_manager.get_term("motion")
    easy, hard = command.start_chances.split([9, 16])
    assert hard.sum().item() == pytest.approx(0.9 / (1 + 0.999**400) + 0.05)
    assert (easy[-1], hard[-1]) == (0, 0)

    with torch.inference_mode():  # An env at the end of the first clip must not run on into the second.
        command.start_chances.copy_(torch.arange(25) == 3)
        command.time_steps.copy_(torch.tensor([8, 7, 24, 9]))
        command.compute(runner.env.unwrapped.step_dt)
    assert command.time_steps.tolist() == [3, 8, 3, 10]
    assert pe.score(tmp_path / "run/model_1.pt", files, sim="mujoco").success_rate == 0.5
