"""The limits that keep a client from exhausting a server, and the admin socket's handler, which applies them."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

MAX_REQUEST = 16 << 10
MAX_CONNECTIONS = 32
REQUEST_TIMEOUT = 5.0
RESPONSE_TIMEOUT = 30.0


class OneShot:
    """Answers one request on each connection."""

    def __init__(self, terminator: bytes, respond: Callable[[bytes], Awaitable[bytes]]) -> None:
        self._terminator = terminator
        self._respond = respond
        self._open: list[asyncio.StreamWriter] = []

    async def __call__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._open.append(writer)
        if len(self._open) > MAX_CONNECTIONS:
            self._open.pop(0).transport.abort()  # the oldest, so that idlers cannot lock a probe out
        try:
            with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
                async with asyncio.timeout(REQUEST_TIMEOUT):
                    request = await reader.readuntil(self._terminator)
                async with asyncio.timeout(RESPONSE_TIMEOUT):
                    writer.write(await self._respond(request))
                    writer.close()
                    await writer.wait_closed()
        finally:
            writer.transport.abort()
            if writer in self._open:
                self._open.remove(writer)
