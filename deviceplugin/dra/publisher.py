"""Keeps the node's ResourceSlices true, from threads of its own, so that the API server delays nothing else."""

import threading
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import TYPE_CHECKING

from deviceplugin.api.status import SourceState
from deviceplugin.config.settings import Settings
from deviceplugin.dra.devices import Attributes
from deviceplugin.dra.slices import Owner, writes_for
from deviceplugin.host.container_runtime import cdi_support
from deviceplugin.tasks import Supervisor, on_own_thread
from deviceplugin.text import cause

if TYPE_CHECKING:
    from deviceplugin.dra.api import DraApi

NO_API = "the plugin runs with --no-kube-api, so it can publish no ResourceSlice"
_SOURCE = "dra-slices"
_RESYNC = 300.0  # in case the watch has died unseen
_RESYNC_UNWATCHED = 10.0
_FIRST_RETRY, _MAX_RETRY = 0.1, 10.0
_SLOW = 2.0
_REST = 0.05  # so that a card's vGPUs make few writes


class Publisher:
    """The kubelet deletes the slices at each of its starts, so they are watched."""

    def __init__(self, driver: str, settings: Settings, on_news: Callable[[], object], tasks: Supervisor) -> None:
        """`on_news` is called from a thread, when one of the public attributes may have changed."""
        self._driver, self._node = driver, settings.node_name or ""
        self._settings = settings
        self._on_news = on_news
        self.runtime = ""
        self.no_cdi: str | None = None
        self.may_write = settings.kube_api is not False
        self.listed_cards: frozenset[str] | None = None  # in the API server's slices; None if that is not known
        self._resting = not self.may_write
        self._devices: Mapping[str, Attributes] | None = None
        self._prompted, self._connecting = threading.Event(), threading.Lock()
        self._api: DraApi | None = None
        self._owner: Owner | None = None
        self._problem: str | None = None
        self._watch_problem: str | None = None
        self._busy_since: float | None = None
        if self.may_write:
            tasks.start(_SOURCE, lambda: on_own_thread(_SOURCE, self._keep_publishing))
            tasks.start("dra-watch", lambda: on_own_thread("dra-watch", self._keep_watching))

    @property
    def source_state(self) -> SourceState:
        if self._resting:
            return SourceState(_SOURCE, "off", "the plugin may not write ResourceSlices")
        since = self._busy_since
        slow = "the API server is slow" if since and time.monotonic() > since + _SLOW else None
        if problem := self._problem or slow:
            return SourceState(
                _SOURCE, "reduced", f"cannot publish ResourceSlices ({problem}); the scheduler's view is stale"
            )
        if self._watch_problem:
            return SourceState(_SOURCE, "reduced", f"cannot watch ResourceSlices ({self._watch_problem})")
        return SourceState(_SOURCE, "working" if self._owner else "idle")

    def api(self) -> "DraApi":
        from deviceplugin.dra.api import DraApi  # slow, so not on the way to the first list

        if self._settings.kube_api is False:
            raise PermissionError(NO_API)
        with self._connecting:
            self._api = self._api or DraApi(self._driver, self._node)
            return self._api

    def publish(self, devices: Mapping[str, Attributes]) -> None:
        if devices != self._devices:
            self._devices = devices
            self._resting &= not devices or self._settings.kube_api is False
            self.prompt()

    def rest(self) -> None:
        """The kubelet has deleted the slices that we could not. Nothing is tried until there is a device to publish."""
        self._resting, self.listed_cards = True, frozenset()

    def prompt(self) -> None:
        self._prompted.set()

    def _keep_publishing(self) -> None:
        pause = _FIRST_RETRY
        while True:
            soon = self._watch_problem or self.no_cdi
            self._prompted.wait(pause if self._problem else _RESYNC_UNWATCHED if soon else _RESYNC)
            self._prompted.clear()
            if self._resting:
                continue
            self._busy_since, before = time.monotonic(), self._news()
            try:
                self._sync()
                self._problem, self.may_write, pause = None, True, _FIRST_RETRY
            except Exception as error:
                # The Node may have been made anew, under another UID.
                self._problem, self._owner, pause = cause(error)[:300], None, min(2 * pause, _MAX_RETRY)
                self.may_write &= getattr(getattr(error, "status", None), "code", None) != HTTPStatus.FORBIDDEN
            self._busy_since = None
            if self._news() != before:
                self._on_news()
            time.sleep(_REST)

    def _news(self) -> object:
        return self.runtime, self.no_cdi, self.may_write, self.listed_cards

    def _sync(self) -> None:
        api, own = self.api(), self._settings
        existing = api.slices()
        if self._owner is None or not existing:
            uid, self.runtime = api.node()
            self._owner = Owner(self._driver, self._node, uid)
        cdi = cdi_support(self.runtime, own.paths, own.cdi_dir, own.runtime_config)
        self.no_cdi = cdi.evidence if cdi.works is False else None
        if (devices := {} if self.no_cdi else self._devices) is not None:
            cards = frozenset(str(attributes["physicalGpu"]["string"]) for attributes in devices.values())
            # A write that fails may have been made all the same.
            self.listed_cards = None if self.listed_cards is None else self.listed_cards | cards
            api.write(writes_for(self._owner, devices, existing))
            self.listed_cards = cards

    def _keep_watching(self) -> None:
        while True:
            try:
                for _ in () if self._resting else self.api().changes():
                    self._watch_problem = None
                    self.prompt()
            except Exception as error:
                self._watch_problem = cause(error)[:300] if self._devices else None
            self.prompt()
            time.sleep(_RESYNC_UNWATCHED)
