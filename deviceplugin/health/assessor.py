"""Gathers every finding, present or remembered, and says which of them fall on a device. It changes nothing."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from deviceplugin.api import reasons
from deviceplugin.api.reasons import Action, Severity
from deviceplugin.api.saved import Boot, Fault
from deviceplugin.config.schema import Config
from deviceplugin.health import checks, flapping, pcie, xids
from deviceplugin.health.finding import Finding, finding
from deviceplugin.host.device import Device
from deviceplugin.host.snapshot import Function, Snapshot


def recall(boot: Boot, gpus: Iterable[Function], config: Config, now: float) -> list[Fault]:
    """Everything in memory that counts now. When a fault ends is left out, so that a repeat is no change."""
    return [
        *(fault for gpu in gpus if pcie.is_watched(gpu) for fault in pcie.narrowed(boot, gpu)),
        *(fault if fault.until is None else replace(fault, until=None) for fault in boot.faults),
        *flapping.held_down(boot, config.timings, now),
    ]


def cordon_faults(cordons: Mapping[str, str]) -> list[Fault]:
    return [Fault(key, reasons.CORDONED, f"{key} is cordoned: {reason}") for key, reason in cordons.items()]


class Findings:
    """What one snapshot, usually of one card, and what is remembered of it add up to."""

    def __init__(self, snapshot: Snapshot, remembered: Iterable[Fault], config: Config) -> None:
        self._snapshot = snapshot
        self._config = config
        self._by_subject: dict[str, list[tuple[int | None, Finding]]] = {}
        for function in snapshot.functions.values():
            self._add(checks.of_hardware(function))
        for fault in remembered:
            self._add([self._as_finding(fault)], fault.instance)

    def failing(self) -> set[flapping.Scope]:
        """What has an Unhealthy fault of the hardware."""
        return {
            (subject, instance)
            for subject, scoped in self._by_subject.items()
            for instance, one in scoped
            if one.is_hardware_failure
        }

    def of_gpu(self, address: str) -> list[Finding]:
        return [found for _, found in self._by_subject.get(address, ())]

    def of_present(self, device: Device) -> list[Finding]:
        found = self.configured(checks.of_present(device, self._snapshot))
        if device.is_vgpu:
            hosts = (checks.of_vgpu_host(host, self._snapshot) for host in (device.gpu, device.parent) if host)
            found += next(filter(None, hosts), [])
        # A fault on one MIG instance spares a vGPU only if that is known to be on another.
        return found + [
            one
            for subject in dict.fromkeys((device.gpu, device.parent or device.id, device.id))
            for instance, one in self._by_subject.get(subject, ())
            if instance is None or device.mig_instance in (None, instance)
        ]

    def configured(self, findings: Iterable[Finding]) -> list[Finding]:
        """With the severities that the configuration gives them."""
        severities = self._config.severity
        rated = (replace(one, severity=severities.of(one.reason, one.severity)) for one in findings)
        return [one for one in rated if one.severity is not Severity.IGNORE]

    def _add(self, findings: list[Finding], instance: int | None = None) -> None:
        for found in self.configured(findings):
            self._by_subject.setdefault(found.subject, []).append((instance, found))

    def _as_finding(self, fault: Fault) -> Finding:
        found, by_xid = finding(fault.reason, fault.subject, fault.message), self._config.severity.xids
        # The configuration may have changed since it was latched.
        if fault.reason == reasons.XID_FATAL and fault.xid is not None:
            return replace(found, severity=xids.severity_of(fault.xid, by_xid))
        if fault.reason == reasons.NVLINK_FATAL:
            return replace(found, severity=by_xid.get(fault.xid or 0, found.severity))
        return replace(found, needs=Action.REBOOT) if fault.needs_reboot else found
