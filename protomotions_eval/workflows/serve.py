"""The `serve` workflow, which serves one policy over HTTP with FastAPI and uvicorn."""

import asyncio
import hmac
import ipaddress
import logging
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from motion_lib.errors import InputError, error_context
from motion_lib.paths import user_path
from protomotions_eval.integrations.lerobot.policy import load_lerobot
from protomotions_eval.integrations.remote import ProtocolError, batched
from protomotions_eval.integrations.remote.handlers import CameraService, Handler, PolicyService, TrackerService
from protomotions_eval.model.robot import Robot, g1
from protomotions_eval.policies.loading import load_policy_file
from protomotions_eval.policies.policy import Policy
from protomotions_eval.runtime.kernels import open_device
from protomotions_eval.tasks.policy import ChunkPolicy
from protomotions_eval.utils.files import is_url
from protomotions_eval.workflows.config import ServeConfig

try:
    import uvicorn
    from fastapi import FastAPI, Request, Response
    from fastapi.responses import JSONResponse
    from starlette.exceptions import HTTPException
    from starlette.requests import ClientDisconnect
except ImportError as error:
    raise InputError(f"serving needs {error.name}; run pip install -e '.[serve]' in the checkout") from None

_MIN_TOKEN_LENGTH = 16
_MAX_SESSION_LENGTH = 64
_KEEP_ALIVE = 75  # s


class PolicyServer:
    """An HTTP server for one policy. Constructing it loads the policy and opens a socket at `url`.

    Args:
        policy: A tracker's file, a LeRobot checkpoint's folder, a `Policy` or a `ChunkPolicy`.
        settings: The options of the `serve` command, such as `host`, `port` and `device`.
    """

    def __init__(self, policy: str | Path | Policy | ChunkPolicy, **settings: Any) -> None:
        config, self._token = ServeConfig.load(overrides=settings), batched.read_token()
        if self._token and len(self._token) < _MIN_TOKEN_LENGTH:
            raise InputError(f"{batched.TOKEN_VARIABLE} is easy to guess; use {_MIN_TOKEN_LENGTH} characters or more")
        if not self._token and not _is_loopback(config.host):
            raise InputError(f"other machines can reach {config.host}; set {batched.TOKEN_VARIABLE} to a long secret")
        if config.tls_key_file and not config.tls_cert_file:
            raise InputError("a TLS key needs its certificate; pass --tls-cert-file")
        self._service = _make_service(policy, config)
        self._worker = ThreadPoolExecutor(1, "policy")
        options = uvicorn.Config(
            self._app(),
            log_config=None,
            access_log=False,
            proxy_headers=False,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE,
            timeout_graceful_shutdown=5,
            ssl_certfile=config.tls_cert_file,
            ssl_keyfile=config.tls_key_file,
        )
        with error_context(f"the TLS certificate {config.tls_cert_file} or its key"):
            options.load()
        self._server, self._socket = uvicorn.Server(options), _listen(config.host, config.port)
        name = f"[{config.host}]" if ":" in config.host else config.host
        self.url = f"{'https' if options.is_ssl else 'http'}://{name}:{self._socket.getsockname()[1]}"

    def run(self) -> None:
        """Answers requests until `stop`, Ctrl-C or SIGTERM."""
        with self._socket, self._worker:
            self._server.run([self._socket])

    def stop(self) -> None:
        """Makes `run` return. Call it from another thread."""
        self._server.should_exit = True

    def _app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        for route, handler in self._service.handlers().items():
            app.add_api_route(route, self._endpoint(handler), methods=["POST"])

        @app.exception_handler(HTTPException)
        async def no_such_route(request: Request, error: HTTPException) -> Response:
            return JSONResponse({"error": error.detail}, error.status_code, error.headers)

        return app

    def _endpoint(self, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            try:
                self._check_headers(request)
                body, session = await request.body(), request.headers.get(batched.SESSION_HEADER, "")
                reply = await asyncio.wrap_future(self._worker.submit(handler, body, session))
            except ClientDisconnect:
                return Response(status_code=400)
            except ProtocolError as error:
                challenge = {"www-authenticate": "Bearer"} if error.status == 401 else None
                return JSONResponse({"error": str(error)[:400]}, error.status, challenge)
            except Exception as error:
                logging.getLogger(__name__).exception("the policy failed on %s", request.scope["path"])
                return JSONResponse({"error": f"the policy raised {error!r:.400}"}, 500)
            return Response(reply, media_type=f"application/{'json' if isinstance(reply, str) else 'octet-stream'}")

        return answer

    def _check_headers(self, request: Request) -> None:
        """Refuses a request whose headers are not allowed, before any of its body is read."""
        headers, served = request.headers, self._service.description
        # A browser sends Origin with every POST. After DNS rebinding, Host still has the page's domain name.
        if "origin" in headers:
            raise ProtocolError("requests from web pages are refused", 403)
        if not self._token and not _is_loopback(_host_name(headers.get("host", ""))):
            raise ProtocolError("without a token, only localhost and loopback addresses are served", 403)
        authorization = headers.get("authorization", "").encode()
        if self._token and not hmac.compare_digest(authorization, f"Bearer {self._token}".encode()):
            raise ProtocolError(f"the token is missing or wrong; set {batched.TOKEN_VARIABLE} as on the server", 401)
        if "transfer-encoding" in headers:
            raise ProtocolError("send a Content-Length", 411)
        if int(headers.get("content-length", 0)) > served.max_request_bytes:
            raise ProtocolError(f"a request may hold {served.max_request_bytes >> 20} MiB; see --max-request-mib", 413)
        if len(headers.get(batched.SESSION_HEADER, "")) > _MAX_SESSION_LENGTH:
            raise ProtocolError(f"{batched.SESSION_HEADER} may hold {_MAX_SESSION_LENGTH} characters")
        if headers.get(batched.DIGEST_HEADER, served.digest) != served.digest:
            raise ProtocolError("the server now has another policy than when this run began", 412)


def _make_service(policy: str | Path | Policy | ChunkPolicy, config: ServeConfig) -> PolicyService:
    device, max_request_bytes = open_device(config.device), config.max_request_mib << 20
    if isinstance(policy, str | Path):
        if is_url(policy):
            raise InputError("a server loads its policy from disk; give a file or a folder, not a URL")
        is_folder = user_path(policy).is_dir()
        policy = load_lerobot(policy, device) if is_folder else load_policy_file(policy, config.contract)
    elif config.contract is not None:
        raise InputError("a loaded policy takes no contract; pass the contract to load_policy_file instead")
    if isinstance(policy, ChunkPolicy):
        return CameraService(policy, max_request_bytes)
    robot = g1() if config.robot is None else Robot(config.robot)
    with error_context(policy.origin or "the policy"):
        return TrackerService(policy, robot, device, max_request_bytes)


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen at {host}:{port} ({error.strerror}); choose another host or port") from None
    # Accepted connections inherit this. Without it, each reply's body waits 40 ms for the ACK of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
