"""The unix socket on which commands ask the daemon: one JSON request, one JSON reply."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from deviceplugin import files
from deviceplugin.model import Coverage
from deviceplugin.report.status import Status
from deviceplugin.report.streams import MAX_REQUEST, OneShot
from deviceplugin.state.format import HistoryEntry
from deviceplugin.text import cause

SOCKET_NAME = "admin.sock"
_TIMEOUT = 30.0


class Request(msgspec.Struct):
    command: Literal[
        "status", "cordon", "uncordon", "clear", "nvml-pause", "nvml-resume", "release", "forget", "history"
    ]
    id: str = ""
    reason: str = ""


class Reply(msgspec.Struct, omit_defaults=True):
    ok: bool
    message: str = ""
    status: Status | None = None
    history: list[HistoryEntry] = []


class NoDaemon(Exception):
    pass


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    """A name for the socket that fits in sun_path, however deep the state directory is."""
    if len(os.fsencode(path)) <= files.MAX_SOCKET_PATH:
        yield str(path)
        return
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


def ask(state_dir: Path, request: Request) -> Reply:
    path = state_dir / SOCKET_NAME
    try:
        with socket.socket(socket.AF_UNIX) as connection, _address(path) as address:
            connection.settimeout(_TIMEOUT)
            connection.connect(address)
            connection.sendall(msgspec.json.encode(request) + b"\n")
            with connection.makefile("rb") as stream:
                return msgspec.json.decode(stream.read(), type=Reply)
    except (OSError, msgspec.DecodeError) as error:
        raise NoDaemon(f"no daemon answers on {path}: {cause(error)}") from error


class AdminServer:
    """Listens in the state directory, again whenever its socket has gone."""

    def __init__(self, state_dir: Path, handle: Callable[[Request], Awaitable[Reply]]) -> None:
        self._path = state_dir / SOCKET_NAME
        self._handle = handle
        self._server: asyncio.Server | None = None
        self._bound: files.Identity | None = None
        self.coverage = Coverage("admin-socket", "idle")

    async def maintain(self) -> None:
        if self._bound and files.identity(self._path) == self._bound:
            return
        self.close()
        listener = socket.socket(socket.AF_UNIX)
        try:
            files.remove(self._path)
            with _address(self._path) as address:
                listener.bind(address)
            self._path.chmod(0o600)  # before it listens, so nobody else can connect meanwhile
            handler = OneShot(b"\n", self._respond)
            self._server = await asyncio.start_unix_server(handler, sock=listener, limit=MAX_REQUEST)
        except OSError as error:
            listener.close()
            detail = f"cannot listen on {self._path} ({cause(error)}); status and cordon are unavailable"
            self.coverage = Coverage("admin-socket", "reduced", detail)
        else:
            self._bound = files.identity(self._path)
            self.coverage = Coverage("admin-socket", "working")

    def close(self) -> None:
        if self._bound and files.identity(self._path) == self._bound:
            files.remove(self._path)
        if self._server:
            self._server.close()
        self._server = self._bound = None

    async def _respond(self, line: bytes) -> bytes:
        try:
            request = msgspec.json.decode(line, type=Request)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return msgspec.json.encode(Reply(False, f"bad request: {error}"))
        return msgspec.json.encode(await self._handle(request))
