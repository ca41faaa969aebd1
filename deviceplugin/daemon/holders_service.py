"""Keeps the claims current from pod-resources."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from deviceplugin.config.settings import Settings
from deviceplugin.inventory.engine import Engine
from deviceplugin.kubelet.pod_resources import PodResources
from deviceplugin.model import Coverage

_log = logging.getLogger(__name__)

# The kubelet allows 100 requests a second to all of its clients together.
_MIN_PAUSE = 0.25
_THROTTLED_PAUSE = 5.0
_MAX_PAUSE = 10.0
_IDLE_PAUSE = 60.0


class HoldersService:
    def __init__(self, settings: Settings, engine: Engine, on_change: Callable[[], None]) -> None:
        self._engine = engine
        self._on_change = on_change
        self._api = PodResources(settings.pod_resources_socket, settings.pod_name, engine.claims)
        self._asked = False
        self._needed = asyncio.Event()

    @property
    def coverage(self) -> Coverage:
        unreadable = self._engine.claims.checkpoint_problem
        if not self._asked:
            return Coverage("holders", "idle", "not asked yet")
        if self._api.problem is None:
            return Coverage("holders", "reduced" if unreadable else "working", unreadable or "")
        fallback = "holders come from the checkpoint and may be stale"
        if unreadable:
            fallback = f"{unreadable}; any device may be held"
        return Coverage("holders", "reduced", f"{self._api.problem}; {fallback}")

    def follow(self) -> None:
        if self._engine.held or self._engine.claims.checkpoint_problem:
            self._needed.set()

    async def run(self) -> None:
        while True:
            engine = self._engine
            self._needed.clear()
            try:
                if await self._api.poll(engine.config.timings.kubelet_warm_up):
                    self._on_change()
            except Exception:
                _log.exception("could not ask pod-resources")
            self._asked = True
            least = _THROTTLED_PAUSE if self._api.throttled else _MIN_PAUSE
            await asyncio.sleep(min(max(engine.config.timings.interval, least), _MAX_PAUSE))
            if self._api.answers:
                # While nothing is held there is nothing to learn: a new holder comes through Allocate.
                warming_up = min(engine.config.timings.kubelet_warm_up, _IDLE_PAUSE)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._needed.wait(), warming_up if self._api.problem else _IDLE_PAUSE)
