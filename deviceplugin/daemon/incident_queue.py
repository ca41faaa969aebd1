"""Holds what the kernel and NVML report until its own card has been read again, which says what it means."""

import time
from collections.abc import Callable, Mapping, Set

from deviceplugin.cards.observations import Reported
from deviceplugin.health import xids
from deviceplugin.health.incidents import Incident, What, recognise
from deviceplugin.host.kmsg import Record
from deviceplugin.host.nvml.messages import XidEvent
from deviceplugin.host.uevents import Uevent
from deviceplugin.inventory.engine import Engine
from deviceplugin.reasons import Severity

_RECOVERY_STAGES = {
    "FAILED_RECOVERY": (What.AER_FAILED, "PCIe error recovery failed"),
    "SUCCESSFUL_RECOVERY": (What.AER_RECOVERED, "the kernel recovered from a PCIe error"),
}


class IncidentQueue:
    """Owns the saved place in the kernel log. `on_incident` asks for a read of `subjects`."""

    def __init__(self, engine: Engine, on_incident: Callable[[], None]) -> None:
        self._node = engine.node
        self._on_incident = on_incident
        self._waiting: list[tuple[Reported, int]] = []  # each with the place in the log just before it
        self._unread: set[str] = set()
        self._cursor = self._node.state.boot.log_cursor
        self._log_opened = False

    @property
    def subjects(self) -> set[str]:
        """The devices to read afresh, because what an incident means depends on how they are now."""
        return set(self._unread)

    def take_subjects(self) -> set[str]:
        subjects, self._unread = self._unread, set()
        return subjects

    def from_log(self, records: list[Record], backlog: bool) -> None:
        history = backlog and not self._node.state.follows_kernel_log
        self._log_opened |= backlog
        for record in records:
            if record.sequence > self._cursor and (incident := recognise(record.text)):
                self._add(incident, history)
                self._cursor = record.sequence

    def from_uevent(self, event: Uevent) -> None:
        if stage := _RECOVERY_STAGES.get(event.error_event or ""):
            self._add(Incident(stage[0], event.device, stage[1]))

    def from_nvml(self, event: XidEvent) -> None:
        self._add(Incident(What.XID, event.gpu, xid=event.xid, instance=event.instance))

    def _add(self, incident: Incident, history: bool = False) -> None:
        self._waiting.append((Reported(incident, time.monotonic(), history), self._cursor))
        if self.matters(incident):
            self._unread.add(incident.subject)
            self._on_incident()

    def matters(self, incident: Incident) -> bool:
        """A tenant can raise application errors at will, so those wait for the periodic check."""
        if incident.what is not What.XID or incident.says_fatal or incident.xid == xids.RECOVERY_ACTION_CHANGED:
            return True
        return xids.severity_of(incident.xid, self._node.config.severity.xids) is not Severity.IGNORE

    def take_ready(
        self, log_readable: bool, cards_of: Callable[[str], Set[str]], read_at: Mapping[str, float]
    ) -> list[Reported]:
        """For the node to take at once: the saved place in the log is moved past them."""
        ready, waiting, behind = [], [], set[str]()
        concerned = {subject: cards_of(subject) for subject in {one.incident.subject for one, _ in self._waiting}}
        for reported, place in self._waiting:
            subject = reported.incident.subject
            cards = concerned[subject]
            if (not cards and subject in self._unread) or any(c in behind or read_at[c] < reported.at for c in cards):
                waiting.append((reported, place))
                behind |= cards
            else:
                ready.append(reported)
        self._waiting, state = waiting, self._node.state
        state.boot.log_cursor = waiting[0][1] if waiting else self._cursor
        if not any(reported.history for reported, _ in waiting):
            state.follows_kernel_log = self._log_opened and log_readable
        return ready

    def apply(self, log_readable: bool) -> bool:
        """Gives the node everything that waits. Returns whether an Xid mattered."""
        self.take_subjects()
        ready = self.take_ready(log_readable, lambda _: set(), {})
        self._node.advance(*ready)
        return any(one.incident.what is What.XID and self.matters(one.incident) for one in ready)
