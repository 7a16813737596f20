"""What a sweep plans, keeps and refuses. Its worker runs in this process here; test_sweep_processes has real ones."""

import io
import json
import random
import shutil
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from scipy.stats import binomtest

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.results.media import read_media
from protomotions_eval.results.stored import load_summary
from protomotions_eval.tasks import tracking
from protomotions_eval.workflows.config import SweepConfig, SweepKeys
from protomotions_eval.workflows.sweep import driver, trackers
from protomotions_eval.workflows.sweep.checkpoints import find_checkpoints
from protomotions_eval.workflows.sweep.driver import Success, SweepResult, run_sweep
from protomotions_eval.workflows.sweep.pool import Call, WorkerPool
from protomotions_eval.workflows.sweep.worker import Failure, Machine
from tests.support.helpers import CONTRACT, mixed_clips
from tests.support.sweep_helpers import (
    SETTINGS,
    InlineWorker,
    all_rows,
    settled,
    stamps,
    sweep,
    trap,
    write_checkpoint,
    write_inputs,
)
from tests.support.webhook import hook  # noqa: F401

CLIPS = ["--motions", "clips", "--fps", "50", "--quat-order", "wxyz", "--sim", "mujoco"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(driver, "ProcessWorker", InlineWorker)
    write_inputs(tmp_path)


def count_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **keywords: calls.append(args) or function(*args, **keywords))
    return calls


@pytest.mark.slow
def test_each_run_has_the_rows_that_score_gives(sim):
    result = sweep(seeds=[0, 5], sim=sim)
    rows = all_rows("out")
    assert len(rows) == result.num_scored == 8
    assert len(set(rows.values())) == 8
    settings = {key: value for key, value in SETTINGS.items() if key != "modes"} | {"sim": sim}
    for mode in ("nominal", "execution"):
        pe.score("second.onnx", "clips", out=mode, mode=mode, seed=5, custom_metrics={"trap": trap}, **settings)
        assert rows[f"second/{mode}/seed_5"] == Path(mode, "episodes.csv").read_bytes()
    success = result.success["first"]["nominal"]
    assert (success.rate, success.episodes) == (0.5, 16)
    # Each clip's first repeat is the same under both seeds, so 12 of the 16 episodes are distinct.
    assert success.interval_95 == pytest.approx(list(binomtest(6, 12).proportion_ci()))


def test_clips_are_read_once_a_rate_and_a_simulator_is_built_once_a_contract(monkeypatch):
    reads, envs = count_calls(monkeypatch, trackers, "load_motions"), count_calls(monkeypatch, tracking, "TrackingEnv")
    Path("slow.yaml").write_text("control_fps: 25")
    checkpoints = {"a": "first.onnx", "slow": "first.onnx", "b": "second.onnx"}
    result = sweep(checkpoints, contracts={"sl*": "slow.yaml"})
    assert (len(reads), len(envs), result.errors) == (2, 2, {})
    rates = [load_summary(f"out/{it}/nominal/seed_0")["provenance"]["contract"]["control_fps"] for it in checkpoints]
    assert rates == [50, 25, 50]
    # The checkpoint at another rate cannot be ranked, but has its pages. They tell two labels of one file apart.
    assert all(f"<h1>{it}</h1>" in Path(f"out/{it}/nominal/seed_0/report.html").read_text() for it in checkpoints)


def test_a_library_at_another_rate_stops_only_that_checkpoint():
    pe.pack("clips", "all.motionlib", fps=50, quat_order="wxyz")
    write_checkpoint("slow.onnx", contract=CONTRACT.with_changes(control_fps=25))
    result = run_sweep(["first.onnx", "slow.onnx"], "all.motionlib", out="out", sim="mujoco")
    assert list(all_rows("out")) == ["first/nominal/seed_0"]
    assert "packed at 50 Hz" in result.errors["slow"]
    assert run_sweep("slow.onnx", mixed_clips(2), out="other", sim="mujoco").success["slow"]["nominal"].episodes == 32


@pytest.mark.parametrize(("num_envs", "batches"), [(8, [1, 1, 1, 1]), (9, [2, 2, 2, 2]), (24, [3, 3, 3, 1])])
def test_runs_share_a_batch_only_to_fill_it(num_envs, batches):
    sweep(["first.onnx"], modes="execution", seeds=range(4), num_envs=num_envs, max_steps=2)
    notes = [load_summary(f"out/first/execution/seed_{seed}")["provenance"]["sweep"] for seed in range(4)]
    assert [note["runs_in_batch"] for note in notes] == batches
    assert all(note["start_seconds"] > 0 for note in notes)


