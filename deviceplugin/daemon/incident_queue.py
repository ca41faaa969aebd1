"""Holds what the kernel and NVML report until the next scan has shown which devices exist."""

from collections.abc import Callable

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
    def __init__(self, engine: Engine, on_incident: Callable[[], None]) -> None:
        self._engine = engine
        self._on_incident = on_incident
        self._waiting: list[tuple[Incident, bool]] = []
        self._cursor = engine.state.boot.log_cursor
        self._log_opened = False

    @property
    def subjects(self) -> set[str]:
        """The devices to read afresh, because what an incident means depends on how they are now."""
        return {incident.subject for incident, _ in self._waiting if incident.what is not What.XID}

    def from_log(self, records: list[Record], backlog: bool) -> None:
        history = backlog and not self._engine.state.follows_kernel_log
        self._log_opened |= backlog
        for record in records:
            if record.sequence > self._cursor and (incident := recognise(record.text)):
                self._cursor = record.sequence
                self._add(incident, history)

    def from_uevent(self, event: Uevent) -> None:
        if stage := _RECOVERY_STAGES.get(event.error_event or ""):
            self._add(Incident(stage[0], event.device, stage[1]))

    def from_nvml(self, event: XidEvent) -> None:
        self._add(Incident(What.XID, event.gpu, xid=event.xid, instance=event.instance))

    def _add(self, incident: Incident, history: bool = False) -> None:
        self._waiting.append((incident, history))
        if self._matters(incident):
            self._on_incident()

    def _matters(self, incident: Incident) -> bool:
        """A tenant can raise application errors at will, so those wait for the periodic check."""
        if incident.what is not What.XID or incident.says_fatal or incident.xid == xids.RECOVERY_ACTION_CHANGED:
            return True
        return xids.severity_of(incident.xid, self._engine.config.severity.xids) is not Severity.IGNORE

    def apply(self, log_readable: bool) -> bool:
        """Returns whether an Xid mattered. The cursor is saved with the faults, never ahead of them."""
        engine, waiting, self._waiting = self._engine, self._waiting, []
        for incident, history in waiting:
            engine.triage.take(incident, engine.snapshot, engine.config, history)
        engine.state.boot.log_cursor = self._cursor
        engine.state.follows_kernel_log = self._log_opened and log_readable
        return any(incident.what is What.XID and self._matters(incident) for incident, _ in waiting)
