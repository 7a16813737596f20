"""Training under torchrun and SLURM, as real processes on loopback, and under a stand-in for Isaac Sim."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from agents.launch import find_layout
from protomotions_eval.cli import main
from protomotions_eval.policies.checkpoint import Checkpoint
from tests.support.processes import (
    ROOT,
    training,  # noqa: F401
)
from tests.support.webhook import hook  # noqa: F401

# The command line, in which the ranks named in the environment signal themselves, or fail, during their third epoch.
COMMAND = """
import os, signal, torch
from agents.ppo import PpoAgent
from protomotions_eval.cli import main
train_epoch, epochs = PpoAgent.train_epoch, []
def troubled(agent):
    epochs.append(agent)
    if len(epochs) == 3 and str(torch.distributed.get_rank()) in os.environ.get("TROUBLED_RANKS", ""):
        if os.environ["TROUBLE"] == "error":
            raise ValueError("a broken reward")
        signal.raise_signal(signal.Signals[os.environ["TROUBLE"]])
    return train_epoch(agent)
PpoAgent.train_epoch = troubled
raise SystemExit(main())
"""


def slurm(nodes, per_node, rank=0):
    values = {"NTASKS": nodes * per_node, "NNODES": nodes, "NTASKS_PER_NODE": per_node, "JOB_NAME": "train"}
    values |= {"PROCID": rank, "NODEID": rank // per_node, "LOCALID": rank % per_node}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def elastic(nodes, per_node):
    return {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": str(nodes * per_node), "LOCAL_WORLD_SIZE": str(per_node)}


@pytest.mark.parametrize(
    ("variables", "ranks", "expected"),
    [
        ({}, None, (1, 1, None)),
        ({}, 4, (1, 4, None)),
        ({"SLURM_NTASKS": "1"}, None, (1, 1, "SLURM")),
        (slurm(3, 4), None, (3, 4, "SLURM")),
        (slurm(3, 4), 4, (3, 4, "SLURM")),
        (slurm(1, 1) | {"SLURM_JOB_NAME": "interactive"}, 2, (1, 2, None)),
        (elastic(2, 8) | slurm(2, 1), None, (2, 8, "torchrun")),
    ],
)
def test_the_launcher_decides_the_ranks(monkeypatch, variables, ranks, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert find_layout(ranks) == expected


@pytest.mark.parametrize(
    ("variables", "ranks", "message"),
    [
        ({"SLURM_NTASKS": "1"}, 2, "ranks is 2, but SLURM has started 1 task"),
        (slurm(2, 1), 2, "ranks is 2, but SLURM has started 1 task"),
        (elastic(1, 2), 1, "ranks is 1, but torchrun has started 2 tasks"),
        ({"SLURM_NTASKS": "2"}, "null", "--ntasks-per-node=2"),
        (slurm(2, 2) | {"SLURM_NTASKS": "3"}, "null", "start as many on each"),
        (slurm(2, 2) | {"SLURM_NNODES": "3"}, "null", "--nodes=3"),
    ],
)
def test_a_mismatch_with_the_launcher_is_refused(training, tmp_path, monkeypatch, capsys, variables, ranks, message):  # noqa: F811
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main([*map(str, training), str(tmp_path / "run"), "--set", f"ranks={ranks}"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_the_demo_refuses_several_tasks(tmp_path, monkeypatch, capsys):
    for name, value in slurm(2, 1).items():
        monkeypatch.setenv(name, value)
    assert main(["demo", "--out", str(tmp_path)]) == 2
    assert "one process" in capsys.readouterr().err


@pytest.fixture
def run(training, tmp_path):  # noqa: F811
    """Returns a function that trains on two ranks, and gives the statuses of the processes that it started."""
    script = tmp_path / "command.py"
    script.write_text(COMMAND)

    def run(launcher, name, *settings, trouble="", ranks=""):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        shared = os.environ | shared | {"TROUBLE": trouble, "TROUBLED_RANKS": ranks, "PYTHONPATH": str(ROOT)}
        words = [script, *training, tmp_path / name, *settings]
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        tasks = {
            "none": [([*words, "--set", "ranks=2"], {})],
            "torchrun": [([*torchrun, f"--master-port={port}", *words], {})],
            "two nodes": [(words, slurm(2, 1, rank)) for rank in range(2)],
        }[launcher]
        processes = [
            subprocess.Popen([sys.executable, *map(str, words)], env=shared | own, start_new_session=True)
            for words, own in tasks
        ]
        try:
            return [process.wait(300) for process in processes]
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    return run


@pytest.mark.slow
def test_launchers_share_one_run_and_a_signal_to_any_rank_loses_nothing(run, tmp_path, hook):  # noqa: F811
    def last(name):
        return Checkpoint.read(tmp_path / name / "last.safetensors")

    def epoch():
        return last("broken").header.trainer["counters"]["epoch"]

    longer = ("--set", "epochs=10")
    assert run("torchrun", "whole", *longer) == [0]
    assert last("whole").header.trainer["config"]["ranks"] == 2
    assert (run("none", "broken", *longer, trouble="SIGTERM", ranks="1"), epoch()) == ([143], 3)
    assert (run("two nodes", "broken", *longer, trouble="SIGINT", ranks="01"), epoch()) == ([130, 130], 6)
    assert run("two nodes", "broken", *longer) == [0, 0]

    whole, broken = ({name: it.tolist() for name, it in last(name).tensors.items()} for name in ("whole", "broken"))
    assert broken == whole and whole["rollout.0.env.sim.qpos"] != whole["rollout.1.env.sim.qpos"]
    assert ["success" in post["text"] for _, post in hook.posts] == [True, True]


@pytest.mark.parametrize(
    ("launcher", "ranks", "settings", "cause"),
    [
        ("none", "1", [], "a broken reward"),
        ("two nodes", "01", [], "a broken reward"),
        ("torchrun", "", ["--set", "epochs=-1"], "epochs"),
    ],
)
@pytest.mark.slow
def test_an_error_is_posted_once_whichever_ranks_fail(run, hook, launcher, ranks, settings, cause):  # noqa: F811
    assert all(run(launcher, "run", *settings, trouble="error", ranks=ranks))
    ((_, post),) = hook.posts
    assert cause in post["text"]


# It does what Isaac Lab 3.0's `launch_simulation` and `KitLauncher` do about the device, Ctrl-C and the exit.
WITH_KIT = """
import atexit, contextlib, json, os, signal, sys, types
import protomotions_eval as pe
from protomotions_eval import cli
from protomotions_eval.sim import isaaclab
from protomotions_eval.sim.engines import make_simulator