@pytest.mark.slow
def test_more_episodes_than_one_job_table_holds_are_split(monkeypatch):
    sweep(["first.onnx"], "whole", num_envs=8)
    monkeypatch.setattr("protomotions_eval.evaluator.jobs.MAX_JOBS", 8)
    monkeypatch.setattr(trackers.Trackers, "max_episodes", 8)
    assert sweep(["first.onnx"], num_envs=8).errors == {}
    assert all_rows("out") == all_rows("whole")


@pytest.mark.slow
def test_only_new_or_missing_work_is_done_and_equals_one_sweep():
    sweep(["first.onnx"], modes="execution", seeds=[1])
    before = stamps("out")
    result = sweep(seeds=[0, 1], num_envs=5, threads=1, shrink=False)
    assert (result.num_scored, result.num_kept) == (7, 1)
    assert before.items() <= stamps("out").items()

    shutil.rmtree("out/first/nominal")
    Path("out/second/execution/seed_0/episodes.csv").unlink()
    Path("out/second/execution/seed_1/summary.json").unlink()
    Path("out/second/execution/seed_1/.writing-x").mkdir()
    Path("out/sweep.json").unlink()
    assert sweep(seeds=[0, 1]).num_scored == 4
    assert not list(Path("out").rglob(".writing*"))
    assert sweep(seeds=[0, 1]).success == sweep(seeds=[0, 1], out="whole").success
    assert all_rows("out") == all_rows("whole")


@pytest.mark.slow
def test_videos_come_back_with_their_runs_and_a_failure_to_film_loses_no_score(monkeypatch, caplog):
    monkeypatch.setattr(
        "protomotions_eval.workflows.videos.VideoComposer.steps_shown", lambda self, take, seconds: range(1)
    )
    sweep(["first.onnx"], modes="execution", seeds=[3], videos=1)
    run = Path("out/first/execution/seed_3")
    assert {item.success for item in read_media(run)} == {False, True}  # One that did not repeat would have None.
    for item in read_media(run):
        assert (run / "media" / item.file).stat().st_size and item.file in (run / "report.html").read_text()
    monkeypatch.setattr(trackers, "add_videos", lambda *arguments: 1 / 0)
    result = sweep(modes="execution", seeds=[3], videos=2)
    assert (result.num_scored, result.errors) == (1, {})
    assert "second: a run is saved without all of its videos" in caplog.text


def heavier_robot():
    for file in Path(pe.__file__).with_name("model").glob("g1.*"):
        Path(file.name).write_text(file.read_text().replace(' mass="', ' mass="1', 1))
    return {"robot": "g1.yaml"}


def written(name, text, **settings):
    Path(name).write_text(text)
    return settings


