"""A local server that receives webhook posts."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from protomotions_eval.reporting.webhook import URL_VARIABLE

SECRET = "T000/B000/s3cr3tpath"


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        if self.server.rate_limits:
            self.send_response(429)
            if (retry_after := self.server.rate_limits.pop(0)) is not None:
                self.send_header("Retry-After", retry_after)
        else:
            self.send_response(self.server.status, f"no such hook {self.path}")
        self.send_header("Location", self.path + "/elsewhere")
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hook(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        server.posts, server.status, server.url = [], 200, f"http://127.0.0.1:{server.server_port}/{SECRET}"
        server.rate_limits = []  # The Retry-After of each of the first replies, which have status 429.
        monkeypatch.setenv(URL_VARIABLE, server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
