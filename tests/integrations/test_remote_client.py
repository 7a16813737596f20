"""The client against servers of HumanoidArena's protocol that share no code with it."""

import socket

import numpy as np
import pytest
import torch

import protomotions_eval as pe
from protomotions_eval.integrations.remote.client import connect
from protomotions_eval.integrations.remote.connection import RemoteError
from protomotions_eval.tasks.policy import ChunkPolicy
from protomotions_eval.tasks.protocol import encode_actions
from protomotions_eval.workflows.task import score_task
from tests.support.helpers import STANDING, rows

pytest.importorskip("fastapi")
from tests.support.remote_helpers import arena_server, sight

pytestmark = pytest.mark.slow


def echo(image, state, seed):
    action = [seed or 0, int(image.sum()), int(image[1, 2, 0]), *state[:37].tolist()]
    return {"action": [9.0] * 40, "action_chunk": [action] * 2, "chunk_size": 2}


def echoed(seen, seeds):
    images = seen.images.long()
    head = torch.stack([torch.tensor(seeds), images.sum((1, 2, 3)), images[:, 1, 2, 0]], dim=1)
    return torch.cat([head, seen.state[:, :37]], dim=1)[:, None].expand(-1, 2, -1)


def test_an_arena_server_gets_one_env_and_the_documented_requests(monkeypatch):
    monkeypatch.setenv("PROTOMOTIONS_EVAL_TOKEN", "a-secret-that-nobody-asked-for")
    with arena_server(echo) as (url, requests), arena_server(echo) as (proxy, proxied):
        monkeypatch.setenv("http_proxy", proxy)
        monkeypatch.setenv("no_proxy", "")
        policy, seen = connect(url + "/"), sight([0])
        policy.reset([0], [1234])
        assert torch.equal(policy.predict(seen), echoed(seen, [1234]))
    assert (policy.max_envs, policy.image_size, policy.repeatable, policy.source) == (1, (480, 640), False, url)
    assert [request[:2] for request in requests[1:3]] == [("/reset", {}), ("/reset", {"seed": 1234})]
    expected = {"robot_type": "unitree_g1_refpose_v3_1", "return_chunk": True, "task": "Touch the märker."}
    assert {key: value for key, value in requests[3][1].items() if key != "observation"} == expected
    assert not proxied and not any("secret" in str(headers) for *_, headers in requests)


def test_each_url_follows_its_own_episode():
    with arena_server(echo) as (first, _), arena_server(echo) as (second, _), arena_server(echo) as (third, _):
        policy, seen = connect([first, second, third]), sight([2, 0, 1])
        policy.reset([0, 1, 2], [10, 11, 12])
        policy.reset([1], [21])
        assert policy.max_envs == 3
        assert torch.equal(policy.predict(seen), echoed(seen, [12, 10, 21]))


def test_a_stateless_server_takes_any_number_of_envs():
    with arena_server(echo) as (url, _):
        policy, seen = connect(url, stateless=True), sight([7, 3, 100])
        assert policy.max_envs is None
        assert torch.equal(policy.predict(seen), echoed(seen, [0, 0, 0]))


def test_a_task_is_played_through_arena_servers_as_in_process():
    stand = encode_actions(pe.g1(), STANDING[None])[0]

    def answer(image, state, seed):
        """Moves an arm by amounts that depend on the image, the state and the seed."""
        action = stand.copy()
        action[20:23] += np.float32([image.mean() / 255, state[10], seed % 100 / 300])
        return {"action_chunk": [action.tolist()] * 10}

    class InProcess(ChunkPolicy):
        def __init__(self):
            self.seeds = {}

        def reset(self, slots, seeds):
            self.seeds.update(zip(slots, seeds, strict=True))

        def predict(self, sight):
            seen = zip(sight.images.numpy(), sight.state.numpy(), map(self.seeds.get, sight.slots), strict=True)
            return torch.tensor([answer(*row)["action_chunk"] for row in seen])

    settings = {"episodes": 3, "max_steps": 25, "sim": "mujoco", "image_size": (12, 16)}
    with arena_server(answer) as (first, _), arena_server(answer) as (second, _):
        served = score_task("touch", [first, second], **settings)
    assert served.provenance["num_envs"] == 2 and not served.provenance["repeatable"]
    assert rows(served) == rows(score_task("touch", InProcess(), **settings))
    assert rows(served) != rows(score_task("touch", InProcess(), blind=True, **settings))
    with arena_server(lambda *_: b"?") as (url, _), pytest.raises(RemoteError, match="bad reply"):
        score_task("touch", url, **settings)


