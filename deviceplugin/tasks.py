"""Keeps the daemon's long-lived tasks running, so that none can die alone and unnoticed."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Literal

from msgspec import Struct

from deviceplugin.api.status import TaskStatus
from deviceplugin.logs import fields
from deviceplugin.text import cause

_log = logging.getLogger(__name__)

_FIRST_RETRY, _MAX_RETRY = 0.1, 2.0
_STEADY_AFTER = 5.0  # a run this long shows that the restart worked
_HOPELESS_AFTER = 30.0


class _Record(Struct, eq=False):
    name: str
    started: float | None = None  # None between a failure and the next start
    failing_since: float | None = None
    restarts: int = 0
    last_error: str | None = None


class Supervisor:
    """Starts a task again whenever it raises. A task that returns, or is cancelled, has finished."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._records: list[_Record] = []
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds only weak references

    def start(
        self, name: str, work: Callable[[], Awaitable[object]], fatal: tuple[type[Exception], ...] = ()
    ) -> asyncio.Task[None]:
        """A `fatal` error ends the task, and is left for whoever awaits it."""
        task = asyncio.create_task(self._keep_running(_Record(name), work, fatal), name=name)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def statuses(self) -> list[TaskStatus]:
        return [TaskStatus(one.name, self._state(one), one.restarts, one.last_error) for one in self._records]

    def hopeless(self) -> str | None:
        """Says which task cannot be kept running, if there is one. Only a new process can help then."""
        failing = (task for task in self.statuses() if task.state == "failing")
        return next((f"the task {task.name} keeps failing: {task.last_error}" for task in failing), None)

    def _state(self, record: _Record) -> Literal["running", "restarting", "failing"]:
        if record.failing_since is None or self._is_steady(record):
            return "running"
        return "failing" if self._clock() - record.failing_since > _HOPELESS_AFTER else "restarting"

    def _is_steady(self, record: _Record) -> bool:
        return record.started is not None and self._clock() - record.started >= _STEADY_AFTER

    async def _keep_running(
        self, record: _Record, work: Callable[[], Awaitable[object]], fatal: tuple[type[Exception], ...]
    ) -> None:
        self._records.append(record)
        pause = _FIRST_RETRY
        try:
            while True:
                record.started = self._clock()
                try:
                    await work()
                    return
                except fatal:
                    raise
                except Exception as error:
                    is_news = cause(error) != record.last_error
                    if record.failing_since is None or self._is_steady(record):
                        record.failing_since, pause, is_news = self._clock(), _FIRST_RETRY, True
                    record.started, record.last_error = None, cause(error)
                    if is_news:
                        _log.exception("a task failed; starting it again", extra=fields(task=record.name))
                await asyncio.sleep(pause)
                pause = min(2 * pause, _MAX_RETRY)
                record.restarts += 1
        finally:
            self._records.remove(record)


async def on_own_thread(name: str, work: Callable[[], object]) -> None:
    """Awaits blocking work that may last as long as the process, which a pool's thread should not."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Queue[Exception | None] = asyncio.Queue()

    def run() -> None:
        failure = None
        try:
            work()
        except Exception as error:
            failure = error
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(ended.put_nowait, failure)

    threading.Thread(target=run, name=name, daemon=True).start()
    if failure := await ended.get():
        raise failure
