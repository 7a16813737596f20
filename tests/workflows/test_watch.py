"""`watch` on real checkpoint files, as trainers write, overwrite and abandon them."""

import gc
import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.evaluator.rollout import Rollout
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER, Checkpoint
from protomotions_eval.workflows import watch as watching
from protomotions_eval.workflows.watch import iteration_of, watch
from tests.support.clip_writers import dancing, write_npz
from tests.support.helpers import mlp_policy
from tests.support.policy_writers import mjlab_env, network, rsl_rl_run, save_onnx, save_yaml

# Dies when its second checkpoint has a result and a point on the curves, but no entry in the index.
KILLED_BEFORE_THE_INDEX = """
import os, pathlib, signal, sys
from protomotions_eval.cli import main
write, saves = pathlib.Path.write_bytes, []
def write_or_die(path, content):
    saves.extend([path] * (path.name == "watch.json"))
    if len(saves) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    return write(path, content)
pathlib.Path.write_bytes = write_or_die
main(sys.argv[1:])
"""


@pytest.fixture
def run(tmp_path):
    """An mjlab run without checkpoints. Its params name its clip."""
    write_npz(dancing(seconds=0.3), tmp_path / "clip.npz")
    (folder := tmp_path / "run").mkdir()
    env = mjlab_env()
    env["commands"]["motion"]["motion_file"] = str(tmp_path / "clip.npz")
    rsl_rl_run(folder, env=env)[0].rename(tmp_path / "template.pt")
    return folder


def save_model(run, iteration, bias=0.0):
    """The larger the bias, the worse it tracks."""
    saved = torch.load(run.parent / "template.pt")
    saved["actor_state_dict"]["mlp.2.bias"] += bias
    torch.save(saved | {"iter": iteration}, path := run / f"model_{iteration}.pt")
    return path


def once(run, motions=None, **settings):
    """Returns the board, and the names of the checkpoints that were scored this time."""
    names = []
    settings = {"sim": "mujoco", "on_scored": lambda scored, _: names.append(scored.checkpoint)} | settings
    return watch(run, motions, once=True, interval=0, **settings), names


def curve(folder, tag="eval/joint_error/mean"):
    return [(it.step, it.value) for it in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars(tag)]


def between_looks(monkeypatch, *actions):
    """Each action takes the place of one wait. Ctrl-C follows the last."""
    remaining = iter(actions)

    def wait(seconds):
        if (action := next(remaining, None)) is None:
            raise KeyboardInterrupt
        action()

    monkeypatch.setattr(watching, "sleep", wait)


def nothing():
    pass


@pytest.mark.slow
def test_each_checkpoint_gets_the_result_of_score_and_the_best_is_kept(run, tmp_path, capsys):
    files = {it: save_model(run, it, bias) for it, bias in {1000: 1.0, 50: 2.0, 200: 0.0}.items()}
    save_onnx(run / "run.onnx", network())
    assert main(["watch", str(run), "--once", "--interval", "0", "--sim", "mujoco"]) == 0
    assert "Best of 3: model_200.pt (iteration 200): success 100.0%" in capsys.readouterr().out

    errors = []
    for iteration, file in sorted(files.items()):
        result = pe.score(file, tmp_path / "clip.npz", sim="mujoco", out=tmp_path / "alone")
        errors.append((iteration, pytest.approx(result.summary()["metrics"]["joint_error"]["mean"])))
        (kept,) = run.glob(f"watch/{iteration:08}-*/episodes.csv")
        assert kept.read_bytes() == (tmp_path / "alone/episodes.csv").read_bytes()
    assert curve(run / "watch") == errors

    (copy,) = run.glob("watch/*/checkpoint/*.pt")
    assert copy.read_bytes() == files[200].read_bytes()
    assert pe.load_policy(copy, copy.with_name("contract.yaml")).contract == pe.load_policy(files[200]).contract


