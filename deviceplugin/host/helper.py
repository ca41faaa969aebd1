"""Runs a helper process that may hang beyond killing, and never two of one kind."""

import asyncio
import contextlib
import errno
import fcntl
import logging
import os
import subprocess
import sys
from collections.abc import AsyncGenerator, Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from deviceplugin.files import is_absence
from deviceplugin.logs import fields
from deviceplugin.tasks import within
from deviceplugin.text import cause

_log = logging.getLogger(__name__)

_MAX_COMPLAINT = 8192
_EXIT_WAIT = 1.0
_MAX_LINE = 1 << 20
_PIPE_HOLDS = 1 << 16
_CANNOT_CREATE = (errno.EROFS, errno.ENOSPC, errno.EDQUOT)


class HelperError(Exception):
    """The helper could not start, failed or gave no answer."""


class StillRunning(HelperError):
    """An earlier helper has not ended, so no other starts."""


class Child:
    """One helper process. It answers on a pipe of its own, because NVML prints to standard output."""

    def __init__(self, module: str, arguments: Sequence[str] = (), locks: Sequence[int] = ()) -> None:
        """With no arguments, it waits for orders on standard input."""
        self._answers, self.complaint = asyncio.StreamReader(limit=_MAX_LINE), b""
        try:
            with contextlib.ExitStack() as its_own, contextlib.ExitStack() as ours:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, str(pipe := _pipe(self._heard, ours, its_own)), *arguments],
                    bufsize=0,
                    stdin=subprocess.DEVNULL if arguments else subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=_pipe(self._complained, ours, its_own),
                    pass_fds=[*locks, pipe],
                )
                if self.process.stdin:
                    ours.enter_context(self.process.stdin)
                self._pipes = ours.pop_all()
        except OSError as error:
            raise HelperError(f"could not start: {error}") from error

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def order(self, order: object) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # it has ended, which `answer` will show
            self.process.stdin.write(msgspec.json.encode(order) + b"\n")

    async def answer(self, kind: Any, deadline: float) -> Any:
        """Raises EOFError if it has no more."""
        try:
            if line := await within(self._answers.readline(), deadline):
                return msgspec.json.decode(line, type=kind)
        except TimeoutError:
            raise HelperError(f"gave no answer in {deadline:g} s") from None
        except msgspec.DecodeError:
            raise HelperError("ended in the middle of an answer") from None
        await self.wait()  # for its status, and its last words
        raise EOFError

    async def wait(self) -> None:
        # Polled, because waiting would hold a thread for as long as the child is stuck.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_WAIT):
                while self.is_running:
                    await asyncio.sleep(0.01)

    def end(self) -> None:
        self.process.kill()
        self._pipes.close()

    def _heard(self, data: bytes) -> None:
        self._answers.feed_data(data) if data else self._answers.feed_eof()

    def _complained(self, data: bytes) -> None:
        """Keeps the end, where a traceback would be."""
        self.complaint = (self.complaint + data)[-_MAX_COMPLAINT:]


def _pipe(take: Callable[[bytes], None], ours: contextlib.ExitStack, its_own: contextlib.ExitStack) -> int:
    """Returns the child's end. `take` gets what it writes, the last of it when `ours` closes, and b"" at its end."""
    # Not connect_read_pipe: uvloop's closes the descriptor twice, and the second close can hit another thread's.
    loop, (reading, writing) = asyncio.get_running_loop(), os.pipe()
    its_own.callback(os.close, writing)
    ours.callback(os.close, reading)

    def read() -> None:
        with contextlib.suppress(BlockingIOError):
            take(data := os.read(reading, _PIPE_HOLDS))
            if not data:
                loop.remove_reader(reading)

    os.set_blocking(reading, False)
    loop.add_reader(reading, read)
    ours.callback(loop.remove_reader, reading)
    ours.callback(read)
    return writing


class Helper:
    """The child inherits a lock on `lock_path`, so one left stuck by an earlier daemon counts too."""

    def __init__(self, module: str, lock_path: Path) -> None:
        self._module = module
        self._lock_path = lock_path
        self._child: Child | None = None
        self._complaint = b""

    @property
    def busy(self) -> bool:
        return self._child is not None and self._child.is_running

    def locked_elsewhere(self) -> bool:
        try:
            for lock in self._take_lock():
                os.close(lock)
        except StillRunning:
            return True
        return False

    def kill(self) -> None:
        if self._child:
            self._child.process.kill()

    async def answers(self, arguments: Sequence[str], kind: Any, deadline: float) -> AsyncGenerator[Any]:
        """The child is killed if it is silent for `deadline`, or when the caller stops."""
        if self.busy:
            raise StillRunning("is still stuck")
        locks = self._take_lock()
        try:
            self._child = child = Child(self._module, arguments, locks)
        finally:
            for lock in locks:
                os.close(lock)
        try:
            with contextlib.suppress(EOFError):
                while True:
                    yield await child.answer(kind, deadline)
        finally:
            child.end()
            if child.complaint != self._complaint:
                log_complaint(self._module, child)
            self._complaint = child.complaint
            await child.wait()
        if status := child.process.returncode:
            raise HelperError(f"died of signal {-status}" if status < 0 else f"exited with status {status}")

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


def log_complaint(module: str, child: Child) -> None:
    if complaint := child.complaint.decode(errors="replace").strip():
        _log.warning("a helper wrote to standard error", extra=fields(helper=module, stderr=complaint))
