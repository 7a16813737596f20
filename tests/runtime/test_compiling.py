"""Compiling in parallel, and the dry run that finds out what to compile."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import warp as wp

import protomotions_eval as pe
from protomotions_eval.runtime.compiling import compile_together, variants_of
from protomotions_eval.runtime.kernels import open_device
from protomotions_eval.sim.engines import make_simulator


@wp.kernel(module="unique", enable_backward=False)
def count_up(values: wp.array[int]):
    values[wp.tid()] += 1


def loaded(kernel):
    return {block_dim for _, block_dim in kernel.module.execs}


def test_a_dry_run_changes_nothing_and_names_what_a_launch_needs():
    device = open_device(None)
    values = wp.ones(3, dtype=int, device=str(device))

    def work():
        values.zero_()
        wp.launch(count_up, 3, [values], device=values.device, block_dim=32)

    variants = variants_of(work, device)
    assert [module for module, _ in variants] == [count_up.module]
    assert values.numpy().tolist() == [1, 1, 1] and not loaded(count_up)
    compile_together(variants, device, threads=2)
    ready = loaded(count_up)
    work()
    assert ready and loaded(count_up) == ready


def test_another_threads_kernels_load_during_a_dry_run():
    device, found = open_device("cpu"), []
    with ThreadPoolExecutor(1) as pool:
        variants = variants_of(lambda: found.append(pool.submit(count_up.module.load, "cpu", 1).result()), device)
    assert found[0] is not None and not variants


@pytest.mark.slow
def test_the_first_step_loads_nothing_that_the_simulator_has_not(monkeypatch):
    simulator = make_simulator(pe.g1().model, 4, pe.SimConfig(sim="warp", num_envs=2))
    start, load, late = simulator.qpos.clone(), wp.Module.load, []

    def watched(module, device, block_dim=None):
        if (device.context, block_dim or module.options["block_dim"]) not in module.execs:
            late.append(module.name)
        return load(module, device, block_dim)

    monkeypatch.setattr(wp.Module, "load", watched)
    assert torch.equal(start[0].cpu(), torch.tensor(pe.g1().model.qpos0).float())
    simulator.step()
    assert not late and not torch.equal(simulator.qpos, start)


def test_no_garbage_is_collected_while_launches_are_listed():
    """On a GPU, freeing an earlier evaluator's graph during that capture would end the run."""
    during = []
    variants_of(lambda: during.append(gc.isenabled()), torch.device("cpu"))
    assert (during, gc.isenabled()) == ([False], True)
