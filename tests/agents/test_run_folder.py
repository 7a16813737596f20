"""A run keeps its best checkpoint true, loses no epoch to a signal, and touches nothing that is not its own."""

import shutil
import signal
from pathlib import Path

import pytest

import protomotions_eval as pe
from agents import demo
from agents.config import TrainConfig
from agents.ppo import PpoAgent
from agents.trainer import train
from motion_lib.demo import demo_clips
from protomotions_eval.cli import main
from protomotions_eval.model.motions import save_library
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER, Checkpoint
from tests.support.helpers import swaying
from tests.support.training import LIBRARY, everything, make_trainer, small

pytestmark = pytest.mark.slow

CHECKPOINTS = ("best.safetensors", "last.safetensors")
SHORT, LONG = swaying(0, 3), [swaying(1, 70), swaying(2, 70)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def counters(file):
    return Checkpoint.read(file).header.trainer["counters"]


def spoil(file):
    """Damages the policy, so that the robot stays up for only a few steps."""
    checkpoint = Checkpoint.read(file)
    checkpoint.tensors["model.policy.module.head.6.bias"] += 3
    file.write_bytes(checkpoint.to_bytes())


@pytest.mark.parametrize("change", ["clips", "validation", "settings"])
@pytest.mark.parametrize("spoiled", CHECKPOINTS)
def test_best_is_chosen_again_when_the_run_is_scored_on_something_else(tmp_path, change, spoiled):
    def run(clips, validation=None, **evaluator):
        evaluator |= {"repeats": 1, "criteria": "fall"}
        config = TrainConfig(sim="mujoco", num_envs=4, init_from=SHIPPED_TRACKER, epochs=1, evaluator=evaluator)
        train(config, tmp_path, pe.MotionLib(clips, 50.0), validation and pe.MotionLib(validation, 50.0))

    everything_scored = [SHORT, *LONG]
    run(everything_scored, max_steps=3) if change == "settings" else run([SHORT])
    assert counters(tmp_path / "best.safetensors")["best_success_rate"] == 1
    spoil(tmp_path / spoiled)
    run([SHORT], everything_scored) if change == "validation" else run(everything_scored)

    best, last = (
        pe.score(tmp_path / name, everything_scored, sim="mujoco", repeats=1, criteria="fall").success_rate
        for name in CHECKPOINTS
    )
    assert best == 1 == counters(tmp_path / "best.safetensors")["best_success_rate"]
    assert (last < 1) == (spoiled == "last.safetensors")


def test_a_rate_on_easier_clips_does_not_keep_later_checkpoints_from_being_best(tmp_path):
    train(small(epochs=1), tmp_path, pe.MotionLib([LIBRARY.clip(1)], 50.0))
    trainer = train(small(epochs=2), tmp_path, LIBRARY)
    best = counters(tmp_path / "best.safetensors")
    assert best["epoch"] == 2 and best["best_success_rate"] == trainer.result.success_rate < 1


def test_choosing_best_again_leaves_no_trace_in_training(tmp_path):
    for name, max_steps in {"changed": 2, "same": None}.items():
        train(small(epochs=0, **{"evaluator.max_steps": max_steps}), tmp_path / name, LIBRARY)
    first_best = (tmp_path / "changed/best.safetensors").read_bytes()
    for name in ("changed", "same"):
        train(small(epochs=1), tmp_path / name, LIBRARY)
    (tmp_path / "changed/best.safetensors").write_bytes(first_best)
    changed, same = (train(small(epochs=2), tmp_path / name, LIBRARY) for name in ("changed", "same"))
    assert everything(changed) == everything(same)


def test_a_deleted_best_is_written_again(tmp_path):
    train(small(epochs=1), tmp_path, LIBRARY)
    (tmp_path / "best.safetensors").unlink()
    train(small(epochs=1), tmp_path, LIBRARY)
    assert counters(tmp_path / "best.safetensors")["epoch"] == 1


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(small(epochs=1, **{"evaluator.reweighting": None}), folder, LIBRARY)
    return folder


@pytest.mark.parametrize(
    ("removed", "settings", "message"),
    [
        (["last.safetensors"], {}, "best.safetensors: a new run would replace it"),
        (["last.safetensors"], {"init_from": "best.safetensors"}, "would replace this input"),
        (CHECKPOINTS, {}, "eval: this run did not write"),
        ([], {"init_from": "best.safetensors"}, "would replace this input"),
        ([], {"only": "eval/failed_clips.txt"}, "would replace this input"),
        ([], {"init_from": SHIPPED_TRACKER}, "started from scratch"),
        ([], {"seed": 1}, "another seed"),
        ([], {"validation_motions": "validation"}, "would replace this input"),
        ([], {"validation_motions": "elsewhere"}, "validation: this run did not write"),
        ([], {"clips": [swaying(99, 9)], "evaluator.reweighting": None}, "its run is on other clips"),
    ],
)
def test_a_run_that_would_replace_what_is_not_its_own_is_refused(
    finished, tmp_path, monkeypatch, removed, settings, message
):
    monkeypatch.chdir(shutil.copytree(finished, tmp_path / "run"))
    Path("validation").mkdir()
    Path("validation/episodes.csv").write_text("the user's")
    for name in removed:
        Path(name).unlink()
    before, settings = contents(tmp_path), dict(settings)
    library = pe.MotionLib(settings.pop("clips"), 50.0) if "clips" in settings else LIBRARY
    with pytest.raises(pe.InputError, match=message):
        train(small(epochs=2, **settings), tmp_path / "run", library)
    assert contents(tmp_path) == before


def test_a_run_knows_its_init_from_by_its_content(finished, tmp_path):
    origin, out = Path(shutil.copy(finished / "last.safetensors", tmp_path)), tmp_path / "run"
    train(small(epochs=1, init_from=origin), out, LIBRARY)
    moved = origin.rename(tmp_path / "moved.safetensors")
    for epochs, path in enumerate([origin, None, moved], start=2):
        assert train(small(epochs=epochs, init_from=path), out, LIBRARY).counters.epoch == epochs
    with pytest.raises(pe.InputError, match="its run started from"):
        train(small(init_from=shutil.copy(out / "last.safetensors", moved)), out, LIBRARY)


def during_epoch(monkeypatch, epoch, act):
    calls, train_epoch = [], PpoAgent.train_epoch

    def acting(agent):
        calls.append(agent)
        if len(calls) == epoch:
            act()
        return train_epoch(agent)

    monkeypatch.setattr(PpoAgent, "train_epoch", acting)


def test_two_runs_cannot_share_a_folder(tmp_path, monkeypatch):
    refusals = []

    def second_run():
        with pytest.raises(pe.InputError) as refusal:
            train(small(epochs=1), tmp_path, LIBRARY)
        refusals.append(refusal)

    during_epoch(monkeypatch, 1, second_run)
    train(small(epochs=1), tmp_path, LIBRARY)
    assert refusals[0].match("another run is training here")


@pytest.fixture
def harmless_sigterm():
    """Keeps a SIGTERM that training does not handle from ending the whole test run."""
    previous = signal.signal(signal.SIGTERM, lambda *unused: pytest.fail("SIGTERM was not handled"))
    yield
    signal.signal(signal.SIGTERM, previous)


@pytest.mark.parametrize("epoch", [1, 2, 3], ids=["plain", "evaluated", "closing"])
@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_loses_nothing(tmp_path, monkeypatch, harmless_sigterm, epoch, number, error):
    config, handler = small(kind="recurrent", epochs=3, eval_every=2), signal.getsignal(number)
    train(config, tmp_path / "whole", LIBRARY)
    during_epoch(monkeypatch, epoch, lambda: [signal.raise_signal(number) for _ in range(2)])
    with pytest.raises(error):
        train(config, tmp_path / "broken", LIBRARY)
    assert counters(tmp_path / "broken/last.safetensors")["epoch"] == epoch
    assert signal.getsignal(number) is handler

    train(config, tmp_path / "broken", LIBRARY)
    for name in (*CHECKPOINTS, "eval/episodes.csv", "failed_motions/epoch_00000002.txt"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_a_second_ctrl_c_stops_an_evaluation_at_once_and_its_epoch_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("protomotions_eval.utils.interrupts._SECOND_PRESS_SECONDS", -1)
    trainer = make_trainer(tmp_path, small(epochs=9, eval_every=2))
    presses = [signal.SIGINT] * 2
    trainer.evaluator.on_progress = lambda now: trainer.counters.epoch and list(map(signal.raise_signal, presses))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit()
    assert counters(tmp_path / "last.safetensors")["epoch"] == 2
    assert not (tmp_path / "failed_motions").exists()


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_earlier_releases_run_resumes_under_the_settings_that_it_stored(tmp_path, release):
    folder = Path(__file__).parents[1] / "released" / release
    shutil.copy(folder / "last.safetensors", tmp_path)
    shutil.copy(folder / "last.safetensors", tmp_path / "best.safetensors")
    stored = Checkpoint.read(folder / "last.safetensors").header.trainer["config"]["evaluator"]
    words = ["train", Path(__file__).parents[2] / "configs/train.yaml", "--motions", folder / "clips.motionlib"]
    words += ["--out", tmp_path, "--sim", "mujoco", "--num-envs", 4, "--set", "variations=null"]
    for extra, repeats in [(["epochs=4"], 1), (["epochs=5"], 1), (["epochs=5", "--set", "evaluator.repeats=2"], 2)]:
        assert main([*map(str, words), "--set", *extra]) == 0
        used = Checkpoint.read(tmp_path / "best.safetensors").header.trainer["config"]["evaluator"]
        assert (used["criteria"], used["repeats"]) == (stored["criteria"], repeats)


@pytest.mark.parametrize("theirs", ["library", "text", "run", "longer run", "score"])
def test_the_demo_leaves_what_is_not_its_own(finished, tmp_path, capsys, theirs):
    clips = tmp_path / "clips.motionlib"
    if theirs == "library":
        save_library(LIBRARY, pe.g1().joint_names, clips)
    elif theirs == "text":
        clips.write_text("notes")
    elif theirs == "run":
        shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    elif theirs == "score":
        shutil.copytree(finished / "eval", tmp_path / "score")
    else:
        save_library(pe.MotionLib(demo_clips(pe.g1()), 50.0), pe.g1().joint_names, clips)
        train(small(motions=clips, epochs=0, **{"evaluator.max_steps": 1}), tmp_path)
    before = contents(tmp_path)
    assert main(["demo", "--out", str(tmp_path), "--device", "cpu"]) == 2
    assert "choose another --out" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_the_demo_resumes_its_own_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "demo_clips", lambda robot: [SHORT])
    monkeypatch.setattr(demo, "_NUM_ENVS", {"cpu": 4})
    monkeypatch.setitem(demo._SCHEDULE, "epochs", 2)
    during_epoch(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGINT))
    assert [main(["demo", "--out", str(tmp_path), "--device", "cpu"]) for _ in range(3)] == [130, 0, 0]
    assert "after epoch 1" in capsys.readouterr().out