@contextlib.contextmanager
def launch_simulation(config, arguments=None):
    print(json.dumps((arguments or {}).get("device", "cuda:0")), flush=True)
    atexit.register(lambda: os._exit(int(getattr(sys, "last_value", None) is not None)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    status = 0
    try:
        yield
    except SystemExit as ended:
        status = ended.code
        raise
    finally:
        os._exit(status)

names = {"launch_simulation": launch_simulation, "has_kit": lambda: False, "PhysxCfg": object}
names["StandaloneSimulator"] = lambda **arguments: None
for name in ("isaaclab.app", "isaaclab.utils.version", "isaaclab_physx.physics", isaaclab.__name__ + ".standalone"):
    sys.modules[name] = types.SimpleNamespace(**names)
isaaclab.check_installed = lambda physics: None

def command(arguments):
    handler = signal.getsignal(signal.SIGINT)
    make_simulator(pe.g1().model, 4, pe.SimConfig(sim="isaaclab", isaac_physics="physx", device="cpu"))
    print(json.dumps(signal.getsignal(signal.SIGINT) is handler), flush=True)
    exec(arguments.paths[0])

cli.inspect.run = command
raise SystemExit(cli.main())
"""


@pytest.mark.parametrize(
    ("ending", "status"), [("pass", 0), ("raise pe.InputError", 2), ("signal.raise_signal(signal.SIGINT)", 130)]
)
@pytest.mark.slow
def test_isaac_sim_is_told_the_device_and_keeps_the_exit_status(ending, status):
    command = [sys.executable, "-c", WITH_KIT, "inspect", ending]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert (finished.returncode, list(map(json.loads, finished.stdout.split()))) == (status, ["cpu", True])
