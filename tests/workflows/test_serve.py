"""The policy server, driven by our client and by plain HTTP requests."""

import base64
import http.client
import json
import pickle
import shutil
import signal
import subprocess
import sys

import httpx
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.integrations.remote.batched import TrackerDescription
from protomotions_eval.integrations.remote.client import connect
from protomotions_eval.integrations.remote.connection import RemoteError
from protomotions_eval.integrations.remote.handlers import TrackerService
from protomotions_eval.model.motions import save_library
from protomotions_eval.policies.checkpoint import SHIPPED_TRACKER
from protomotions_eval.tasks.touch import TOUCH
from tests.support.helpers import CONTRACT, WIDTH, mixed_clips, mlp_policy, recurrent_policy, rows

pytest.importorskip("fastapi")
from protomotions_eval.workflows.serve import PolicyServer
from tests.support.remote_helpers import Counting, serving, sight

pytestmark = pytest.mark.slow

TOKEN = "correct-horse-battery-staple"


@pytest.fixture(scope="module")
def camera():
    with serving(Counting(), max_request_mib=1) as url, httpx.Client(base_url=url, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def tracker():
    with serving(recurrent_policy()) as url, httpx.Client(base_url=url, trust_env=False) as client:
        yield client


def infer_request(seen, **changes):
    front = {"shape": list(seen.images[0].shape), "dtype": "uint8"}
    front["data_b64"] = base64.b64encode(seen.images[0].numpy().tobytes()).decode()
    observation = {"images": {"front": front | changes}, "state": seen.state[0].tolist()}
    return {"observation": observation, "robot_type": "g129", "return_chunk": True, "task": seen.instruction}


def assert_serves(client):
    assert client.post("/reset", json={"seed": 5}).json() == {"ok": True}
    assert client.post("/infer", json=infer_request(sight([0]))).json()["action"][:2] == [5, 1]


@pytest.mark.parametrize("make", [mlp_policy, recurrent_policy])
def test_a_served_tracker_gives_the_rows_that_it_gives_in_process(make):
    settings = {"sim": "mujoco", "repeats": 2}
    expected = pe.score(make(), mixed_clips(4), **settings)
    with serving(make(), device="cpu") as url:
        served = pe.score(url, mixed_clips(4), num_envs=3, **settings)
        amended = pe.score(pe.load_policy(url, CONTRACT.with_changes(action_scale=0.2)), mixed_clips(4), **settings)
    assert rows(served) == rows(expected) != rows(amended)
    assert served.provenance["checkpoint"] == url
    for key in ("checkpoint_sha256", "contract", "repeatable"):
        assert served.provenance[key] == expected.provenance[key]


def test_a_step_sends_only_the_rows_of_its_envs():
    with serving(mlp_policy(), device="cpu") as url:
        policy, sent = pe.load_policy(url), []
        policy.register_forward_pre_hook(lambda _, inputs: sent.append(len(inputs[0])))
        pe.score(policy, mixed_clips(3), sim="mujoco", max_steps=4, shrink=False, repeats=1)
    assert sent[-4:] == [3] * 4


def test_the_commands_serve_and_score_a_file(tmp_path):
    save_library(pe.MotionLib(mixed_clips(3), 50.0), pe.g1().joint_names, tmp_path / "a.motionlib")

    def score(policy, out):
        flags = ["--motions", tmp_path / "a.motionlib", "--sim", "mujoco", "--out", tmp_path / out]
        return main(list(map(str, ["score", policy, *flags])))

    copy = shutil.copy(SHIPPED_TRACKER, tmp_path / "\x1b[2Jtracker.safetensors")
    command = [sys.executable, "-m", "protomotions_eval", "serve", copy, "--port", "0"]
    with subprocess.Popen([*command, "--device", "cpu"], stdout=subprocess.PIPE, text=True) as server:
        try:
            *_, name, _, url = server.stdout.readline().split()
            assert name.endswith(r"/\x1b[2Jtracker.safetensors")
            assert url.startswith("http://127.0.0.1:")
            assert score(url, "served") == score(SHIPPED_TRACKER, "local") == 0
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
    assert (tmp_path / "served/episodes.csv").read_bytes() == (tmp_path / "local/episodes.csv").read_bytes()


def test_a_server_that_fails_in_mid_run_gives_an_error_and_no_result(tmp_path):
    policy, calls = mlp_policy(), iter(range(8))
    policy.module.register_forward_hook(lambda *_: None if next(calls, None) is not None else 1 / 0)
    with serving(policy) as url, pytest.raises(RemoteError, match=r"500.*ZeroDivisionError"):
        pe.score(url, mixed_clips(2), sim="mujoco", out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_reply_that_is_larger_than_its_request_calls_for_is_not_read(monkeypatch):
    with serving(mlp_policy()) as url:
        policy = pe.load_policy(url)
        monkeypatch.setattr(TrackerService, "_act", lambda *_: {"action": torch.zeros(1, 10**5)})
        with pytest.raises(RemoteError, match="/v1/act: bad reply: it is over the limit"):
            policy(torch.zeros(1, WIDTH), torch.zeros(1, 0))
        monkeypatch.setattr(TrackerDescription, "model_dump_json", lambda self: " " * 10**6)
        with pytest.raises(RemoteError, match="/v1/describe: bad reply: it is over the limit"):
            pe.load_policy(url)


def test_a_server_restarted_with_another_policy_is_noticed():
    with serving(mlp_policy()) as url:
        policy = pe.load_policy(url)
    with serving(recurrent_policy(), port=httpx.URL(url).port), pytest.raises(RemoteError, match="another policy"):
        policy(torch.zeros(1, WIDTH), torch.zeros(1, 0))


def test_a_served_camera_policy_keeps_clients_apart_and_splits_large_batches(camera):
    slots, seen = [4, 0, 9, 2], sight([9, 4, 2], size=(400, 400))  # 1.4 MiB
    local, first, second = Counting(), connect(str(camera.base_url)), connect(str(camera.base_url))
    for policy, seeds in ((local, [1, 2, 3, 4]), (first, [1, 2, 3, 4]), (second, [5, 6, 7, 8])):
        policy.reset(slots, seeds)
    for _ in range(2):
        expected = local.predict(seen)
        assert torch.equal(first.predict(seen), expected) and not torch.equal(second.predict(seen), expected)
    assert (first.digest, first.repeatable) == ("c0ffee", True)


def test_an_episode_that_lost_its_slot_is_an_error():
    with serving(Counting(max_envs=2, image_size=(6, 8))) as url:
        first, second = connect(url), connect(url)
        assert (first.max_envs, first.image_size) == (2, (6, 8))
        first.reset([0, 1], [1, 2])
        second.reset([0], [3])
        assert first.predict(sight([1]))[0, 0, 0] == 2
        with pytest.raises(RemoteError, match=r"409.*slot 0"):
            first.predict(sight([0]))
        with pytest.raises(RemoteError, match=r"400.*expected torch.uint8 \[1, 6, 8, 3\]"):
            first.predict(sight([1], size=(8, 6)))


def test_servers_of_different_policies_or_the_wrong_kind_are_refused(camera, tracker):
    with serving(type("Other", (Counting,), {"digest": "bad"})()) as url, pytest.raises(pe.InputError, match="differ"):
        connect([url, str(camera.base_url)])
    with pytest.raises(pe.InputError, match="serves a tracker"):
        connect(str(tracker.base_url))
    with pytest.raises(pe.InputError, match="not a tracker"):
        pe.load_policy(str(camera.base_url))


def test_arenas_protocol_gives_chunks_or_one_action_at_a_time(camera):
    local, seen = Counting(), sight([0])
    local.reset([0], [7])
    camera.post("/reset", json={"seed": 2**32 + 7})
    chunk = local.predict(seen)[0].tolist()
    reply = camera.post("/infer", json=infer_request(seen)).json()
    assert reply == {"action": chunk[0], "action_chunk": chunk, "chunk_size": 3}
    replies = [camera.post("/infer", json=infer_request(seen) | {"return_chunk": False}).json() for _ in range(4)]
    assert replies == [{"action": it} for it in [*local.predict(seen)[0].tolist(), local.predict(seen)[0, 0].tolist()]]


def test_arenas_protocol_runs_a_tracker_with_its_memory(tracker):
    policy, observation = recurrent_policy().eval(), torch.linspace(-1, 1, WIDTH)[None]
    context = policy.initial_context(torch.randn(1, 4, generator=torch.Generator().manual_seed(3)))
    tracker.post("/reset", json={"seed": 3})
    for _ in range(2):
        action, context = policy(observation, context)
        reply = tracker.post("/infer", json={"observation": {"state": observation[0].tolist()}}).json()
        torch.testing.assert_close(torch.tensor([reply["action"]]), action)
    assert tracker.post("/infer", json={"observation": {"state": [0.0] * 64}}).status_code == 400


def tensors(**changes):
    seen = sight([0, 1])
    text = torch.zeros(1, dtype=torch.uint8)
    good = {"slots": torch.tensor([0, 1]), "images": seen.images, "state": seen.state, "instruction": text}
    return safetensors.torch.save({name: it for name, it in (good | changes).items() if it is not None})


MALFORMED = [
    ("/infer", b"{"),
    ("/infer", b"[" * 100_000),
    ("/infer", {"observation": {"state": [0] * 64}}),
    ("/infer", infer_request(sight([0]), shape=[10**30, 8, 3])),
    ("/infer", infer_request(sight([0]), shape=[-1, 8, 3])),
    ("/infer", infer_request(sight([0]), dtype="object")),
    ("/infer", infer_request(sight([0]), data_b64="ä")),
    ("/infer", infer_request(sight([0])._replace(state=torch.zeros(1, 63)))),
    ("/reset", {"seed": "one"}),
    ("/v1/predict", pickle.dumps({"state": 1})),
    ("/v1/predict", tensors()[:-1]),
    ("/v1/predict", tensors(state=None)),
    ("/v1/predict", tensors(state=torch.zeros(3, 64))),
    ("/v1/predict", tensors(state=torch.zeros(2, 64).double())),
    ("/v1/predict", tensors(images=torch.zeros(2, 0, 8, 3, dtype=torch.uint8))),
    ("/v1/predict", tensors(slots=torch.tensor([0, 0]))),
    ("/v1/predict", tensors(slots=torch.tensor([-5, 10**12]))),
    ("/v1/act", tensors()),
    ("/docs", b""),
]


@pytest.mark.parametrize(("route", "body"), MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_request_gets_a_4xx_and_the_server_carries_on(camera, route, body):
    reply = camera.post(route, content=body if isinstance(body, bytes) else json.dumps(body))
    assert reply.is_client_error and reply.json()["error"]
    assert_serves(camera)


@given(st.integers(0, 299), st.integers(0, 255))
def test_no_damaged_byte_crashes_a_request(tracker, place, value):
    body = bytearray(safetensors.torch.save({"observation": torch.zeros(2, WIDTH), "context": torch.zeros(2, 20)}))
    body[place] = value
    assert tracker.post("/v1/act", content=bytes(body)).status_code in (200, 400)


def test_an_oversized_request_is_refused_before_its_body_is_sent(camera):
    connection = http.client.HTTPConnection(camera.base_url.host, camera.base_url.port)
    connection.request("POST", "/infer", headers={"Content-Length": str(2**40)})
    assert connection.getresponse().status == 413
    connection.close()
    assert camera.post("/infer", content=bytes(2**20 + 1)).status_code == 413
    assert camera.post("/infer", content=iter([b"{}"])).status_code == 411
    assert_serves(camera)


def with_header(header):
    return len(text := json.dumps(header).encode()).to_bytes(8, "little") + text


MANY_TENSORS = with_header({i: {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} for i in range(2000)})


@pytest.mark.parametrize(
    ("server", "route", "body", "message"),
    [
        ("camera", "/infer", json.dumps({"observation": {"state": [0] * 200_000}}), "JSON values"),
        ("camera", "/reset", json.dumps({"unknown": [[[[]]]] * 50_000}), "JSON values"),
        ("camera", "/v1/reset", MANY_TENSORS, "header of at most"),
        ("camera", "/v1/predict", MANY_TENSORS, "header of at most"),
        ("tracker", "/v1/act", MANY_TENSORS, "header of at most"),
        ("tracker", "/v1/initial-context", MANY_TENSORS, "header of at most"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_body_of_very_many_values_is_refused_before_it_is_parsed(request, monkeypatch, server, route, body, message):
    monkeypatch.setattr("safetensors.torch.load", None)  # Parsing would end in status 500.
    monkeypatch.setattr("protomotions_eval.integrations.remote.arena._Message.model_validate_json", None)
    reply = request.getfixturevalue(server).post(route, content=body)
    assert reply.status_code == 400 and message in reply.json()["error"]


def test_the_limits_admit_real_requests(camera, tracker):
    # These are the largest image that a task renders, a long instruction, and the most rows that a request may have.
    seen = sight([0], size=(2048, 2048), instruction="Walk, turn, stop. " * 1000)
    with serving(Counting()) as url:
        assert httpx.post(url + "/infer", json=infer_request(seen), trust_env=False, timeout=60).is_success
    policy = pe.load_policy(str(tracker.base_url))
    assert policy.initial_context(torch.zeros(2**16, 4)).shape == (2**16, 20)
    body = safetensors.torch.save({"noise": torch.zeros(1, 4)}, {"client's notes": "x" * 20_000})
    assert tracker.post("/v1/initial-context", content=body).is_success

    reply = camera.post("/infer", json=infer_request(sight([0], instruction="x" * 100_000)))
    assert reply.status_code == 400 and "an instruction may hold" in reply.json()["error"]


def test_a_policy_that_raises_gets_a_500_and_the_server_carries_on(camera):
    reply = camera.post("/infer", json=infer_request(sight([0], instruction="raise")))
    assert reply.status_code == 500 and "as told" in reply.json()["error"]
    assert_serves(camera)


def test_a_web_page_cannot_drive_the_server(camera):
    for headers in ({"Origin": "https://page.test"}, {"Origin": "null"}, {"Host": "rebound.test:8443"}, {"Host": "["}):
        assert camera.post("/reset", headers=headers).status_code == 403
    preflight = camera.options("/reset", headers={"Origin": "null", "Access-Control-Request-Method": "POST"})
    assert preflight.is_client_error and not any(name.startswith("access-control") for name in preflight.headers)
    assert camera.get("/reset").is_client_error
    assert camera.post("/reset", headers={"Host": "localhost:8443"}).is_success


def test_beyond_loopback_a_token_is_needed(monkeypatch):
    monkeypatch.delenv("PROTOMOTIONS_EVAL_TOKEN", raising=False)
    monkeypatch.setattr("socket.create_server", None)  # A broken guard must not listen.
    with pytest.raises(pe.InputError, match="set PROTOMOTIONS_EVAL_TOKEN"):
        PolicyServer(Counting(), host="0.0.0.0")
    monkeypatch.setenv("PROTOMOTIONS_EVAL_TOKEN", "short")
    with pytest.raises(pe.InputError, match="easy to guess"):
        PolicyServer(Counting(), host="0.0.0.0")


def test_a_token_guards_every_route_and_is_written_nowhere(monkeypatch, tmp_path, capfd, caplog):
    caplog.set_level("DEBUG")
    monkeypatch.setenv("PROTOMOTIONS_EVAL_TOKEN", TOKEN)
    with serving(mlp_policy()) as url:
        pe.score(url, mixed_clips(1), sim="mujoco", out=tmp_path)
        for route in ("/reset", "/infer", "/v1/describe", "/v1/act", "/v1/initial-context"):
            assert httpx.post(url + route, trust_env=False).status_code == 401
        monkeypatch.setenv("PROTOMOTIONS_EVAL_TOKEN", TOKEN + "!")
        with pytest.raises(RemoteError, match=r"401.*PROTOMOTIONS_EVAL_TOKEN"):
            pe.load_policy(url)
    assert TOKEN not in "".join([*capfd.readouterr(), caplog.text]) and not any(
        TOKEN.encode() in file.read_bytes() for file in tmp_path.rglob("*.*")
    )


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_is_verified(tmp_path, monkeypatch):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    with serving(Counting(), tls_cert_file=certificate, tls_key_file=key) as url:
        with pytest.raises(RemoteError, match="CERTIFICATE_VERIFY_FAILED"):
            connect(url)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert connect(url).digest == "c0ffee"


def test_what_cannot_be_served_is_refused_at_the_start(camera, tmp_path):
    own_term = CONTRACT.with_changes(observations=[pe.Term(name="mine", function=lambda state: state.qpos)])
    for policy, settings, message in [
        (mlp_policy(own_term), {}, "'mine' is a Python function"),
        (mlp_policy(CONTRACT.with_changes(observations=["joint_pos"])), {}, "fails on the 29 numbers"),
        (TOUCH.expert(TOUCH), {}, "true state"),
        (tmp_path, {}, "no config.json"),
        (Counting(), {"port": camera.base_url.port}, "choose another host or port"),
        (Counting(), {"tls_cert_file": tmp_path / "none.pem"}, "TLS certificate"),
    ]:
        with pytest.raises(pe.InputError, match=message):
            PolicyServer(policy, **{"port": 0} | settings)
