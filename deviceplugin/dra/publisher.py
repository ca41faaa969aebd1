"""Keeps the node's ResourceSlices true, from threads of its own, so that the API server delays nothing else."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from deviceplugin.dra.devices import Attributes
from deviceplugin.dra.slices import Owner, writes_for
from deviceplugin.model import Coverage
from deviceplugin.tasks import Supervisor, on_own_thread
from deviceplugin.text import cause

if TYPE_CHECKING:
    from deviceplugin.dra.api import DraApi

_SOURCE = "dra-slices"
_RESYNC = 300.0  # in case the watch has died unseen
_RESYNC_UNWATCHED = 10.0
_FIRST_RETRY, _MAX_RETRY = 0.1, 10.0
_SLOW = 2.0
_REST = 0.05  # so that a card's vGPUs make few writes


class Publisher:
    """The kubelet deletes the slices at each of its starts, so they are watched."""

    def __init__(self, driver: str, node: str, on_runtime: Callable[[str], object], tasks: Supervisor) -> None:
        self._driver, self._node = driver, node
        self._on_runtime = on_runtime
        self._devices: Mapping[str, Attributes] | None = None
        self._prompted, self._connecting = threading.Event(), threading.Lock()
        self._api: DraApi | None = None
        self._owner: Owner | None = None
        self._problem: str | None = None
        self._watch_problem: str | None = None
        self._busy_since: float | None = None
        tasks.start(_SOURCE, lambda: on_own_thread(_SOURCE, self._keep_publishing))
        tasks.start("dra-watch", lambda: on_own_thread("dra-watch", self._keep_watching))

    @property
    def coverage(self) -> Coverage:
        since = self._busy_since
        slow = "the API server is slow" if since and time.monotonic() > since + _SLOW else None
        if problem := self._problem or slow:
            return Coverage(
                _SOURCE, "reduced", f"cannot publish ResourceSlices ({problem}); the scheduler's view is stale"
            )
        if self._watch_problem:
            return Coverage(_SOURCE, "reduced", f"cannot watch ResourceSlices ({self._watch_problem})")
        return Coverage(_SOURCE, "working" if self._owner else "idle")

    def api(self) -> "DraApi":
        from deviceplugin.dra.api import DraApi  # slow, so not on the way to the first list

        with self._connecting:
            self._api = self._api or DraApi(self._driver, self._node)
            return self._api

    def publish(self, devices: Mapping[str, Attributes]) -> None:
        if devices != self._devices:
            self._devices = devices
            self.prompt()

    def prompt(self) -> None:
        self._prompted.set()

    def _keep_publishing(self) -> None:
        pause = _FIRST_RETRY
        while True:
            self._prompted.wait(pause if self._problem else _RESYNC_UNWATCHED if self._watch_problem else _RESYNC)
            self._prompted.clear()
            self._busy_since = time.monotonic()
            try:
                self._sync()
                self._problem, pause = None, _FIRST_RETRY
            except Exception as error:
                # The Node may have been made anew, under another UID.
                self._problem, self._owner, pause = cause(error)[:300], None, min(2 * pause, _MAX_RETRY)
            self._busy_since = None
            time.sleep(_REST)

    def _sync(self) -> None:
        api = self.api()
        existing = api.slices()
        if self._owner is None or not existing:
            uid, runtime = api.node()
            self._owner = Owner(self._driver, self._node, uid)
            self._on_runtime(runtime)
        if self._devices is not None:
            api.write(writes_for(self._owner, self._devices, existing))

    def _keep_watching(self) -> None:
        while True:
            try:
                for _ in self.api().changes():
                    self._watch_problem = None
                    self.prompt()
            except Exception as error:
                self._watch_problem = cause(error)[:300] if self._devices else None
            self.prompt()
            time.sleep(_RESYNC_UNWATCHED)
