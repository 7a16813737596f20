"""A client's HTTP connection to one policy server."""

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
_MAX_ERROR_BYTES = 2**16  # No more than this is read of an error reply.
# Many servers close an idle connection after 5 s. Dropping it sooner keeps requests off a closing connection.
_KEEP_ALIVE = 2.0  # s


class RemoteError(ConnectionError):
    """A policy server did not answer or sent a bad reply. This ends the run, and never counts as a failed episode."""

    status: int | None = None
    """The HTTP status, if the server refused the request."""


class Connection:
    """An HTTP connection to the server at `url`. It uses no proxy and follows no redirect."""

    def __init__(self, url: str, timeout: float | None = None) -> None:
        self.url, self._timeout = _checked_url(url), _timeout_seconds(timeout)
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
        """Returns the description of the served policy, or None if the server is not a `PolicyServer`."""
        try:
            reply = self.post(batched.DESCRIBE, "", batched.MAX_DESCRIPTION_BYTES)
        except RemoteError as error:
            if error.status in (None, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise
            return None
        with checking_reply(self.url + batched.DESCRIBE):
            description = batched.DESCRIPTION.validate_json(reply)
        self._http.headers[batched.DIGEST_HEADER] = description.digest
        self._max_request_bytes = description.max_request_bytes
        return description

    def post_rows(
        self, route: str, rows: Tensors, reply_layout: Callable[[int], Layout], shared: Tensors | None = None
    ) -> Tensors:
        """Splits `rows` into requests that fit the server's size limit, adds `shared` to each, and joins replies."""
        shared, count = shared or {}, len(next(iter(rows.values())))
        free_bytes = self._max_request_bytes - batched.HEADER_BYTES - sum(it.nbytes for it in shared.values())
        size = min(max(free_bytes // max(sum(it[0].nbytes for it in rows.values()), 1), 1), batched.MAX_ROWS)
        replies = []
        for start in range(0, count, size):
            request = batched.encode({name: it[start : start + size] for name, it in rows.items()} | shared)
            layout = reply_layout(min(size, count - start))
            reply = self.post(route, request, batched.max_bytes(layout))
            with checking_reply(self.url + route):
                replies.append(batched.decode(reply, layout))
        with checking_reply(self.url + route):
            return {name: concatenate([reply[name] for reply in replies]) for name in replies[0]}

    def post(self, route: str, body: str | bytes, max_reply_bytes: int) -> bytes:
        """Sends JSON as `str` or tensors as `bytes`, and returns the reply's body."""
        status, reply = self._exchange(route, body, max_reply_bytes)
        # The token is sent only to a server that asks for one.
        token = batched.read_token()
        if status == HTTPStatus.UNAUTHORIZED and token and "authorization" not in self._http.headers:
            self._http.headers["authorization"] = f"Bearer {token}"
            status, reply = self._exchange(route, body, max_reply_bytes)
        if status != HTTPStatus.OK:
            message = reply.decode(errors="replace")
            message = message.replace(token, "<token>") if token else message
            error = RemoteError(f"{self.url}{route}: the server answered {status}: {_printable(message)}")
            error.status = status
            raise error
        return reply

    def _exchange(self, route: str, body: str | bytes, max_reply_bytes: int) -> tuple[int, bytes]:
        reply, deadline = bytearray(), time.monotonic() + self._timeout
        headers = {"content-type": "application/json" if isinstance(body, str) else "application/octet-stream"}
        try:
            with self._http.stream("POST", self.url + route, content=body, headers=headers) as it:
                is_error, announced = it.status_code != HTTPStatus.OK, int(it.headers.get("content-length", 0))
                for part in it.iter_raw():
                    reply += part
                    if is_error and len(reply) > _MAX_ERROR_BYTES:
                        break
                    if not is_error and max(announced, len(reply)) > max_reply_bytes:
                        problem = f"it is over the limit of {max_reply_bytes:,} bytes"
                        raise RemoteError(f"{self.url}{route}: bad reply: {problem}; check the server")
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("the reply arrives too slowly")
                return it.status_code, bytes(reply)
        except httpx.TimeoutException:
            fix = f"check the server, or set {TIMEOUT_VARIABLE} to more seconds"
            raise RemoteError(f"{self.url}{route}: no answer in {self._timeout:g} s; {fix}") from None
        except httpx.HTTPError as error:
            problem = _printable(str(error)) or type(error).__name__
            raise RemoteError(f"{self.url}{route}: {problem}; check that the server is running") from None


@contextmanager
def checking_reply(url: str) -> Iterator[None]:
    """Turns an error in parsing or checking a reply from `url` into a `RemoteError`."""
    try:
        yield
    except (InputError, ValidationError) as error:
        problem = explain(error) if isinstance(error, ValidationError) else error
        raise RemoteError(f"{url}: bad reply: {_printable(str(problem))}; check the server") from None


def concatenate(parts: list[torch.Tensor]) -> torch.Tensor:
    """Concatenates the rows of several replies, which must all have one shape."""
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise InputError(f"its chunks have the shapes {list(min(shapes))} and {list(max(shapes))} in one batch")
    return torch.cat(parts)


def _checked_url(url: str) -> str:
    """Normalises a URL. Results store it, so one that may hold a secret is refused without being quoted."""
    if re.search(r"[@?#]", url):
        raise InputError(f"a server's URL may hold no user, password or query; put a token in {batched.TOKEN_VARIABLE}")
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL:
        parts = httpx.URL()
    if parts.scheme not in ("http", "https") or not parts.host or not 0 <= (parts.port or 0) < 2**16:
        raise InputError(f"{url}: expected a URL such as http://127.0.0.1:8443")
    return str(parts).rstrip("/")


def _timeout_seconds(timeout: float | None) -> float:
    given = os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT if timeout is None else timeout
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise InputError(f"the time-out is {given}; set {TIMEOUT_VARIABLE} or `timeout` to a number of seconds")
    return seconds


def _printable(text: str) -> str:
    """Truncates a server's text and removes control characters, so that it is safe to print."""
    return "".join(letter if letter.isprintable() else " " for letter in text[:400]).strip()
