"""What the HTTP address serves."""

import asyncio
import time
from http import HTTPStatus

from deviceplugin.daemon.core import Daemon
from deviceplugin.kubelet.lock import NodeLock
from deviceplugin.model import Inventory
from deviceplugin.report.changes import CoverageLog
from deviceplugin.report.http import HttpServer, Response, verdict
from deviceplugin.report.metrics import CONTENT_TYPE, Metrics, View
from deviceplugin.tasks import Supervisor

_STUCK_AFTER = 30.0  # beyond the interval
_BIND_RETRY = 1.0


class Web:
    """It serves from before the daemon has its lock, so that a waiting instance passes its liveness probe."""

    def __init__(self, address: tuple[str, int], lock: NodeLock, supervisor: Supervisor | None = None) -> None:
        self._tasks = supervisor or Supervisor()
        self.metrics = Metrics()
        self.daemon: Daemon | None = None
        self._lock = lock
        self._rendering = asyncio.Lock()
        self._server = HttpServer(address, {"/healthz": self._live, "/readyz": self._ready, "/metrics": self._scrape})

    async def listen(self) -> None:
        log = CoverageLog()
        while True:
            await self._server.maintain()
            log.log_changes([self._server.coverage])
            if self._server.coverage.state == "working":
                return
            await asyncio.sleep(_BIND_RETRY)

    async def _live(self) -> Response:
        """Fails only where a restart helps."""
        if self._lock.directory_is_deleted():
            return verdict("the plugin directory's mount is of a deleted directory")
        if daemon := self.daemon:
            silent = time.monotonic() - daemon.last_pass
            if silent > daemon.engine.config.timings.interval + _STUCK_AFTER:
                return verdict(f"no check has finished for {silent:.0f} s")
        return verdict(self._tasks.hopeless())

    async def _ready(self) -> Response:
        if not (self.daemon and self.daemon.has_listed):
            return verdict(f"waiting for {self._lock.waiting_for or 'the first scan'}")
        problems = self.daemon.endpoints.problems().items()
        return verdict("; ".join(f"{name}: {problem}" for name, problem in problems if problem))

    async def _scrape(self) -> Response:
        async with self._rendering:
            view = View(Inventory(), {}, [], {})
            if daemon := self.daemon:
                engine, problems = daemon.engine, daemon.endpoints.problems()
                view = View(engine.inventory, problems, daemon.sources(), +engine.triage.xid_counts, engine.cards)
            return Response(HTTPStatus.OK, await asyncio.to_thread(self.metrics.renderer(view)), CONTENT_TYPE)
