"""Turns incidents, from the kernel log, uevents or NVML's events, into faults."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator

from deviceplugin import reasons
from deviceplugin.config.schema import Config
from deviceplugin.health import xids
from deviceplugin.health.incidents import Incident, What
from deviceplugin.health.ledger import Ledger
from deviceplugin.host.snapshot import Snapshot
from deviceplugin.reasons import Severity
from deviceplugin.state.format import Fault

_FAILED_STARTS = 3
_FAILED_STARTS_WITHIN = 600.0
_ACTION_REASONS = (reasons.RECOVERY_ACTION, reasons.RECOVERY_ADVISED)
_PCI_REASONS = {
    What.RESET_FAILED: reasons.RESET_FAILED,
    What.WAKE_FAILED: reasons.WAKE_FAILED,
    What.AER_FAILED: reasons.AER_FAILED,
}


def note_recovery_action(ledger: Ledger, gpu: str, action: int, announced: bool = False) -> None:
    """`announced` means that the driver itself said that the action changed."""
    if action:
        reason = reasons.RECOVERY_ACTION if action in xids.GRAVE_ACTIONS else reasons.RECOVERY_ADVISED
        ledger.drop(gpu, [other for other in _ACTION_REASONS if other != reason])
        asked = xids.RECOVERY_ACTIONS.get(action, f"recovery action {action}")
        ledger.record(Fault(gpu, reason, f"the driver asks for {asked} for {gpu}"))
    elif announced or ledger.has(gpu, _ACTION_REASONS):
        # A steady "none" proves nothing: a driver may never have raised it for this Xid.
        ledger.drop(gpu, (*_ACTION_REASONS, reasons.XID_FATAL, reasons.EARLIER_FAULT))


class Triage:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.xid_counts: Counter[tuple[str, int]] = Counter()

    def take(self, incident: Incident, snapshot: Snapshot, config: Config, history: bool = False) -> None:
        """`history` is from before the daemon first ran here: it may have been dealt with."""
        subject = incident.subject
        if incident.what is What.ENUMERATED:
            self._ledger.drop(subject)
        elif incident.what is What.START_FAILED:
            self._take_failed_start(incident, snapshot, config, history)
        elif incident.what is What.XID:
            if subject in snapshot.functions:
                self._take_xid(incident, config, history)
        else:
            for address in _at_or_below(subject, snapshot, incident.what):
                self._take_pci(incident, address, config, history)

    def keep_counts_of(self, present: Container[str], listed: Iterable[str]) -> None:
        if absent := {gpu for gpu, _ in self.xid_counts if gpu not in present}:
            forgotten = absent.difference(listed)
            self.xid_counts = Counter({key: n for key, n in self.xid_counts.items() if key[0] not in forgotten})

    def _latch(self, fault: Fault, config: Config, history: bool, lasts: float | None = None) -> None:
        if history:
            fault = Fault(fault.subject, reasons.EARLIER_FAULT, fault.message, fault.instance, fault.xid)
        self._ledger.record(fault, config.timings.warning_lasts if history else lasts)

    def _take_xid(self, incident: Incident, config: Config, history: bool) -> None:
        gpu, xid, action = incident.subject, incident.xid, incident.recovery_action
        self.xid_counts[gpu, xid] += not history
        severity = xids.severity_of(xid, config.severity.xids)
        if action == 0 or (action and xid not in config.severity.xids):
            if not (history and action):
                note_recovery_action(self._ledger, gpu, action, announced=True)
                return
            severity = Severity.WARNING
        instance = None if xid == xids.FELL_OFF_THE_BUS else incident.instance
        where = gpu if instance is None else f"{gpu}, MIG instance {instance}"
        message = f"Xid {xid} on {where}" + (f": {incident.text}" if incident.text else "")
        if severity is Severity.UNHEALTHY:
            self._latch(Fault(gpu, reasons.XID_FATAL, message, instance, xid), config, history)
        elif severity is Severity.WARNING:
            fault = Fault(gpu, reasons.XID_WARNING, message, instance, xid)
            self._latch(fault, config, history, config.timings.warning_lasts)

    def _take_pci(self, incident: Incident, address: str, config: Config, history: bool) -> None:
        message = f"{incident.subject}: {incident.text}"
        if incident.what is What.AER_RECOVERED:
            self._ledger.drop(address, [reasons.AER_FAILED])
            self._ledger.record(Fault(address, reasons.AER_RECOVERED, message), config.timings.warning_lasts)
        else:
            self._latch(Fault(address, _PCI_REASONS[incident.what], message), config, history)

    def _take_failed_start(self, incident: Incident, snapshot: Snapshot, config: Config, history: bool) -> None:
        vgpu, lasts = incident.subject, config.timings.failed_start_lasts
        mdev = snapshot.mdevs.get(vgpu)
        parent = snapshot.functions.get(mdev.parent if mdev else vgpu)
        if parent is None:
            return
        self._latch(
            Fault(vgpu, reasons.START_FAILED, f"{vgpu} failed to start: {incident.text}"),
            config,
            history,
            lasts,
        )
        if history:
            return
        gpu, now, starts = (
            parent.physfn or parent.address,
            self._ledger.clock(),
            self._ledger.boot.failed_starts,
        )
        recent = [at for at in starts.get(gpu, []) if now - at < _FAILED_STARTS_WITHIN]
        starts[gpu] = [*recent, now][-_FAILED_STARTS:]
        if len(starts[gpu]) == _FAILED_STARTS:
            message = f"vGPUs on {gpu} keep failing to start; the vGPU manager may not have attached it"
            self._ledger.record(Fault(gpu, reasons.STARTS_FAILING, message), lasts)


def _at_or_below(address: str, snapshot: Snapshot, what: What) -> Iterator[str]:
    """A port reports the recovery of whatever is plugged into it."""
    if address in snapshot.functions:
        yield address
    elif what in (What.AER_FAILED, What.AER_RECOVERED):
        yield from (f.address for f in snapshot.functions.values() if address in f.bridges and not f.physfn)
