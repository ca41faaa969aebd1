"""Writers that are started ahead of their orders, because a pod waits for each and Python is slow to start."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from deviceplugin.host.helper import HelperError
from deviceplugin.tasks import within

_IS_SLOW_AFTER = 0.05  # and then another is started, so that the next card need not wait
_Process = asyncio.subprocess.Process


class Writers:
    """Keeps one waiting. They never load NVML, so they hold no GPU open, and can answer on standard output."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._waiting: asyncio.Task[_Process | None] | asyncio.Future[_Process | None] | None = None

    def stand_by(self) -> None:
        self._waiting = self._waiting or asyncio.create_task(_start())

    def under(self, lock: str) -> "_UnderLock":
        return _UnderLock(self, self._state_dir / lock)

    @contextlib.asynccontextmanager
    async def borrowed(self) -> AsyncGenerator[_Process]:
        """One that fails or is late is killed. If the kernel does not let it end, it keeps its lock."""
        waiting, self._waiting, loop = self._waiting, None, asyncio.get_running_loop()
        process = await waiting if waiting else None
        if (process := process if process and process.returncode is None else await _start()) is None:
            raise HelperError("could not start")
        timer, is_kept = loop.call_later(_IS_SLOW_AFTER, self.stand_by), False
        try:
            yield process
            if is_kept := self._waiting is None:
                self._waiting = kept = loop.create_future()
                kept.set_result(process)
        finally:
            timer.cancel()
            if not is_kept and process.returncode is None:
                process.kill()


class _UnderLock(NamedTuple):
    writers: Writers
    lock: Path

    async def answers(self, arguments: Sequence[str], kind: Any, deadline: float) -> AsyncGenerator[Any]:
        async with self.writers.borrowed() as process:
            assert process.stdin and process.stdout
            process.stdin.write(msgspec.json.encode([str(self.lock), *arguments]) + b"\n")
            try:
                while (line := await within(process.stdout.readline(), deadline)) != b"null\n":
                    yield msgspec.json.decode(line, type=kind)
            except TimeoutError:
                raise HelperError(f"gave no answer in {deadline:g} s") from None
            except msgspec.DecodeError:
                raise HelperError("ended in the middle of an answer") from None


async def _start() -> _Process | None:
    command, pipe = (sys.executable, "-P", "-m", "deviceplugin.host.writer", "1"), asyncio.subprocess.PIPE
    with contextlib.suppress(OSError, RuntimeError):  # the second, if no thread can be started to wait for it
        return await asyncio.create_subprocess_exec(
            *command, stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL
        )
    return None