def test_reply_keys_have_arenas_precedence():
    keys = ["action_chunk", "latent64_chunk", "encoder_latent_chunk", "action", "latent64", "encoder_latent"]
    reply = {key: [[i] * 64] * 3 if "chunk" in key else [i] * 66 for i, key in reversed(list(enumerate(keys)))}
    with arena_server(lambda *_: reply) as (url, _):
        policy = connect(url)
        for i, key in enumerate(keys):
            assert torch.equal(policy.predict(sight([0])), torch.full((1, 3, 64) if "chunk" in key else (1, 1, 66), i))
            del reply[key]


@pytest.mark.parametrize(
    "reply",
    [
        b"<html>\x1b[2J",
        b"",
        {"ok": True},
        {"action_chunk": []},
        {"action_chunk": [[0.0] * 39]},
        {"action_chunk": [[0.0] * 40, [0.0]]},
        {"action": ["0"] * 40},
        {"action": [None] * 40},
        [1, 2],
    ],
)
def test_a_bad_reply_is_an_error(reply):
    with arena_server(lambda *_: reply) as (url, _), pytest.raises(RemoteError, match="/infer: bad reply") as error:
        connect(url).predict(sight([0]))
    assert str(error.value).isprintable()


def test_a_huge_reply_is_refused_before_it_is_parsed():
    replies = iter([{"action_chunk": [[0.1] * 66] * 1000}, {"action_chunk": [[0] * 40] * 4000}, b" " * 2**25])
    with arena_server(lambda *_: next(replies)) as (url, _):
        policy = connect(url)
        assert policy.predict(sight([0])).shape == (1, 1000, 66)
        for problem in ("JSON values", "over the limit"):
            with pytest.raises(RemoteError, match=f"/infer: bad reply: .*{problem}"):
                policy.predict(sight([0]))


def test_a_policys_nan_reaches_the_evaluator_as_it_would_in_process():
    with arena_server(lambda *_: {"action": [np.nan] * 40}) as (url, _):
        assert connect(url).predict(sight([0])).isnan().all()


def test_a_crash_a_silence_and_a_closed_port_are_errors():
    with arena_server(lambda *_: 1 / 0) as (url, _), pytest.raises(RemoteError, match=r"500.*division by zero"):
        connect(url).predict(sight([0]))
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(RemoteError, match=r"no answer in 0\.05 s"):
        connect(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.05)
    with socket.socket() as deaf, pytest.raises(RemoteError, match="check that the server is running"):
        deaf.bind(("127.0.0.1", 0))
        connect(f"http://127.0.0.1:{deaf.getsockname()[1]}")


def test_bad_urls_are_refused_and_their_secrets_not_repeated(monkeypatch):
    with arena_server(echo) as (url, requests):
        for bad in (url.replace("//", "//me:hunter2@"), f"{url}?key=hunter2", url.replace("http", "ftp"), "http://"):
            with pytest.raises(pe.InputError) as error:
                connect(bad)
            assert "hunter2" not in str(error.value)
        with pytest.raises(pe.InputError, match="only once"):
            connect([url, url + "/"])
        monkeypatch.setenv("PROTOMOTIONS_EVAL_TIMEOUT", "soon")
        with pytest.raises(pe.InputError, match="number of seconds"):
            connect(url)
        assert not requests