@pytest.mark.slow
def test_a_restart_scores_only_what_is_new_and_a_late_checkpoint_takes_its_place_on_the_curve(run):
    save_model(run, 10), save_model(run, 30)
    assert once(run)[1] == ["model_10.pt", "model_30.pt"]
    os.utime(run / "model_10.pt", (1, 1))
    save_model(run, 20)
    assert once(run, num_envs=1, shrink=False)[1] == ["model_20.pt"]
    before = curve(run / "watch")
    save_model(run, 30, bias=1.0)
    assert once(run)[1] == ["model_30.pt"]
    after = curve(run / "watch")
    assert [step for step, _ in after] == [10, 20, 30]
    assert (after[:2], after[2][1] > before[2][1]) == (before[:2], True)


@pytest.mark.slow
def test_a_kill_costs_one_checkpoint_and_doubles_no_point(run):
    for iteration in (1, 2, 3):
        save_model(run, iteration)
    command = [sys.executable, "-c", KILLED_BEFORE_THE_INDEX, "watch", run, "--interval", "0", "--sim", "mujoco"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], timeout=600).returncode == -signal.SIGKILL
    assert [step for step, _ in curve(run / "watch")] == [1, 2]
    assert once(run)[1] == ["model_2.pt", "model_3.pt"]
    assert [step for step, _ in curve(run / "watch")] == [1, 2, 3]
    assert not list(run.glob("watch/.writing-*"))


def test_a_file_is_not_read_while_it_grows_and_one_that_stalls_is_tried_again(run, monkeypatch):
    whole, file, events = save_model(run, 5).read_bytes(), run / "model_5.pt", []

    def grow_to(size):
        return lambda: (file.write_bytes(whole[:size]), events.append(size))

    file.unlink()
    between_looks(
        monkeypatch, grow_to(10), grow_to(500), grow_to(900), nothing, nothing, grow_to(None), nothing, nothing
    )
    with pytest.raises(KeyboardInterrupt):
        watch(run, on_scored=lambda *_: events.append("scored"), on_broken=lambda *_: events.append("broken"))
    assert events == [10, 500, 900, "broken", None, "scored"]


@pytest.mark.slow
def test_it_says_that_it_waits_and_names_the_best_on_ctrl_c(run, monkeypatch, capsys, caplog):
    between_looks(monkeypatch, lambda: (save_model(run, 1), save_model(run, 2, bias=1.0)), nothing)
    assert main(["watch", str(run), "--sim", "mujoco"]) == 130
    assert "holds no model_*.pt" in caplog.text
    assert "Best of 2: model_1.pt" in capsys.readouterr().out


def test_a_run_that_has_lost_its_clip_file_is_scored_on_the_clip_in_its_export(run, tmp_path, data):
    save_model(run, 1)
    (tmp_path / "clip.npz").unlink()
    save_onnx(run / "run.onnx", network())
    with pytest.raises(pe.InputError, match=r"(?s)pass motions.*run\.onnx"):
        once(run)
    export = shutil.copyfile(data / "g1-moves/policy/B_Fence1.onnx", run / "run.onnx")
    board, names = once(run, max_steps=2)
    assert (names, board.settings["clips"]) == (["model_1.pt"], pe.load_motions(export).digest)


def test_once_waits_for_a_file_that_grows_but_not_for_newer_ones(run, monkeypatch):
    (run / "model_1.pt").write_bytes(b"PK")
    between_looks(monkeypatch, lambda: save_model(run, 1), lambda: save_model(run, 2))
    assert once(run)[1] == ["model_1.pt"]


def test_broken_checkpoints_are_named_and_the_rest_go_on(run, capsys):
    (run / "model_0.pt").write_bytes(b"")
    narrow = {"mlp.0.weight": torch.zeros(29, 3), "mlp.0.bias": torch.zeros(29)}
    torch.save({"actor_state_dict": narrow}, run / "model_1.pt")
    save_model(run, 2), save_model(run, 3, bias=float("nan"))
    assert main(["watch", str(run), "--once", "--interval", "0", "--sim", "mujoco"]) == 2
    screen = capsys.readouterr()
    assert "model_0.pt: it is damaged" in screen.err
    assert "model_1.pt: it fails on the 154 numbers" in screen.err
    assert "Best of 2: model_2.pt" in screen.out
    assert curve(run / "watch", "eval/non_finite/failure_rate") == [(2, 0), (3, 1)]