CHANGES = {
    "checkpoint is": lambda: write_checkpoint("first.onnx", 9) and {},
    "contract is": lambda: written("soft.yaml", "action_scale: 0.05", contract="soft.yaml"),
    "clips is": lambda: {"trim_end": 1},
    "clips is .* for this sweep": lambda: Path("clips/sway00.csv").rename("clips/renamed.csv") and {},
    "mode.friction is": lambda: written("ice.yaml", "friction: 0.2"),
    "robot.model_sha256 is": heavier_robot,
    "criteria is": lambda: {"criteria": "fall"},
    "repeats is 3 for this sweep and 2 for that run": lambda: {"repeats": 3},
    "max_steps is unset for this sweep and 3": lambda: {"max_steps": None},
    "engine is warp.* and mujoco on cpu": lambda: {"sim": "warp"},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_never_mixed_with_old_results(change):
    Path("ice.yaml").write_text("friction: 0.3")
    settings = {"modes": "ice.yaml", "max_steps": 3}
    sweep(["first.onnx"], **settings)
    before, settings = (stamps("out"), Path("out/sweep.json").read_text()), settings | CHANGES[change]()
    # Shared settings are also checked against the results of checkpoints that this sweep does not name.
    own = change in ("checkpoint is", "contract is")
    with pytest.raises(pe.InputError, match=f"out/first/ice/seed_0: {change}"):
        sweep(["first.onnx" if own else "second.onnx"], **settings)
    assert (stamps("out"), Path("out/sweep.json").read_text()) == before


def test_a_checkpoint_that_is_replaced_during_the_sweep_is_an_error(monkeypatch):
    load = trackers.load_motions
    monkeypatch.setattr(
        trackers, "load_motions", lambda *args, **keys: write_checkpoint("first.onnx", 9) and load(*args, **keys)
    )
    assert "changed during the sweep" in sweep(modes="nominal").errors["first"]
    assert list(all_rows("out")) == ["second/nominal/seed_0"]


@pytest.mark.parametrize("name", ["report.html", "comparison.json", "first/nominal/seed_0/summary.json"])
def test_a_users_file_is_refused_before_any_run(name):
    (mine := Path("out", name)).parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(pe.InputError, match="not a file that protomotions-eval wrote"):
        sweep()
    assert mine.read_text() == "mine" and not all_rows("out")


def test_results_that_no_sweep_wrote_are_left_alone():
    pe.score("first.onnx", mixed_clips(1), out="out/first/nominal/seed_0", sim="mujoco")
    before = stamps("out")
    for out, problem in [("out", "no sweep wrote it"), ("out/first/nominal/seed_0", "holds a single result")]:
        with pytest.raises(pe.InputError, match=problem):
            sweep(out=out)
    assert stamps("out") == before


@pytest.mark.slow
def test_the_command_reports_a_bad_file_goes_on_posts_and_recovers(capsys, hook):  # noqa: F811
    Path("<!here>.onnx").write_text("half a download")
    command = ["sweep", "best=second.onnx", "--glob", "*.onnx", *CLIPS, "--out", "out"]
    command += ["--mode", "nominal", "--mode", "base_test", "--seeds", "0,1"]
    assert main(command) == 1
    printed = capsys.readouterr()
    assert "50.0% (44.2% to 55.8%)" in printed.out
    assert "1 of 3 checkpoints could not be scored" in printed.err
    plan = json.loads(Path("out/sweep.json").read_text())
    assert (plan["checkpoints"], plan["modes"]) == (["best", "here-", "first"], ["nominal", "base_test"])
    assert (list(plan["errors"]), len(all_rows("out"))) == (["here-"], 8)
    text = hook.posts[0][1]["text"]
    assert "best: nominal 50.0% (43.9% to 56.1%)" in text and "&lt;!here&gt;.onnx" in text
    assert Path(text.rpartition("Report: ")[2]).samefile("out/report.html")
    assert "<!here>" not in Path("out/report.html").read_text()

    write_checkpoint("<!here>.onnx")
    hook.status = 500
    assert main(command) == 0
    assert "4 runs to score, 8 done already" in capsys.readouterr().out
    assert (json.loads(Path("out/sweep.json").read_text())["errors"], len(hook.posts)) == ({}, 2)
    assert not any(b"s3cr3t" in file.read_bytes() for file in Path("out").rglob("*") if file.is_file())


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), ZeroDivisionError("a <bug>")])
@pytest.mark.slow
def test_a_sweep_that_aborts_says_so_in_its_post(monkeypatch, hook, error):  # noqa: F811
    def fail(*arguments):
        raise error

    monkeypatch.setattr("protomotions_eval.workflows.sweep.folder.save_result", fail)
    with suppress(ZeroDivisionError):
        assert main(["sweep", "first.onnx", *CLIPS, "--out", "out"]) == 1
    ((_, post),) = hook.posts
    heading, cause = post["text"].split("\n")
    assert heading == f"The sweep in {Path.cwd() / 'out'} stopped with an error:"
    assert cause in ("[Errno 28] No space left on device", "ZeroDivisionError: a &lt;bug&gt;")


def test_the_table_fits_a_terminal_however_many_modes_there_are():
    modes = ["base_test", "execution", "vision", "semantic"]
    rates = {"run1-model_900": 0.5, "run1-model_1000": 1.0}
    success = {label: dict.fromkeys(modes, Success(rate, [0.25, 1.0], 8)) for label, rate in rates.items()}
    terminal = Console(width=80, file=io.StringIO())
    terminal.print(SweepResult(Path(), modes, {"broken": {}} | success, {}, 0, 0).table())
    lines = [" ".join(line.split()) for line in terminal.file.getvalue().splitlines()[2:]]
    best, second = "run1-model_1000 100.0% (25.0% to 100.0%)", "run1-model_900 50.0% (25.0% to 100.0%)"
    assert lines == [line for mode in modes for line in (f"{mode} {best}", second, "broken error")]


