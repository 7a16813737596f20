"""Ctrl-C at the worst moments, as a real signal."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mujoco_warp as mjw
import pytest
import torch

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.reporting import publishing
from protomotions_eval.utils.files import write_atomically
from protomotions_eval.utils.interrupts import ctrl_c_held
from tests.support.commands import SCORE
from tests.support.helpers import make_evaluator, mixed_clips, press_ctrl_c, rows

INTACT = "error: interrupted. Earlier results and checkpoints are intact.\n"


def press_before(monkeypatch, owner, name, when=lambda: True):
    original = getattr(owner, name)

    def pressing(*arguments, **keywords):
        if when():
            press_ctrl_c()
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, pressing)


def as_an_extension_does(arguments):
    try:
        press_ctrl_c()
    except KeyboardInterrupt:
        raise ImportError("initialization failed") from None


def while_a_class_is_made(arguments):
    """Python 3.11 makes a RuntimeError of it, and 3.12 adds a note."""
    member = type("Member", (), {"__set_name__": lambda *unused: press_ctrl_c()})()
    type("Owner", (), {"member": member})


def with_a_library_adding_a_note(arguments):
    try:
        press_ctrl_c()
    except KeyboardInterrupt as error:
        error.add_note("while building a kernel")
        raise


@pytest.mark.parametrize("command", [as_an_extension_does, while_a_class_is_made, with_a_library_adding_a_note])
def test_ctrl_c_stops_a_command_even_if_it_becomes_another_error(monkeypatch, capsys, command):
    monkeypatch.setattr("protomotions_eval.cli.inspect.run", command)
    assert main(["inspect", "clips"]) == 130
    assert capsys.readouterr().err == INTACT
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_error_without_ctrl_c_stays_what_it_is(monkeypatch):
    monkeypatch.setattr("protomotions_eval.cli.inspect.run", lambda arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(["inspect", "clips"])


def test_holding_keeps_the_callers_own_handler():
    events = []
    previous = signal.signal(signal.SIGINT, lambda *unused: events.append("heard"))
    try:
        with ctrl_c_held(), ctrl_c_held():
            press_ctrl_c()
            events.append("finished")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert events == ["finished", "heard"]


def test_another_thread_can_write(tmp_path):
    with ThreadPoolExecutor() as pool:
        pool.submit(write_atomically, tmp_path, {"a": "new"}).result()
    assert (tmp_path / "a").read_text() == "new"


def test_files_that_belong_together_are_replaced_together(monkeypatch, tmp_path):
    write_atomically(tmp_path, dict.fromkeys("ab", "old"))
    press_before(monkeypatch, Path, "replace")
    with pytest.raises(KeyboardInterrupt):
        write_atomically(tmp_path, dict.fromkeys("ab", "new"))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new", "new"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "step", "missing"),
    [(Path, "replace", ""), (publishing, "write_report", ", without its report"), (publishing, "announce", "")],
)
def test_a_result_that_replaced_the_earlier_one_is_reported(monkeypatch, capsys, tmp_path, owner, step, missing):
    words = [*map(str, SCORE), "--out", str(tmp_path), "--max-steps"]
    assert main([*words, "2"]) == 0
    first_time = iter([True])
    press_before(monkeypatch, owner, step, when=lambda: next(first_time, False))
    assert main([*words, "3"]) == 130
    assert capsys.readouterr().err == f"error: interrupted. The new result is in {tmp_path}{missing}.\n"
    assert pe.load_result(tmp_path).summary["max_steps"] == 3
    assert (tmp_path / "report.html").exists() == (not missing)


@pytest.mark.slow
def test_the_env_is_restored_whole(monkeypatch, sim):
    evaluator = make_evaluator(sim, mixed_clips(3), 3)
    before = evaluator.env.save_state()
    evaluator.initialize_eval()
    evaluator.run_evaluation()
    press_before(monkeypatch, evaluator.env.sim, "flush_contact_cache")
    with pytest.raises(KeyboardInterrupt):
        evaluator.cleanup_after_evaluation()
    torch.testing.assert_close(evaluator.env.save_state(), before, rtol=0, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("owner", "name"), [(mjw, "make_constraint"), (torch.cuda.CUDAGraph, "capture_end")])
def test_the_gpu_goes_on_after_ctrl_c_in_a_recording(monkeypatch, owner, name):
    evaluator = make_evaluator("warp", mixed_clips(3), 3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        press_before(patch, owner, name, when=torch.cuda.is_current_stream_capturing)
        evaluator.evaluate()
    assert rows(evaluator.evaluate()) == rows(make_evaluator("warp", mixed_clips(3), 3).evaluate())