@pytest.mark.slow
def test_our_checkpoint_that_is_overwritten_in_place_is_scored_at_each_epoch(tmp_path, monkeypatch):
    shipped, clips = Checkpoint.read(SHIPPED_TRACKER), pe.MotionLib([dancing(seconds=0.1)], 50.0)

    def save(epoch):
        header = shipped.header.model_copy(update={"trainer": {"counters": {"epoch": epoch}}})
        for name in ("best", "last"):
            (tmp_path / f"{name}.safetensors").write_bytes(replace(shipped, header=header).to_bytes())

    between_looks(monkeypatch, lambda: save(50), nothing, lambda: save(100), nothing, nothing)
    with pytest.raises(KeyboardInterrupt):
        watch(tmp_path, clips, sim="mujoco")
    assert [step for step, _ in curve(tmp_path / "watch")] == [50, 100]
    assert len(json.loads((tmp_path / "watch/watch.json").read_text())["scored"]) == 2


@pytest.mark.slow
def test_an_export_without_a_number_counts_up_even_if_only_its_external_weights_change(run):
    file, graphs = run / "exported/policy.onnx", []
    for gain in (1.0, 2.0):
        file.with_name("policy.onnx.data").unlink(missing_ok=True)
        external = {"save_as_external_data": True, "location": "policy.onnx.data", "size_threshold": 0}
        graphs.append(save_onnx(file, network(gain=gain), **external).read_bytes())
        assert once(run, pattern="**/*.onnx")[1] == ["exported/policy.onnx"]
    assert graphs[0] == graphs[1]
    assert [step for step, _ in curve(run / "watch")] == [1, 2]


@pytest.mark.parametrize(
    ("name", "iteration"),
    [("model_0500", 500), ("policy-7", 7), ("iter12", 12), ("3", 3), ("g1", None), ("2026-01-31_10-00-30", None)],
)
def test_the_iteration_in_a_name(name, iteration):
    assert iteration_of(Path(f"run/{name}.onnx"), mlp_policy()) == iteration
    assert iteration_of(Path(name, f"{name}.onnx"), mlp_policy()) is None


@pytest.mark.slow
def test_scores_of_other_clips_or_settings_are_not_mixed_in(run, tmp_path):
    save_model(run, 1)
    once(run)
    index = (run / "watch/watch.json").read_bytes()
    write_npz(dancing(1, seconds=0.3), tmp_path / "other.npz")
    for key, settings in {
        "clips": {"motions": tmp_path / "other.npz"},
        "criteria": {"criteria": "fall"},
        "mode": {"mode": "base_test"},
        "sim": {"sim": "warp", "device": "cpu"},
        "contract": {"contract": save_yaml(tmp_path / "soft.yaml", {"stiffness": 10})},
    }.items():
        with pytest.raises(pe.InputError, match=f"watch: {key}.* the earlier scores.*another --out"):
            once(run, **settings)
    assert (run / "watch/watch.json").read_bytes() == index
    assert once(run, (tmp_path / "clip.npz").rename(tmp_path / "moved.npz"))[1] == []
    assert once(run, tmp_path / "other.npz", out=tmp_path / "other")[1] == ["model_1.pt"]


@pytest.mark.slow
def test_one_simulator_serves_all_checkpoints_and_nothing_piles_up(run):
    for iteration in range(4):
        save_model(run, iteration, bias=0.1 * iteration)
    alive = []

    def count(scored, board):
        kinds = Counter(map(type, gc.get_objects()))
        envs = {id(it) for it in gc.get_objects() if type(it) is pe.TrackingEnv}
        alive.append(([kinds[kind] for kind in (pe.Policy, Rollout, pe.Result)], envs))

    gc.collect()
    gc.disable()  # The collector does not see a GPU's memory, so nothing may wait for it.
    try:
        once(run, on_scored=count)
    finally:
        gc.enable()
    assert alive[1] == alive[2] == alive[3]


