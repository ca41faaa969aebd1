"""Writers that are started ahead of their orders, because a pod waits for each and Python is slow to start."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from deviceplugin.host.helper import Child, HelperError, log_complaint

_MODULE = "deviceplugin.host.writer"
_IS_SLOW_AFTER = 0.05  # and then another is started, so that the next card need not wait


class Writers:
    """Keeps one waiting. They never load NVML, so they hold no GPU open."""

    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._waiting: Child | None = None

    def stand_by(self) -> None:
        with contextlib.suppress(HelperError):  # the next order tries again, and reports it
            self._waiting = self._waiting or Child(_MODULE)

    def under(self, lock: str) -> "_UnderLock":
        return _UnderLock(self, self._state_dir / lock)

    @contextlib.asynccontextmanager
    async def borrowed(self) -> AsyncGenerator[Child]:
        """One that fails or is late is killed. If the kernel does not let it end, it keeps its lock."""
        child, self._waiting = self._waiting, None
        if child and not child.is_running:
            await _end(child)
            child = None
        child = child or Child(_MODULE)
        timer = asyncio.get_running_loop().call_later(_IS_SLOW_AFTER, self.stand_by)
        try:
            yield child
            self._waiting = self._waiting or child
        finally:
            timer.cancel()
            if child is not self._waiting:
                await _end(child)


async def _end(child: Child) -> None:
    child.end()
    log_complaint(_MODULE, child)
    await child.wait()


class _UnderLock(NamedTuple):
    writers: Writers
    lock: Path

    async def answers(self, arguments: Sequence[str], kind: Any, deadline: float) -> AsyncGenerator[Any]:
        async with self.writers.borrowed() as child:
            child.order([str(self.lock), *arguments])
            try:
                while (answer := await child.answer(kind | None, deadline)) is not None:
                    yield answer
            except EOFError:
                raise HelperError("ended in the middle of an answer") from None
