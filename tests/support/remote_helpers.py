"""Servers on free loopback ports, and a camera policy that needs no LeRobot."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch

from protomotions_eval.tasks.policy import ChunkPolicy, Sight
from protomotions_eval.workflows.serve import PolicyServer


@contextmanager
def serving(policy, **settings):
    server = PolicyServer(policy, **{"port": 0} | settings)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server.url
    finally:
        server.stop()
        thread.join()


class Counting(ChunkPolicy):
    """Returns chunks that encode the seed, the number of calls so far, the image, the state and the instruction."""

    digest, repeatable = "c0ffee", True

    def __init__(self, max_envs=None, image_size=None):
        self.max_envs, self.image_size, self.episodes = max_envs, image_size, {}

    def reset(self, slots, seeds):
        assert self.max_envs is None or max(slots) < self.max_envs
        self.episodes |= {slot: [seed, 0] for slot, seed in zip(slots, seeds, strict=True)}

    def predict(self, sight):
        if sight.instruction == "raise":
            raise ZeroDivisionError("as told")
        chunk = sight.state[:, None, :40] + torch.arange(3)[:, None]
        for row, slot in enumerate(sight.slots):
            self.episodes[slot][1] += 1
            image = sight.images[row]
            chunk[row, :, :5] = torch.tensor(
                [*self.episodes[slot], image.sum(), image[1, 2, 0], len(sight.instruction)]
            )
        return chunk


def sight(slots, seed=0, size=(6, 8), instruction="Touch the märker."):
    random = torch.Generator().manual_seed(seed)
    images = torch.randint(256, (len(slots), *size, 3), dtype=torch.uint8, generator=random)
    return Sight(slots, images, torch.randn(len(slots), 64, generator=random), instruction)


@contextmanager
def arena_server(answer):
    """Serves HumanoidArena's protocol with none of our code. Yields its URL and the list of received requests.

    `answer(image, state, seed)` gives the reply to /infer: a JSON value, or bytes to send as they are.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
            requests.append((self.path, request, self.headers))
            try:
                status, reply = self.reply_to(request)
            except Exception as error:
                status, reply = 500, {"error": str(error)}
            body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def reply_to(self, request):
            if self.path == "/reset":
                server.seed = request.get("seed")
                return 200, {"ok": True}
            if self.path != "/infer":
                return 404, {"error": "not found"}
            front = request["observation"]["images"]["front"]
            image = np.frombuffer(base64.b64decode(front["data_b64"]), front["dtype"]).reshape(front["shape"])
            return 200, answer(image, np.array(request["observation"]["state"], np.float32).reshape(64), server.seed)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *args: None  # A client that timed out has hung up.
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