def test_bad_input_is_refused_with_its_fix(run, tmp_path):
    with pytest.raises(pe.InputError, match="pass --pattern"):
        once(run)
    save_model(run, 1)
    for settings, message in [
        ({"out": run}, "a folder of their own"),
        ({"pattern": "../*.pt"}, "inside the run's folder"),
        ({"pattern": "./"}, "inside the run's folder"),
        ({"pattern": "**.pt"}, "whole folders"),
        ({"contract": "mjlba"}, "no such contract"),
        ({"save_rollouts": "a.motionlib"}, "would overwrite save_rollouts"),
        ({"on_scored": lambda *_: once(run)}, "another watch is writing here"),
    ]:
        with pytest.raises(pe.InputError, match=message):
            once(run, **settings)
    with pytest.raises(pe.InputError, match="no such folder"):
        once(tmp_path / "nowhere")
    (tmp_path / "clip.npz").unlink()
    with pytest.raises(pe.InputError, match="pass motions"):
        once(run, out=tmp_path / "fresh")


@pytest.mark.slow
def test_scores_from_before_and_after_a_change_of_the_runs_contract_are_not_ranked_together(run):
    def change_the_gains():
        env = mjlab_env()
        env["commands"]["motion"]["motion_file"] = str(run.parent / "clip.npz")
        env["actions"]["joint_pos"]["scale"] = 0.123
        save_yaml(params, env)

    params = run / "params" / "env.yaml"
    original = params.read_text()
    save_model(run, 0)
    save_model(run, 10, bias=0.1)
    with pytest.raises(pe.InputError, match=r"another contract than .*model_0\.pt has now"):
        once(run, on_scored=lambda scored, board: change_the_gains())
    with pytest.raises(pe.InputError, match="another contract"):  # On a restart too, before anything is scored.
        once(run, pattern="model_0.pt")
    (run / "model_0.pt").rename(run / "moved")
    with pytest.raises(pe.InputError, match=r"another contract than .*model_10\.pt has now"):
        once(run)
    params.write_text(original)
    assert once(run)[1] == ["model_10.pt"]


def test_a_new_best_removes_the_earlier_copy_and_not_the_users_files_beside_it(run):
    settings = {"once": True, "interval": 0, "sim": "mujoco", "repeats": 1}
    save_model(run, 1, bias=3.0)
    earlier = pe.watch(run, **settings).best_checkpoint
    (mine := earlier.with_name("policy.onnx")).write_text("mine")
    save_model(run, 2)
    assert pe.watch(run, **settings).best.iteration == 2
    assert list(earlier.parent.iterdir()) == [mine]


def test_the_runs_own_clip_plays_a_frame_a_step_as_in_training(run):
    clip = dancing(seconds=0.3)
    write_npz(replace(clip, fps=100.0), run.parent / "clip.npz")
    save_model(run, 0)
    for name, motions, steps in (("own", None, len(clip.qpos) - 1), ("given", run.parent / "clip.npz", None)):
        board, _ = once(run, motions, out=run / name, repeats=1)
        (played,) = pe.load_result(board.results_of(board.best)).columns["steps_total"]
        assert played == (steps or (len(clip.qpos) - 1) // 2)
    assert once(run, out=run / "given", repeats=1)[1] == []  # As a folder of 0.2.0, it keeps the rate that it has.


def test_played_a_frame_a_step_a_motion_file_is_the_clip_that_its_export_embeds(data):
    embedded = pe.load_motions(data / "g1-moves/policy/B_Fence1.onnx")
    file = pe.load_motions(data / "g1-moves/npz/B_Fence1.npz", frame_per_step=True)
    assert file.qpos == pytest.approx(embedded.qpos, abs=1e-5)
    joint_speeds, stored = file.qvel[:, 6:], embedded.qvel[:, 6:]
    assert (joint_speeds * stored).sum() / (stored**2).sum() == pytest.approx(1, abs=0.05)
