"""Runs a helper process that may hang beyond killing, and never two of one kind."""

import asyncio
import contextlib
import errno
import fcntl
import logging
import os
import subprocess
import sys
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from deviceplugin.files import is_absence
from deviceplugin.logs import fields
from deviceplugin.tasks import within
from deviceplugin.text import cause

_log = logging.getLogger(__name__)

_MAX_COMPLAINT = 8192
_EXIT_WAIT = 1.0
_MAX_LINE = 1 << 20
_CANNOT_CREATE = (errno.EROFS, errno.ENOSPC, errno.EDQUOT)


class HelperError(Exception):
    """The helper could not start, failed or gave no answer."""


class StillRunning(HelperError):
    """An earlier helper has not ended, so no other starts."""


class _Tail(asyncio.Protocol):
    """The end of a child's standard error, where a traceback would be."""

    def __init__(self) -> None:
        self.content = b""
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.content = (self.content + data)[-_MAX_COMPLAINT:]

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


class Helper:
    """The child inherits a lock on `lock_path`, so one left stuck by an earlier daemon counts too."""

    def __init__(self, module: str, lock_path: Path) -> None:
        self._module = module
        self._lock_path = lock_path
        self._process: subprocess.Popen[bytes] | None = None
        self._complaint = ""

    @property
    def busy(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def locked_elsewhere(self) -> bool:
        try:
            for lock in self._take_lock():
                os.close(lock)
        except StillRunning:
            return True
        return False

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    async def answers(self, arguments: Sequence[str], kind: Any, deadline: float) -> AsyncGenerator[Any]:
        """The child is killed if it is silent for `deadline`, or when the caller stops."""
        process, answers = self._start(arguments)
        reader = asyncio.StreamReader(limit=_MAX_LINE)
        errors, transports = _Tail(), []
        try:
            for protocol, pipe in ((asyncio.StreamReaderProtocol(reader), answers), (errors, process.stderr)):
                transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda p=protocol: p, pipe)  # type: ignore[misc]
                transports.append(transport)
            while line := await within(reader.readline(), deadline):
                yield msgspec.json.decode(line, type=kind)
            await self._exit()
            with contextlib.suppress(TimeoutError):
                await within(errors.closed.wait(), _EXIT_WAIT)
        except TimeoutError:
            raise HelperError(f"gave no answer in {deadline:g} s") from None
        except msgspec.DecodeError:
            raise HelperError("ended in the middle of an answer") from None
        finally:
            process.kill()
            for transport in transports:
                transport.close()
            self._log_once(errors.content.decode(errors="replace").strip())
            await self._exit()
        if status := process.returncode:
            raise HelperError(f"died of signal {-status}" if status < 0 else f"exited with status {status}")

    def _log_once(self, complaint: str) -> None:
        if complaint and complaint != self._complaint:
            _log.warning("a helper wrote to standard error", extra=fields(helper=self._module, stderr=complaint))
        self._complaint = complaint

    async def _exit(self) -> None:
        # Polled, because waiting would hold a thread for as long as the child is stuck.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_WAIT):
                while self.busy:
                    await asyncio.sleep(0.01)

    def _start(self, arguments: Sequence[str]) -> tuple[subprocess.Popen[bytes], BinaryIO]:
        """It answers on a pipe of its own, because NVML prints to standard output."""
        if self.busy:
            raise StillRunning("is still stuck")
        with contextlib.ExitStack() as its_own:
            for lock in (locks := self._take_lock()):
                its_own.callback(os.close, lock)
            try:
                ours, theirs = os.pipe()
                its_own.callback(os.close, theirs)
                answers = open(ours, "rb", buffering=0)  # noqa: SIM115 - its transport closes it
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", self._module, str(theirs), *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    pass_fds=[*locks, theirs],
                )
            except OSError as error:
                raise HelperError(f"could not start: {error}") from error
        return self._process, answers

    def _take_lock(self) -> list[int]:
        try:
            lock = os.open(self._lock_path, os.O_RDONLY | os.O_CREAT, 0o600)
        except OSError as error:
            if is_absence(error) or error.errno in _CANNOT_CREATE:
                return []  # there is no lock for an earlier child to hold, so `busy` alone guards
            raise StillRunning(f"of another process may be running ({cause(error)})") from error
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(lock)
            raise StillRunning("of another process is still running") from None
        return [lock]
