"""Probes and metrics, on the standard library's server. Routes run on the caller's loop, so a stuck loop fails them."""

import asyncio
import contextlib
import hmac
import io
import ipaddress
import logging
import socket
import socketserver
import urllib.parse
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import CancelledError
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

from deviceplugin.api import read_key
from deviceplugin.api.limits import MAX_CONNECTIONS, MAX_REQUEST, REQUEST_TIMEOUT, RESPONSE_TIMEOUT
from deviceplugin.text import printable

_log = logging.getLogger(__name__)

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ACCEPT_AGAIN = 0.2


class Response(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


_Routes = Mapping[str, Callable[[bool], Awaitable[Response]]]  # each is told whether the caller is trusted


def verdict(problem: str | None) -> Response:
    status = HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK
    return Response(status, f"{printable(problem or 'ok')}\n".encode())


_CROWDED_OUT = verdict("too many connections")


class _ShortRequest(io.RawIOBase):
    """The library alone would buffer 6 MiB of headers for each client."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._left = MAX_REQUEST

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._left <= 0:
            raise ConnectionAbortedError("the request is too long")
        count = self._connection.recv_into(buffer)
        self._left -= count
        return count


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"
    timeout = REQUEST_TIMEOUT

    def handle(self) -> None:
        self.rfile.close()
        self.rfile = io.BufferedReader(_ShortRequest(self.connection))
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self) -> None:
        self._send(self.server.answer(self.connection, *self.path.partition("?")[::2]))

    def do_POST(self) -> None:
        self._send(Response(HTTPStatus.METHOD_NOT_ALLOWED, b"only GET and HEAD are served\n"))

    do_HEAD = do_GET
    do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_POST

    def _send(self, response: Response) -> None:
        self.connection.settimeout(RESPONSE_TIMEOUT)
        self.send_response_only(response.status)
        self.send_header("Content-Type", response.content_type)
        self.send_header("Content-Length", str(len(response.body)))
        self.send_header("Allow", "GET, HEAD")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.body)

    def log_message(self, format: str, *arguments: Any) -> None:
        """The library would write to standard error, which can block."""


class _Server(socketserver.ThreadingTCPServer):
    """The loop accepts, and a short-lived thread serves each connection."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 128
    timeout = 0

    def __init__(self, family: socket.AddressFamily, address: Any, routes: _Routes, key: str) -> None:
        self._key = key.encode()
        self.address_family = family
        self._routes = routes
        self._loop = asyncio.get_running_loop()
        self._open: dict[Any, asyncio.Task[Any] | None] = {}  # oldest first, each with the route that it waits for
        super().__init__(address, _Handler)
        self.socket.setblocking(False)
        self._listen()

    def server_bind(self) -> None:
        if self.address_family is socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def _listen(self) -> None:
        self._loop.add_reader(self.socket, self.handle_request)

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError:
            # Without a descriptor to spare the socket stays readable, and the loop would spin.
            self._loop.remove_reader(self.socket)
            self._loop.call_later(_ACCEPT_AGAIN, self._listen)
            raise

    def process_request(self, request: Any, client_address: Any) -> None:
        self._open[request] = None
        for oldest in list(self._open)[:-MAX_CONNECTIONS]:  # so that idlers cannot lock a probe out
            if route := self._open.pop(oldest, None):
                route.cancel()  # or its thread would go on waiting, and a flood would leave thousands
            with contextlib.suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self._open.pop(request, None)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.exception("could not serve an HTTP request")

    def answer(self, connection: socket.socket, path: str, query: str) -> Response:
        if path not in self._routes:
            return Response(HTTPStatus.NOT_FOUND, f"try {', '.join(self._routes)}\n".encode())
        answer = asyncio.run_coroutine_threadsafe(self._route(connection, path, self._trusts(query)), self._loop)
        try:
            return answer.result(RESPONSE_TIMEOUT)
        except TimeoutError:
            answer.cancel()
            return verdict("the daemon's loop does not answer")
        except CancelledError:
            return _CROWDED_OUT

    def _trusts(self, query: str) -> bool:
        """By the address that we listen on, never the caller's: a mesh's sidecar calls from loopback for anyone."""
        if ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback:
            return True
        given = dict(urllib.parse.parse_qsl(query)).get(read_key.PARAMETER, "")
        return bool(given) and hmac.compare_digest(given.encode(), self._key)

    async def _route(self, connection: socket.socket, path: str, trusted: bool) -> Response:
        if connection not in self._open:
            return _CROWDED_OUT
        self._open[connection] = asyncio.current_task()
        return await self._routes[path](trusted)


async def listen(host: str, port: int, routes: _Routes, key: str = "") -> None:
    """Serves GET and HEAD from when it returns. Raises OSError."""
    everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    found = await asyncio.get_running_loop().getaddrinfo(host or everywhere, port, type=socket.SOCK_STREAM)
    family, *_, place = min(found)  # IPv4, for a name that has both
    _Server(family, place, routes, key)  # the loop keeps it, as a reader
