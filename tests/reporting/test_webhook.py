"""The post at the end of a run, against a local server."""

# ruff: noqa: F811

import html
import json
import logging
import re
import socket
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import protomotions_eval as pe
from protomotions_eval.cli import main
from protomotions_eval.reporting import webhook
from protomotions_eval.reporting.webhook import URL_VARIABLE, notify, notify_result
from tests.support.helpers import mlp_policy, swaying
from tests.support.policy_exports import export
from tests.support.training import SMALL
from tests.support.webhook import SECRET, hook  # noqa: F401


@pytest.mark.slow
def test_a_post_has_the_result_its_interval_and_the_report_and_names_stay_text(hook, tmp_path):
    names = ["<script>alert(1)</script>", "=SUM(A1)", "<!channel> *now*", "@everyone\nReport: [x](http://x.test)"]
    clips = [swaying(0, 8), *(swaying(i, 12, name=name, rise=6) for i, name in enumerate(names, 1))]
    result = pe.score(mlp_policy(), clips, sim="mujoco", repeats=1)
    assert notify_result(result, tmp_path / "report.html")
    ((path, post),) = hook.posts
    headline, failed, report = post["text"].split("\n")
    assert path == "/" + SECRET
    low, high = result.summary()["success_interval_95"]
    assert f"20.0% success (95% interval {low:.1%} to {high:.1%}) in 5 episodes" in headline
    assert report == f"Report: {tmp_path / 'report.html'}"
    assert (post["mrkdwn"], post["parse"], post["link_names"]) == (False, "none", False)
    assert not re.search(r"[<>]|@everyone|://|\]\(", failed)
    assert all(name.replace("\n", " ") in html.unescape(failed).replace("\u200b", "") for name in names)


@pytest.mark.parametrize(
    ("command", "episodes", "report"),
    [
        ("score policy.onnx --motions clip.motionlib --sim mujoco", 32, "out/report.html"),
        (
            "task touch --policy expert --episodes 2 --sim mujoco --set max_steps=2 --set media=false",
            2,
            "out/report.html",
        ),
        ("train train.yaml", 1, "out"),
    ],
)
@pytest.mark.slow
def test_each_command_posts_once_when_it_ends(hook, tmp_path, monkeypatch, command, episodes, report):
    monkeypatch.chdir(tmp_path)
    export("policy.onnx")
    np.savetxt("clip.csv", swaying(0, 8).qpos, delimiter=",")
    pe.pack("clip.csv", "clip.motionlib", fps=50, quat_order="wxyz")
    Path("train.yaml").write_text(json.dumps(SMALL | {"motions": "clip.motionlib", "sim": "mujoco", "epochs": 1}))
    assert main([*command.split(), "--out", "out"]) == 0
    ((_, post),) = hook.posts
    assert re.search(rf"% success \(95% interval .*\) in {episodes} episodes? ", post["text"])
    assert Path(post["text"].rpartition("Report: ")[2]).samefile(report)


@given(st.text(st.sampled_from("<>&!@#|:/[]()a;\n\r\u2028\udc80 ") | st.characters()))
def test_no_line_becomes_markup(line):
    text = webhook._as_text(line)
    assert not re.search(r"[<>]|&(?!amp;|lt;|gt;)|(?<!\w)@\w|://|\]\(", text)
    assert len(text.encode().decode().splitlines()) <= 1


@pytest.mark.slow
def test_a_long_post_is_cut_and_keeps_the_report(hook):
    assert notify(["x" * 10_000] * 1000, "/runs/report.html")
    text = hook.posts[0][1]["text"]
    assert len(text) < 40_000  # Slack cuts the rest off.
    assert text.endswith("and 960 more lines\nReport: /runs/report.html")


@pytest.mark.parametrize("status", [200, 302, 404, 500])
@pytest.mark.slow
def test_the_url_reaches_no_log(hook, caplog, status):
    caplog.set_level(logging.DEBUG)
    hook.status = status
    assert notify(["done"], "report.html") == (status == 200)
    assert len(hook.posts) == 1
    assert (f"status {status}" in caplog.text) == (status != 200)
    assert "s3cr3t" not in caplog.text and "127.0.0.1" not in caplog.text
    httpx.post(hook.url, json={})
    assert SECRET in caplog.text


@pytest.mark.parametrize(
    "url", ["http://127.0.0.1:{port}/{secret}", "{secret}", "http://127.0.0.1:{secret}", "ftp://127.0.0.1/{secret}"]
)
@pytest.mark.parametrize("listening", [False, True])
@pytest.mark.slow
def test_a_dead_server_or_a_bad_url_is_a_warning(monkeypatch, caplog, url, listening):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(webhook, "_TIMEOUT", 0.1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        monkeypatch.setenv(URL_VARIABLE, url.format(port=silent.getsockname()[1], secret=SECRET))
        assert not notify(["done"], "report.html")
    assert "was not posted" in caplog.text and "s3cr3t" not in caplog.text and "T000" not in caplog.text


NOW = 1_800_000_000


@pytest.mark.parametrize(
    ("rate_limits", "waits", "is_posted"),
    [
        (["30", "0.5"], [30, 0.5], True),
        ([formatdate(NOW + 20, usegmt=True), formatdate(NOW - 20, usegmt=True)], [20, 0], True),
        ([None, "nan", "-5"], [1, 2, 4], True),
        (["1"] * 9, [1, 1, 1], False),
        (["40", "40"], [40], False),
        (["9" * 400], [], False),
    ],
)
@pytest.mark.slow
def test_a_rate_limited_post_is_sent_again_when_the_server_asks(
    hook, monkeypatch, caplog, rate_limits, waits, is_posted
):
    slept, hook.rate_limits = [], list(rate_limits)
    monkeypatch.setattr(webhook, "time", SimpleNamespace(time=lambda: NOW, sleep=slept.append), raising=False)
    assert notify(["done"]) == is_posted
    assert slept == waits
    assert hook.posts == hook.posts[:1] * (len(waits) + 1)
    assert ("status 429" in caplog.text) != is_posted


@pytest.mark.slow
def test_without_the_variable_nothing_is_posted(hook, monkeypatch, caplog):
    monkeypatch.delenv(URL_VARIABLE)
    assert not notify(["done"], "report.html")
    assert (hook.posts, caplog.text) == ([], "")


@pytest.mark.parametrize("command", ["score gone.onnx", "task touch --policy gone", "train gone.yaml"])
@pytest.mark.slow
def test_a_command_that_fails_posts_its_error(hook, tmp_path, command):
    assert main([*command.split(), "--out", str(tmp_path)]) == 2
    ((_, post),) = hook.posts
    assert "stopped with an error:\ngone" in post["text"]
