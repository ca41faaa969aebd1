"""Reaches the cluster through the user's kubectl, so that every kubeconfig, login method and flag works as it does."""

import asyncio
import contextlib
import re
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple, TypeVar

import httpx2
import msgspec

from deviceplugin.text import cause, printable

_T = TypeVar("_T")

_LOG_PREFIX = re.compile(r"[IWE][0-9]{4} [^\]]*\] ")


class ClusterError(Exception):
    """Its `code` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class Ran(NamedTuple):
    """What a command in a pod came to. Its status is also 1 if kubectl could not run it."""

    status: int
    output: bytes
    complaint: str


class _Refusal(msgspec.Struct):
    message: str


class Kubectl:
    """`flags` are kubectl's own, such as --context."""

    def __init__(self, flags: Sequence[str]) -> None:
        program = shutil.which("kubectl") or shutil.which("oc")
        if program is None:
            raise ClusterError("kubectl is not on the PATH")
        self._command = [program, *flags]

    @contextlib.asynccontextmanager
    async def api(self) -> AsyncIterator["Api"]:
        # Only this user can enter the directory.
        with tempfile.TemporaryDirectory() as directory:
            socket = f"{directory}/api"
            reading_only = "--reject-methods=^(POST|PUT|PATCH|DELETE)$"
            command, pipe = [*self._command, "proxy", f"--unix-socket={socket}", reading_only], asyncio.subprocess.PIPE
            proxy = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
            api, relay = Api(socket), asyncio.create_task(_relay_complaints(proxy))
            try:
                assert proxy.stdout
                if not await proxy.stdout.readline():
                    await relay
                    raise ClusterError("kubectl could not reach the cluster")
                yield api
            finally:
                await _end(proxy)
                relay.cancel()
                await api.close()

    async def run(self, namespace: str, pod: str, command: Sequence[str], stdin: bytes | None, deadline: float) -> Ran:
        arguments = ["exec", *(() if stdin is None else ["-i"]), "-n", namespace, pod, "-c", "plugin", "--", *command]
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(*self._command, *arguments, stdin=pipe, stdout=pipe, stderr=pipe)
        try:
            output, complaint = await asyncio.wait_for(process.communicate(stdin or b""), deadline)
        except TimeoutError:
            raise ClusterError(f"no answer in {deadline:g} s") from None
        finally:
            await _end(process)
        lines = complaint.decode(errors="replace").splitlines()
        said = " ".join(line for line in lines if not line.startswith("command terminated with exit code"))
        return Ran(process.returncode or 0, output, said)


async def _relay_complaints(proxy: asyncio.subprocess.Process) -> None:
    """A login's prompt, or why the server cannot be reached. Not the line for each node that we gave up on."""
    said = set()
    while proxy.stderr and (line := await proxy.stderr.readline()):
        text = _LOG_PREFIX.sub("", line.decode(errors="replace").rstrip(), count=1)
        if text not in said and "context canceled" not in text:
            said.add(text)
            print(printable(text), file=sys.stderr)


async def _end(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()


class Api:
    """Reads from the API server."""

    def __init__(self, socket: str) -> None:
        self._socket = socket
        # One connection each: a shared pool's cost grows with the square of the requests that wait.
        self._idle: list[httpx2.AsyncClient] = []

    async def get(self, path: str, kind: type[_T], deadline: float, **query: str) -> _T:
        client = self._idle.pop() if self._idle else self._connect()
        try:
            async with asyncio.timeout(deadline):
                response = await client.get(path, params=query)
        except TimeoutError:
            raise ClusterError(f"no answer in {deadline:g} s") from None
        except httpx2.HTTPError as error:
            raise ClusterError(cause(error)) from error
        finally:
            self._idle.append(client)
        try:
            if response.is_success:
                return msgspec.json.decode(response.content, type=kind)
            message = msgspec.json.decode(response.content, type=_Refusal).message
        except msgspec.DecodeError as error:
            message = f"an answer that cannot be read: {error}" if response.is_success else response.text.strip()
        raise ClusterError(message[:300] or response.reason_phrase, response.status_code)

    async def close(self) -> None:
        for client in self._idle:
            await client.aclose()

    def _connect(self) -> httpx2.AsyncClient:
        transport = httpx2.AsyncHTTPTransport(uds=self._socket, verify=False)  # no TLS; kubectl does that
        return httpx2.AsyncClient(transport=transport, base_url="http://localhost", timeout=None)
