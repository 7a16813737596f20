"""A client's connection to one server."""

import math
import os
import re
import secrets
import ssl
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus

import httpx
import torch
from pydantic import ValidationError

from motion_lib.errors import InputError
from protomotions_eval.integrations.remote import batched
from protomotions_eval.integrations.remote.batched import CameraDescription, Layout, Tensors, TrackerDescription
from protomotions_eval.utils.config import explain

TIMEOUT_VARIABLE = "PROTOMOTIONS_EVAL_TIMEOUT"
_DEFAULT_TIMEOUT = 120.0  # s
_MAX_ERROR_BYTES = 2**16  # The rest of a refusal is not read.
# Below the 5 s after which many servers close an idle connection, so that no request is sent on a closing one.
_KEEP_ALIVE = 2.0


class RemoteError(ConnectionError):
    """A server did not answer, or answered badly. It ends the run, and is never counted against the policy.

    Attributes:
        status: The HTTP status, if the server refused.
    """

    status: int | None = None


class Link:
    """Requests go straight to `url`: through no proxy, and after no redirect."""

    def __init__(self, url: str, timeout: float | None = None) -> None:
        self.url, self._timeout = _checked(url), _seconds(timeout)
        self._http = httpx.Client(
            headers={"accept-encoding": "identity", batched.SESSION_HEADER: secrets.token_hex(16)},
            timeout=self._timeout,
            limits=httpx.Limits(keepalive_expiry=_KEEP_ALIVE),
            verify=ssl.create_default_context(),
            trust_env=False,
        )
        weakref.finalize(self, self._http.close)
        self._max_request_bytes = 0

    def describe(self) -> TrackerDescription | CameraDescription | None:
        """What a server of ours hosts. None: the server is another's."""
        try:
            reply = self.post_json(batched.DESCRIBE, "", batched.MAX_DESCRIPTION_BYTES)
        except RemoteError as error:
            if error.status in (None, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise
            return None
        with self.reading(batched.DESCRIBE):
            description = batched.DESCRIPTION.validate_json(reply)
        self._http.headers[batched.DIGEST_HEADER] = description.digest
        self._max_request_bytes = description.max_request_bytes
        return description

    def post_json(self, route: str, text: str, max_reply_bytes: int) -> bytes:
        return self._post(route, text.encode(), "application/json", max_reply_bytes)

    def post_rows(
        self, route: str, rows: Tensors, reply_layout: Callable[[int], Layout], shared: Tensors | None = None
    ) -> Tensors:
        """Sends `rows` in as many requests as the server's limit takes, each with `shared`, and joins the replies."""
        shared, count = shared or {}, len(next(iter(rows.values())))
        room = self._max_request_bytes - batched.HEADER_BYTES - sum(it.nbytes for it in shared.values())
        size = min(max(room // max(sum(it[0].nbytes for it in rows.values()), 1), 1), batched.MAX_ROWS)
        replies = []
        for start in range(0, count, size):
            request = batched.encode({name: it[start : start + size] for name, it in rows.items()} | shared)
            layout = reply_layout(min(size, count - start))
            reply = self._post(route, request, "application/octet-stream", batched.max_bytes(layout))
            with self.reading(route):
                replies.append(batched.decode(reply, layout))
        with self.reading(route):
            return {name: joined([reply[name] for reply in replies]) for name in replies[0]}

    @contextmanager
    def reading(self, route: str) -> Iterator[None]:
        """Blames the server for what is wrong with its reply."""
        try:
            yield
        except (InputError, ValidationError) as error:
            problem = explain(error) if isinstance(error, ValidationError) else error
            raise RemoteError(f"{self.url}{route}: bad reply: {_printable(str(problem))}; check the server") from None

    def _post(self, route: str, body: bytes, media_type: str, max_reply_bytes: int) -> bytes:
        status, reply = self._exchange(route, body, media_type, max_reply_bytes)
        # The token goes only to a server that asks for one.
        token = batched.read_token()
        if status == HTTPStatus.UNAUTHORIZED and token and "authorization" not in self._http.headers:
            self._http.headers["authorization"] = f"Bearer {token}"
            status, reply = self._exchange(route, body, media_type, max_reply_bytes)
        if status != HTTPStatus.OK:
            said = reply.decode(errors="replace")
            said = said.replace(token, "<token>") if token else said
            error = RemoteError(f"{self.url}{route}: the server answered {status}: {_printable(said)}")
            error.status = status
            raise error
        return reply

    def _exchange(self, route: str, body: bytes, media_type: str, max_reply_bytes: int) -> tuple[int, bytes]:
        reply, deadline = bytearray(), time.monotonic() + self._timeout
        try:
            with self._http.stream("POST", self.url + route, content=body, headers={"content-type": media_type}) as it:
                is_refusal, announced = it.status_code != HTTPStatus.OK, int(it.headers.get("content-length", 0))
                for part in it.iter_raw():
                    reply += part
                    if is_refusal and len(reply) > _MAX_ERROR_BYTES:
                        break
                    if not is_refusal and max(announced, len(reply)) > max_reply_bytes:
                        problem = f"it is over the limit of {max_reply_bytes:,} bytes"
                        raise RemoteError(f"{self.url}{route}: bad reply: {problem}; check the server")
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("the reply trickles")
                return it.status_code, bytes(reply)
        except httpx.TimeoutException:
            fix = f"check the server, or set {TIMEOUT_VARIABLE} to more seconds"
            raise RemoteError(f"{self.url}{route}: no answer in {self._timeout:g} s; {fix}") from None
        except httpx.HTTPError as error:
            problem = _printable(str(error)) or type(error).__name__
            raise RemoteError(f"{self.url}{route}: {problem}; check that the server is running") from None


def joined(parts: list[torch.Tensor]) -> torch.Tensor:
    """The rows of several replies."""
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise InputError(f"its chunks have the shapes {list(min(shapes))} and {list(max(shapes))} in one batch")
    return torch.cat(parts)


def _checked(url: str) -> str:
    """A URL is written to results, so it may hold no secret. One that does is not repeated in the message."""
    if re.search(r"[@?#]", url):
        raise InputError(f"a server's URL may hold no user, password or query; put a token in {batched.TOKEN_VARIABLE}")
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL:
        parts = httpx.URL()
    if parts.scheme not in ("http", "https") or not parts.host or not 0 <= (parts.port or 0) < 2**16:
        raise InputError(f"{url}: expected a URL such as http://127.0.0.1:8443")
    return str(parts).rstrip("/")


def _seconds(timeout: float | None) -> float:
    given = os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT if timeout is None else timeout
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise InputError(f"the time-out is {given}; set {TIMEOUT_VARIABLE} or `timeout` to a number of seconds")
    return seconds


def _printable(text: str) -> str:
    """A server's words, cut short and with nothing that a terminal would obey."""
    return "".join(letter if letter.isprintable() else " " for letter in text[:400]).strip()
