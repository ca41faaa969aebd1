"""Keeps the claims current from pod-resources."""

import asyncio
import contextlib
from collections.abc import Callable

from deviceplugin.api.status import SourceState
from deviceplugin.config.settings import Settings
from deviceplugin.inventory.engine import Engine
from deviceplugin.kubelet.pod_resources import PodResources

# The kubelet allows 100 requests a second to all of its clients together.
_MIN_PAUSE = 0.25
_THROTTLED_PAUSE = 5.0
_MAX_PAUSE = 10.0
_IDLE_PAUSE = 60.0


class HoldersService:
    """Asks often while anything is held, and rarely otherwise."""

    def __init__(self, settings: Settings, engine: Engine, on_change: Callable[[], None]) -> None:
        self._node, self._claims = engine.node, engine.claims
        self._on_change = on_change
        self._api = PodResources(settings.pod_resources_socket, settings.pod_name, engine.claims)
        self._asked = False
        self._needed = asyncio.Event()

    @property
    def source_state(self) -> SourceState:
        unreadable = self._claims.checkpoint_problem
        if not self._asked:
            return SourceState("holders", "idle", "not asked yet")
        if self._api.problem is None:
            return SourceState("holders", "reduced" if unreadable else "working", unreadable or "")
        fallback = "holders come from the checkpoint and may be stale"
        if unreadable:
            fallback = f"{unreadable}; any device may be held"
        return SourceState("holders", "reduced", f"{self._api.problem}; {fallback}")

    def ask_if_needed(self) -> None:
        # Provisioning can also wait for a pod that has another plugin's device.
        is_awaited = any(progress.withholds for progress in self._node.progress.values()) or self._node.moving
        if self._node.holders.by_device or self._claims.checkpoint_problem or is_awaited:
            self._needed.set()

    async def run(self) -> None:
        while True:
            self._needed.clear()
            if await self._api.poll(self._node.config.timings.kubelet_warm_up):
                self._on_change()
            self._asked = True
            least = _THROTTLED_PAUSE if self._api.throttled else _MIN_PAUSE
            await asyncio.sleep(min(max(self._node.config.timings.interval, least), _MAX_PAUSE))
            if self._api.answers:
                # While nothing is held there is nothing to learn: a new holder comes through Allocate.
                warming_up = min(self._node.config.timings.kubelet_warm_up, _IDLE_PAUSE)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._needed.wait(), warming_up if self._api.problem else _IDLE_PAUSE)