def test_a_yaml_file_holds_a_sweep_and_flags_override_it():
    Path("sweep.yaml").write_text(
        "checkpoints: {500: first.onnx, slow: second.onnx}\ncontracts: {500: slow.yaml}\nmode: execution\nseeds: 3\n"
    )
    Path("slow.yaml").write_text("control_fps: 25")
    assert main(["sweep", "--config", "sweep.yaml", *CLIPS, "--modes", "nominal", "--out", "out"]) == 0
    assert sorted(all_rows("out")) == ["500/nominal/seed_3", "slow/nominal/seed_3"]
    assert load_summary("out/500/nominal/seed_3")["provenance"]["contract"]["control_fps"] == 25
    assert SweepConfig.load("sweep.yaml", {"seed": 7}).seeds is None


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ([], "there are no checkpoints"),
        (["--glob", "*.pt"], "nothing there matches '*.pt'"),
        (["--root", "."], "root needs a pattern"),
        (["a=first.onnx", "A=second.onnx"], "is another checkpoint's too"),
        (["..=first.onnx"], "cannot name a folder"),
        (["report.html=first.onnx"], "cannot name a folder"),
        (["first.onnx", "--contract-for", "frist=twist2"], "no checkpoint has the label 'frist'"),
        (["first.onnx", "--contract-for", "twist2"], "expected LABEL=CONTRACT"),
        (["first.onnx", "--seeds", "1", "1"], "given twice"),
        (["first.onnx", "--seeds", "one"], "seeds.0"),
        (["first.onnx", "--modes", "hard"], "unknown mode 'hard'"),
        (["first.onnx", "--modes", "nominal", "--set", "mode=execution"], "both mode and modes"),
        ([*(f"{i}=first.onnx" for i in range(101)), "--seeds", *map(str, range(1000))], "limit is 100,000"),
        (["first.onnx", "--motions", "nowhere"], "nowhere"),
        (["first.onnx", "--device", "cuda"], "runs on the CPU"),
        (["first.onnx", "--set", "save_rollouts=a.motionlib"], "save_rollouts"),
    ],
)
def test_bad_input_is_refused_before_any_run(capsys, arguments, problem):
    assert main(["sweep", *arguments, *CLIPS, "--out", "out"]) == 2
    assert problem in capsys.readouterr().err
    assert not all_rows("out")


def labels(*checkpoints, earlier=None, **keys):
    found = find_checkpoints(SweepConfig(checkpoints=checkpoints, **keys), earlier or {})
    return {label: str(Path(place).relative_to(Path.cwd())) for label, place in found.items()}


