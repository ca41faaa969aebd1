"""Probes and metrics over HTTP. It runs on the daemon's loop, so a stuck loop fails the probes."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import NamedTuple

from deviceplugin.model import Coverage
from deviceplugin.report.streams import MAX_REQUEST, OneShot
from deviceplugin.text import cause, printable


class Response(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


def verdict(problem: str | None) -> Response:
    status = HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK
    return Response(status, f"{printable(problem or 'ok')}\n".encode())


class HttpServer:
    def __init__(self, address: tuple[str, int], routes: Mapping[str, Callable[[], Awaitable[Response]]]) -> None:
        self._address = address
        self._routes = routes
        self._server: asyncio.Server | None = None
        self.coverage = Coverage("http", "idle")

    async def maintain(self) -> None:
        """A port that is taken must not cost the node its GPUs, so binding is simply tried again."""
        if self._server:
            return
        host, port = self._address
        try:
            handler = OneShot(b"\r\n\r\n", self._respond)
            self._server = await asyncio.start_server(handler, host or None, port, limit=MAX_REQUEST)
            self.coverage = Coverage("http", "working")
        except OSError as error:
            self.coverage = Coverage("http", "reduced", f"cannot listen on {host}:{port} ({cause(error)})")

    async def _respond(self, request: bytes) -> bytes:
        method, _, rest = request.decode("latin-1").partition(" ")
        route = self._routes.get(rest.partition(" ")[0].partition("?")[0])
        if method not in ("GET", "HEAD"):
            response = Response(HTTPStatus.METHOD_NOT_ALLOWED, b"only GET and HEAD are served\n")
        elif route is None:
            response = Response(HTTPStatus.NOT_FOUND, f"try {', '.join(self._routes)}\n".encode())
        else:
            response = await route()
        head = (
            f"HTTP/1.1 {response.status.value} {response.status.phrase}\r\n"
            f"Content-Type: {response.content_type}\r\nContent-Length: {len(response.body)}\r\n"
            "Allow: GET, HEAD\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == "HEAD" else response.body)
