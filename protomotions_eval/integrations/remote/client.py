"""Clients that make a served tracker or camera policy look like a local one."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from motion_lib.errors import InputError
from protomotions_eval.integrations.remote import arena, batched
from protomotions_eval.integrations.remote.batched import CameraDescription, TrackerDescription, float_rows
from protomotions_eval.integrations.remote.connection import Connection, checking_reply, concatenate
from protomotions_eval.policies.policy import Policy
from protomotions_eval.tasks.policy import ChunkPolicy, Sight, check_action_width


def connect(
    urls: str | Sequence[str],
    stateless: bool = False,
    timeout: float | None = None,
    image_size: tuple[int, int] | None = None,
) -> ChunkPolicy:
    """Connects to one or more servers of one camera policy, and divides the envs among them.

    A `PolicyServer` takes a batch of envs. Any other server is addressed in HumanoidArena's protocol, which has one
    episode at a time, so it gets one env.

    Args:
        stateless: Declares that a HumanoidArena server's reply depends only on the request, with no history,
            ensembling or seeded noise. The server then gets any number of envs, one request after another.
        timeout: Seconds to wait for a reply. The default is `$PROTOMOTIONS_EVAL_TIMEOUT`, or else 120.
        image_size: The height and width of the images for a HumanoidArena server. The default is 480 x 640.
    """
    connections = [Connection(url, timeout) for url in ([urls] if isinstance(urls, str) else urls)]
    if not connections or len({connection.url for connection in connections}) < len(connections):
        raise InputError("give at least one server's URL, and each only once")
    servers = [_client(connection, stateless, image_size or arena.IMAGE_SIZE) for connection in connections]
    return servers[0] if len(servers) == 1 else _MultiServerClient(servers)


def _client(connection: Connection, stateless: bool, image_size: tuple[int, int]) -> ChunkPolicy:
    served = connection.describe()
    if served is None:
        return _ArenaClient(connection, stateless, image_size)
    if not isinstance(served, CameraDescription):
        raise InputError(f"{connection.url}: it serves a tracker, not a camera policy; give it to `score`")
    return _BatchedClient(connection, served)


class _BatchedClient(ChunkPolicy):
    def __init__(self, connection: Connection, served: CameraDescription) -> None:
        self._connection, self.source, self.digest = connection, connection.url, served.digest
        self.image_size, self.max_envs, self.repeatable = served.image_size, served.max_envs, served.repeatable

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> None:
        if len(slots):
            request = {"slots": torch.as_tensor(slots).long(), "seeds": torch.as_tensor(seeds).long()}
            self._connection.post_rows(batched.RESET, request, lambda rows: {})

    def predict(self, sight: Sight) -> torch.Tensor:
        chunk = self._connection.post_rows(
            batched.PREDICT,
            {"slots": torch.as_tensor(sight.slots).long(), "images": sight.images, "state": sight.state},
            lambda rows: {"chunk": (torch.float32, (rows, "steps", "width"))},
            {"instruction": batched.text_tensor(sight.instruction)},
        )["chunk"]
        with checking_reply(self._connection.url + batched.PREDICT):
            check_action_width(chunk.shape[2])
        return chunk


class _ArenaClient(ChunkPolicy):
    def __init__(self, connection: Connection, stateless: bool, image_size: tuple[int, int]) -> None:
        self._connection, self.source, self.image_size = connection, connection.url, image_size
        self.max_envs = None if stateless else 1
        self._reset(None)  # In this protocol, a reset without a seed checks that the server is ready.

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> None:
        for seed in seeds:
            self._reset(int(seed))

    def predict(self, sight: Sight) -> torch.Tensor:
        chunks = []
        for image, state in zip(sight.images, sight.state.tolist(), strict=True):
            images = arena.Images(front=arena.Image.from_pixels(image.cpu().numpy()))
            observation = arena.Observation(images=images, state=state)
            request = arena.InferRequest(observation=observation, return_chunk=True, task=sight.instruction)
            reply = self._connection.post(arena.INFER, request.model_dump_json(), arena.MAX_REPLY_BYTES)
            with checking_reply(self._connection.url + arena.INFER):
                chunks.append(arena.InferReply.parse(reply).chunk()[None])
                check_action_width(chunks[-1].shape[2])
        with checking_reply(self._connection.url + arena.INFER):
            return concatenate(chunks)

    def _reset(self, seed: int | None) -> None:
        request = arena.ResetRequest(seed=seed)
        reply = self._connection.post(arena.RESET, request.model_dump_json(exclude_none=True), arena.MAX_REPLY_BYTES)
        with checking_reply(self._connection.url + arena.RESET):
            arena.ResetReply.parse(reply)


class _MultiServerClient(ChunkPolicy):
    """Assigns slots to the servers round-robin, and queries the servers in parallel."""

    def __init__(self, servers: Sequence[ChunkPolicy]) -> None:
        self._servers, first = servers, servers[0]
        self.source = ",".join(it.source for it in servers)
        self.digest, self.image_size = first.digest, first.image_size
        if any((it.digest, it.image_size) != (first.digest, first.image_size) for it in servers):
            raise InputError(f"{self.source}: these servers have different policies; score each on its own")
        limits = [it.max_envs for it in servers if it.max_envs is not None]
        self.max_envs = len(servers) * min(limits) if limits else None
        # An episode's server depends on its slot, and the servers' machines may round differently.
        self.repeatable = False

    def reset(self, slots: Sequence[int], seeds: Sequence[int]) -> None:
        for server, rows, own_slots in self._shares(slots):
            server.reset(own_slots, [seeds[row] for row in rows])

    def predict(self, sight: Sight) -> torch.Tensor:
        shares, images, state = self._shares(sight.slots), sight.images.cpu(), sight.state.cpu()
        with ThreadPoolExecutor(len(shares)) as threads:
            pending = [
                threads.submit(server.predict, Sight(own_slots, images[rows], state[rows], sight.instruction))
                for server, rows, own_slots in shares
            ]
        chunks = [future.result() for future in pending]
        with checking_reply(self.source):
            return concatenate(chunks)[torch.tensor([row for _, rows, _ in shares for row in rows]).argsort()]

    def _shares(self, slots: Sequence[int]) -> list[tuple[ChunkPolicy, list[int], list[int]]]:
        """Returns (server, rows of `slots`, that server's slot numbers) for each server that has any of the slots."""
        count = len(self._servers)
        rows = [[row for row, slot in enumerate(slots) if slot % count == index] for index in range(count)]
        pairs = zip(self._servers, rows, strict=True)
        return [(server, own, [slots[row] // count for row in own]) for server, own in pairs if own]


class RemoteTracker(Policy):
    """A tracker behind `serve`. It has the contract and the digest of the policy that the server loaded."""

    pads_itself = True

    def __init__(self, url: str, timeout: float | None = None) -> None:
        connection = Connection(url, timeout)
        served = connection.describe()
        if not isinstance(served, TrackerDescription):
            raise InputError(f"{connection.url}: it is not a tracker behind `serve`; give a camera policy to `task`")
        super().__init__(_RemoteModule(connection, served), served.contract)
        self._url, self._served_digest = connection.url, served.digest

    @property
    def origin(self) -> str:
        return self._url

    def forward(self, observation: torch.Tensor, context: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.module(observation, context)

    def digest(self) -> str:
        return self._served_digest


class _RemoteModule(nn.Module):
    """Sends each call to the server. Its copies to the CPU synchronise, so it runs outside the step's CUDA graph."""

    def __init__(self, connection: Connection, served: TrackerDescription) -> None:
        super().__init__()
        self._connection, self._served = connection, served
        self.context_size, self.noise_size = served.context_size, served.noise_size

    def initial_context(self, noise: torch.Tensor) -> torch.Tensor:
        reply = self._connection.post_rows(
            batched.INITIAL_CONTEXT, {"noise": noise}, lambda rows: float_rows(rows, context=self.context_size)
        )
        return reply["context"].to(noise.device)

    def forward(self, observation: torch.Tensor, context: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if observation.shape[1] != self._served.observation_size:
            raise RuntimeError(f"{self._connection.url} takes {self._served.observation_size}")
        reply = self._connection.post_rows(
            batched.ACT,
            {"observation": observation, "context": context},
            lambda rows: float_rows(rows, action=self._served.action_size, context=self.context_size),
        )
        return reply["action"].to(observation.device), reply["context"].to(observation.device)