def test_labels_are_short_in_natural_order_and_stay_when_checkpoints_are_added():
    for name in ("a/model_1000.pt", "a/model_900.pt", "b 2/model_900.pt", "epoch=3-step=9.ckpt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    assert list(labels(glob="*/*.pt")) == ["a-model_900", "a-model_1000", "b-2-model_900"]
    assert list(labels(root="a", glob="*.pt")) == list(labels("a/model_1000.pt", "a/model_900.pt", "./a/model_900.pt"))
    assert list(labels("a/model_900.pt", "b 2/model_900.pt")) == ["a-model_900", "b-2-model_900"]
    assert labels("epoch=3-step=9.ckpt", "x=a/model_900.pt") == {
        "x": "a/model_900.pt",
        "epoch-3-step-9": "epoch=3-step=9.ckpt",
    }
    earlier = {"model_900": str(Path("a/model_900.pt").absolute())}
    assert list(labels("a/model_900.pt", "b 2/model_900.pt", earlier=earlier)) == ["model_900", "b-2-model_900"]


@given(st.sets(st.tuples(st.sampled_from(["a", "b/a", "b", "c/b/a"]), st.integers(0, 3000)), min_size=1, max_size=9))
def test_every_file_gets_one_label_whatever_the_order(files):
    paths = [f"{folder}/model_{number}.pt" for folder, number in sorted(files)]
    assert list(labels(*paths).items()) == list(labels(*paths[::-1]).items())
    assert sorted(labels(*paths).values()) == sorted(paths)
    in_a = [path for path in labels(*paths).values() if path.startswith("a/")]
    assert in_a == [path for path in paths if path.startswith("a/")]


class Flaky:
    """A worker that is lost at random, and always on the label `bad`."""

    def __init__(self, rng, asked):
        self.rng, self.asked, self.alive, self.inputs = rng, asked, True, None

    def ask(self, method, inputs, *arguments):
        assert self.alive
        if method == "machine":
            return settled(Machine("engine", 1))
        self.asked.append(arguments)
        self.inputs = inputs or self.inputs
        lost = arguments[0] == "bad" or self.rng.random() < 0.3
        return settled(OSError() if lost else (arguments, self.inputs))

    def explain(self, error):
        return "flaky"

    def stop(self):
        self.alive = False


@given(st.integers(0, 999), st.integers(1, 4), st.booleans())
def test_every_call_is_answered_once_whichever_workers_are_lost(seed, size, fresh):
    rng, asked = random.Random(seed), []
    pool = WorkerPool(lambda: Flaky(rng, asked), size, SweepKeys.model_construct(retries=20))
    inputs = {"a": ["clips at 50 Hz"], "bad": ["unused"], "b": ["clips at 25 Hz"]}
    calls = [Call("score", label, [i], inputs[label]) for label in inputs for i in range(6)]
    answers = list(pool.run(calls, fresh))
    good = sorted(answer for call, answer in answers if call.label != "bad")
    assert good == [((label, i), inputs[label]) for label in "ab" for i in range(6)]
    assert {type(answer) for call, answer in answers if call.label == "bad"} == {Failure}
    assert max(asked.count(("bad", i)) for i in range(6)) == 21


def test_workers_that_never_start_or_differ_hold_up_nothing():
    def pool(*machines):
        remotes = [Flaky(random.Random(0), []) for _ in machines]
        for remote, machine in zip(remotes, machines, strict=True):
            remote.ask = lambda method, *rest, machine=machine: machine if method == "machine" else settled("done")
        return WorkerPool(iter(remotes).__next__, 2, SweepKeys.model_construct(retries=1))

    calls, cpu, gpu = [Call("score", "a") for _ in range(2)], settled(Machine("cpu", 1)), settled(Machine("gpu", 1))
    assert [answer for _, answer in pool(Future(), cpu).run(calls)] == ["done", "done"]
    with pytest.raises(pe.InputError, match="one worker runs cpu and another gpu"):
        list(pool(cpu, gpu).run(calls))
    with pytest.raises(ChildProcessError, match="no worker can start"):
        list(pool(*[settled(OSError()) for _ in range(9)]).run(calls))


def test_a_server_gets_one_worker_at_a_time():
    running, most = [], []

    class Remote:
        def ask(self, method, inputs, *arguments):
            if method == "machine":
                return settled(Machine("cpu", 1))
            running.append(arguments[0])
            most.append((running.count("served"), running.count("file")))
            future = settled("done")
            future.result = lambda: running.remove(arguments[0])
            return future

    calls = [Call("score", label, server=url) for label, url in [("served", "url"), ("file", None)] for _ in range(5)]
    assert len(list(WorkerPool(Remote, 3, SweepKeys.model_construct()).run(calls))) == 10
    assert np.max(most, axis=0).tolist() == [1, 3]


@pytest.mark.slow
def test_real_trackers_of_three_contracts_share_a_sweep(data):
    checkpoints = {
        "wbc": data / "wbc/policy.onnx",
        "twist2": data / "twist2/policy/twist2_1017_20k.onnx",
        "ours": pe.policies.checkpoint.SHIPPED_TRACKER,
    }
    settings = {"sim": "mujoco", "max_steps": 10}
    result = run_sweep(checkpoints, data / "twist2/pkl", out="out", contracts={"twist2": "twist2"}, **settings)
    pe.score(checkpoints["twist2"], data / "twist2/pkl", out="alone", contract="twist2", **settings)
    assert (result.errors, len(np.unique(list(all_rows("out").values())))) == ({}, 3)
    assert all_rows("out")["twist2/nominal/seed_0"] == all_rows("alone")["."]


@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.slow
def test_only_workers_on_this_machine_open_a_packed_library_themselves(monkeypatch, is_local):
    pe.pack("clips", "all.motionlib", fps=50, quat_order="wxyz")
    monkeypatch.setattr(trackers.Trackers, "has_local_workers", is_local)
    opened = count_calls(monkeypatch, trackers, "open_packed")
    sweep(out="loose")
    assert not opened
    sweep(motions="all.motionlib")
    assert bool(opened) == is_local
    assert all_rows("out") == all_rows("loose")


def test_a_packed_library_that_is_replaced_during_the_sweep_is_an_error(monkeypatch):
    def pack(**settings):
        return pe.pack("clips", "all.motionlib", fps=50, quat_order="wxyz", **settings)

    pack()
    load = trackers.load_motions
    monkeypatch.setattr(trackers, "load_motions", lambda *args, **keys: (load(*args, **keys), pack(trim_end=1))[0])
    errors = sweep(motions="all.motionlib").errors
    assert all("all.motionlib: it changed during the sweep" in errors[label] for label in ("first", "second"))
    assert not all_rows("out")
