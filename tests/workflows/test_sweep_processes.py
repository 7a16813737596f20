"""Sweeps on real workers: persistent, fresh and on Ray, with kills."""

import ipaddress
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import protomotions_eval as pe
from protomotions_eval.results.stored import load_summary
from tests.support.sweep_helpers import HANG, KILL, RAISE, all_rows, stamps, sweep, write_checkpoint, write_inputs

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
HEAD = """
import sys, ray
from protomotions_eval.workflows.sweep.cluster import local_cluster
with local_cluster():
    open("address", "w").write(ray.get_runtime_context().gcs_address)
    sys.stdin.read()
"""
PRESSING = """
import os, signal, threading, time
from tests.support.sweep_helpers import sweep
def press():
    while True:
        os.killpg(0, signal.SIGINT)
        time.sleep(0.02)
signal.signal(signal.SIGINT, lambda *unused: None)
threading.Thread(target=press, daemon=True).start()
assert sweep(retries=0).errors == {}
os._exit(0)
"""
SCRIPT = """
import protomotions_eval as pe
from tests.support.sweep_helpers import SETTINGS
open("starts", "a").write("x")
metrics = {"first_action": lambda state: state.action[:, 0]}
assert pe.run_sweep("first.onnx", "clips", out="out", custom_metrics=metrics, **SETTINGS).errors == {}
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def persistent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("persistent")
    write_inputs(folder)
    with chdir(folder):
        assert sweep().errors == {}
    return folder


@pytest.fixture(autouse=True)
def workspace(persistent, tmp_path, monkeypatch):
    shutil.copytree(persistent, tmp_path, ignore=shutil.ignore_patterns("out"), dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0123456789abcdef")  # Or Ray would store one in the home folder.


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("ray")
    from protomotions_eval.workflows.sweep import cluster

    return cluster


def workers(folder):
    return {load_summary(file.parent)["provenance"]["sweep"]["worker"] for file in stamps(folder)}


def wait_for(condition, process=None):
    deadline = time.monotonic() + 500
    while not condition():
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.05)


def is_written(name):
    return Path(name).exists() and Path(name).read_text()


@contextmanager
def python(code, **options):
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, **options) as process:
        try:
            yield process
            process.stdin.close()
            process.wait(500)
        finally:
            process.kill()


def test_a_fresh_process_for_each_run_gives_the_persistent_workers_rows(persistent):
    sweep(fresh_process=True)
    assert all_rows("out") == all_rows(persistent / "out")
    assert len(set(all_rows("out").values())) == 4
    assert (len(workers(persistent / "out")), len(workers("out"))) == (1, 4)


def test_a_killed_workers_share_is_redone(persistent):
    Path("kill-worker").touch()
    assert sweep().errors == {}
    assert all_rows("out") == all_rows(persistent / "out")
    assert len(workers("out")) == 2


def test_checkpoints_that_kill_or_crash_their_worker_are_errors_and_the_rest_go_on(persistent):
    broken = [write_checkpoint("a-kills.onnx", 0, KILL), write_checkpoint("a-raises.onnx", 0, RAISE)]
    result = sweep([*broken, "first.onnx", "gone.onnx", "second.onnx"], retries=1, num_envs=8)
    assert "SIGKILL" in result.errors["a-kills"]
    assert "RuntimeError: an illegal memory access" in result.errors["a-raises"]
    assert "gone.onnx" in result.errors["gone"]
    assert Path("kills").read_text() == "xx"
    assert [label for label, success in result.success.items() if success] == ["first", "second"]
    assert all_rows("out") == all_rows(persistent / "out")


def test_a_worker_leaves_ctrl_c_to_the_driver_from_its_start():
    finished = subprocess.run([sys.executable, "-c", PRESSING], capture_output=True, text=True, process_group=0)
    assert finished.returncode == 0 and "Traceback" not in finished.stderr


def test_a_script_without_a_main_guard_runs_once_with_a_lambda_metric_and_ends_quietly():
    Path("script.py").write_text(SCRIPT)
    finished = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr, Path("starts").read_text()) == (0, "", "x")
    assert all(b"first_action" in rows for rows in all_rows("out").values())


def test_a_running_isaac_scene_is_refused():
    with pytest.raises(pe.InputError, match="isaac_scene: a sweep's workers are other processes"):
        sweep(isaac_scene=object())


@on_linux
def test_ctrl_c_stops_a_sweep_and_its_busy_worker():
    Path("hold").touch()
    code = "from tests.support.sweep_helpers import sweep; sweep()"
    with python(code, stderr=subprocess.DEVNULL, process_group=0) as driver:
        wait_for(lambda: is_written("held"), driver)
        os.killpg(driver.pid, signal.SIGINT)
    assert driver.returncode == -signal.SIGINT
    assert not command_line(Path("held").read_text())


def test_a_checkpoint_that_hangs_is_given_up():
    result = sweep([write_checkpoint("hangs.onnx", 0, HANG)], timeout=2, retries=0)
    assert result.errors == {"hangs": "it exceeded the timeout of 2 s"}


@on_linux
def test_a_killed_sweep_leaves_no_worker_and_resumes_and_a_second_one_is_kept_out(persistent):
    Path("hold").touch()
    with python("from tests.support.sweep_helpers import sweep; sweep()", stderr=subprocess.DEVNULL) as first:
        wait_for(lambda: is_written("held") and len(list(Path("out").glob("first/*/*/summary.json"))) == 2, first)
        with pytest.raises(pe.InputError, match="another sweep is writing here"):
            sweep()
        first.kill()
    wait_for(lambda: not command_line(Path("held").read_text()))
    before = stamps("out")
    result = sweep()
    assert (result.num_kept, result.num_scored) == (2, 2)
    assert before.items() < stamps("out").items()
    assert all_rows("out") == all_rows(persistent / "out")


def test_two_ray_workers_give_the_persistent_workers_rows(cluster, persistent):
    assert sweep(workers=2).errors == {}
    assert all_rows("out") == all_rows(persistent / "out")
    assert not cluster.ray.is_initialized()


def test_two_ray_workers_work_at_once_and_a_killed_ones_share_is_redone(cluster, persistent):
    Path("hold").touch()
    code = "from tests.support.sweep_helpers import sweep\n"
    code += "sweep({'second': 'second.onnx', 'first': 'first.onnx'}, workers=2)"
    with Path("log").open("w") as log, python(code, stderr=log) as process:
        # One worker is held in the middle of its share while the other does the rest.
        wait_for(lambda: is_written("held") and len(list(Path("out").glob("first/*/*/summary.json"))) == 2, process)
        os.kill(int(Path("held").read_text()), signal.SIGKILL)
    assert process.returncode == 0
    assert "second: its worker was lost" in Path("log").read_text()
    assert all_rows("out") == all_rows(persistent / "out")


def test_a_sweep_of_trackers_does_not_import_mujoco_warp_in_the_driver():
    code = (
        "import sys, protomotions_eval.cli as cli, protomotions_eval.workflows.sweep.driver;"
        "assert cli.main(['sweep', '--out', 'out']) == 2; assert 'mujoco_warp' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_ray_is_started_only_with_its_dashboard_and_outside_addresses_off(cluster, monkeypatch):
    node, constants = cluster.ray._private.node.Node, cluster.ray._private.ray_constants
    before, started = (node.start_api_server, constants.ENABLE_RAY_CLUSTER, dict(os.environ)), []
    monkeypatch.setattr(cluster.ray, "init", lambda *arguments, **keywords: started.append(keywords))
    with cluster.local_cluster():
        assert node.start_api_server is not before[0] and constants.ENABLE_RAY_CLUSTER is False
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert (node.start_api_server, constants.ENABLE_RAY_CLUSTER, dict(os.environ)) == before

    monkeypatch.delattr(node, "start_api_server")
    with pytest.raises(AttributeError), cluster.local_cluster():
        pass
    assert [keywords["include_dashboard"] for keywords in started] == [False]


def test_without_ray_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "protomotions_eval.workflows.sweep.cluster", raising=False)
    with pytest.raises(pe.InputError, match=r"pip install -e '\.\[ray\]'"):
        sweep(workers=2)


def test_an_address_without_a_cluster_is_refused(cluster):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(pe.InputError, match="cannot connect"):
            sweep(ray=f"127.0.0.1:{closed.getsockname()[1]}")


def command_line(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_text()
    except OSError:
        return ""


@on_linux
def test_a_running_cluster_is_joined_by_its_address_and_ours_stays_on_loopback(cluster, persistent, monkeypatch):
    import psutil  # Ray brings it along.

    monkeypatch.setenv("PROTOMOTIONS_EVAL_WEBHOOK", "http://127.0.0.1:1/s3cr3t")
    with python(HEAD) as head:
        wait_for(lambda: is_written("address"), head)
        # Or Ray would look for this machine's outside address.
        monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        assert sweep(ray=Path("address").read_text()).errors == {}
        processes = [it for it in psutil.Process(head.pid).children(recursive=True) if command_line(it.pid)]
        lasting = [it for it in processes if not command_line(it.pid).startswith("ray::_Actor")]
        ends = [end.ip for it in lasting for link in it.net_connections() for end in (link.laddr, link.raddr) if end]
        assert ends and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in ends)
        assert not any("dashboard.py" in command_line(it.pid) for it in processes)
        environments = [it.environ() for it in head_processes(psutil, head)]
        assert {(it["RAY_USAGE_STATS_ENABLED"], "s3cr3t" in str(it)) for it in environments} == {("0", False)}
    assert all_rows("out") == all_rows(persistent / "out")


def head_processes(psutil, head):
    return [it for it in psutil.Process(head.pid).children() if it.name() in ("raylet", "gcs_server")]


@given(
    machines=st.lists(st.tuples(st.integers(1, 64), st.integers(0, 8)), min_size=1, max_size=5),
    asked=st.none() | st.integers(1, 100),
)
def test_all_workers_fit_on_the_cluster_at_once(cluster, machines, asked):
    gpus = sum(count for _, count in machines)
    shares = cluster.divide_resources([{"CPU": cpus, "GPU": count} for cpus, count in machines], asked, gpus > 0)
    by_cpu = [int(cpus / shares.cpus + 1e-9) for cpus, _ in machines]
    by_gpu = [count * int(1 / shares.gpus + 1e-9) for _, count in machines] if gpus else by_cpu
    assert sum(map(min, by_cpu, by_gpu)) >= shares.workers == (asked or gpus or len(machines))
    assert shares.gpus == 1 or not gpus or shares.workers > gpus
