"""Sends events and the Node's condition from a thread of its own, so that the API server delays nothing."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from deviceplugin.api import read_key
from deviceplugin.api.saved import State
from deviceplugin.api.status import SourceState
from deviceplugin.config.schema import Config
from deviceplugin.config.settings import Settings
from deviceplugin.model import Inventory, Offer
from deviceplugin.report import announcements
from deviceplugin.report.announcements import Condition, Event, Topic
from deviceplugin.report.changes import Transition
from deviceplugin.tasks import Supervisor, on_own_thread
from deviceplugin.text import cause

if TYPE_CHECKING:
    from deviceplugin.report.kube_client import KubeClient

_log = logging.getLogger(__name__)

_GATHER = 1.0  # a GPU's vGPUs may fail over a few scans
_HEARTBEAT = 300.0
_MAX_RETRY = 60.0
_MAX_WAITING = 256
_BURST = 25
_KEPT_FOR_FAULTS = 8  # of the burst
_SECONDS_PER_EVENT = 10.0


def report_failed_start(node: str, problem: str) -> None:
    """One try, on the way out."""
    from deviceplugin.report.kube_client import KubeClient

    try:
        KubeClient(node).send_event(announcements.bad_config(problem, "The plugin cannot start"))
    except Exception as error:
        _log.warning("cannot report the bad configuration to the API server: %s", cause(error)[:300])


class ClusterReporter:
    """Tells the cluster of each change, in order, as fast as the API server allows."""

    def __init__(
        self,
        settings: Settings,
        supervisor: Supervisor,
        state: State,
        on_labels: Callable[[Mapping[str, str]], object],
    ) -> None:
        """`on_labels` is called from the reporter's thread."""
        self._on_labels = on_labels
        self._told: deque[Event] = deque(maxlen=_MAX_WAITING)
        self._configured: tuple[Config, str | None] = Config(), None
        self._labels_every: float | None = None
        self._state = state
        self._standing: set[Event] = set()  # sent, and still true
        self._settings = settings
        self._key_due_at = 0.0
        self._lock = threading.Lock()
        self._prompted = threading.Event()
        self._inventory: Inventory | None = None
        self._waiting: dict[Topic, dict[str, Offer]] = {}
        self._client: KubeClient | None = None
        self._condition: Condition | None = None
        self._condition_since = time.time()
        self._heartbeat_at = 0.0
        self._tokens, self._refilled_at = float(_BURST), time.monotonic()
        self.source_state = SourceState("kubernetes-api", "idle", "nothing sent yet")
        supervisor.start("kubernetes-api", lambda: on_own_thread("cluster", self._run))

    def changed(self, inventory: Inventory, transitions: Iterable[Transition]) -> None:
        with self._lock:
            self._inventory = inventory
            for topic, offer in announcements.topics(transitions):
                # Moved to the end, so that a GPU's latest event is also its last.
                self._waiting[topic] = offers = self._waiting.pop(topic, {})
                offers[offer.device.id] = offer
            while len(self._waiting) > _MAX_WAITING:
                del self._waiting[next(iter(self._waiting))]
        self._prompted.set()

    def tell(self, event: Event) -> None:
        self._told.append(event)
        self._prompted.set()

    def configured(self, config: Config, problem: str | None) -> None:
        if config is not self._configured[0] or problem != self._configured[1]:
            needs_labels = any(selector.node_labels for selector in config.selectors)
            self._configured, self._labels_every = (
                (config, problem),
                config.timings.label_poll if needs_labels else None,
            )
            self._prompted.set()

    def _run(self) -> None:
        failures = 0
        while True:
            if not failures:
                rest = _SECONDS_PER_EVENT if self._waiting or self._told else _HEARTBEAT
                self._prompted.wait(min(rest, self._labels_every or rest))
            time.sleep(min(_GATHER * 2 ** min(failures, 10), _MAX_RETRY))
            self._prompted.clear()
            try:
                self._report()
                failures, self.source_state = 0, SourceState("kubernetes-api", "working")
            except Exception as error:
                failures += 1
                self._report_down(error)

    def _report_down(self, error: Exception) -> None:
        detail = f"cannot report to the API server ({cause(error)[:300]}); events and the condition wait"
        self.source_state = SourceState("kubernetes-api", "reduced", detail)

    def _report(self) -> None:
        from deviceplugin.report.kube_client import KubeClient  # slow, so not on the way to the first list

        client = self._client = self._client or KubeClient(self._settings.node_name or "")
        try:
            labels = self._send_condition(client)
            if labels is None and self._labels_every:
                labels = client.labels()
            if labels is not None:
                self._on_labels(labels)
        except Exception as error:
            self._report_down(error)  # now, because the events may take as long again
            raise
        finally:
            try:  # a role may allow one and not the others
                self._publish_key(client)
            finally:
                self._send_events(client)

    def _publish_key(self, client: "KubeClient") -> None:
        """Again at each heartbeat, in case the annotation has been removed."""
        own = self._settings
        if own.http_address and own.pod_namespace and own.pod_name and time.monotonic() >= self._key_due_at:
            client.annotate_pod(own.pod_namespace, own.pod_name, {read_key.ANNOTATION: own.read_key})
            self._key_due_at = time.monotonic() + _HEARTBEAT

    def _send_condition(self, client: "KubeClient") -> Mapping[str, str] | None:
        """Returns the Node's labels, if it wrote."""
        if self._inventory is None:
            return None
        condition = announcements.condition(self._inventory)
        if condition != self._condition or time.monotonic() >= self._heartbeat_at:
            if self._condition and condition.healthy != self._condition.healthy:
                self._condition_since = time.time()
            saved = self._state.condition
            labels = client.set_condition(
                condition, saved[1] if saved and saved[0] == condition.healthy else self._condition_since
            )
            self._condition, self._heartbeat_at = condition, time.monotonic() + _HEARTBEAT
            return labels
        return None

    def _send_events(self, client: "KubeClient") -> None:
        from deviceplugin.report.kube_client import Rejected

        now = time.monotonic()
        self._tokens = min(_BURST, self._tokens + (now - self._refilled_at) / _SECONDS_PER_EVENT)
        self._refilled_at = now
        while self._waiting and self._tokens >= 1:
            with self._lock:
                topic = next(iter(self._waiting))
                offers = self._still_news(topic, self._waiting.pop(topic))
            if not offers:
                continue
            try:
                identity = self._inventory.identities.get(topic.gpu) if self._inventory else None
                client.send_event(announcements.event(topic, offers.values(), identity))
            except Rejected as error:
                _log.warning("the API server refused an event for pod %s: %s", topic.pod, error)
            except Exception:
                with self._lock:
                    if topic in self._waiting:  # it has happened again, and keeps that later place
                        self._waiting[topic] = offers | self._waiting[topic]
                    else:
                        self._waiting = {topic: offers, **self._waiting}
                raise
            self._tokens -= 1
        standing = announcements.card_events(self._inventory) if self._inventory else set()
        if problem := self._configured[1]:
            standing.add(announcements.bad_config(problem, "The last good configuration stays in force"))
        self._standing &= standing
        for event in sorted(standing - self._standing)[: int(self._tokens)]:
            client.send_event(event)
            self._standing.add(event)
            self._tokens -= 1
        while self._told and self._tokens > _KEPT_FOR_FAULTS:
            client.send_event(self._told[0])
            self._told.popleft()
            self._tokens -= 1

    def _still_news(self, topic: Topic, offers: dict[str, Offer]) -> dict[str, Offer]:
        """A failure is worth telling late. "Healthy again" is not, of a device that has failed since."""
        now = self._inventory.offers if self._inventory else {}
        if not topic.healthy:  # what looked like a failure may have been the first step of a move to another use
            return {key: later if (later := now.get(key, offer)).planned else offer for key, offer in offers.items()}
        return {device_id: offer for device_id, offer in offers.items() if now.get(device_id, offer).healthy}
