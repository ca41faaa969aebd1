"""Gathers every finding, present or remembered, and says which of them fall on a device."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from deviceplugin import reasons
from deviceplugin.config.schema import Config
from deviceplugin.health import checks, xids
from deviceplugin.health.flapping import hold_downs
from deviceplugin.health.ledger import Ledger
from deviceplugin.health.links import follow_link
from deviceplugin.host.snapshot import Snapshot
from deviceplugin.host.sysfs import is_vfio_driver
from deviceplugin.model import Device, Finding, Kind, finding
from deviceplugin.reasons import REASONS, Nature, Severity
from deviceplugin.state.format import Cordon, Fault

_PASSTHROUGH = Kind.PASSTHROUGH  # an enum's member is slow to look up


class Assessment:
    """The findings of one moment."""

    def __init__(self, snapshot: Snapshot, ledger: Ledger, cordons: dict[str, Cordon], config: Config) -> None:
        self._snapshot = snapshot
        self._config = config
        self._by_subject: dict[str, list[tuple[int | None, Finding]]] = {}
        self._hosts: dict[str, list[Finding]] = {}
        for function in snapshot.functions.values():
            if found := checks.of_hardware(function):
                self._add(found)
        for gpu in snapshot.gpus:
            if is_vfio_driver(gpu.driver) and gpu.vitals.silent_since is None:
                self._add(follow_link(ledger, gpu, config.timings.warning_lasts))
        self._add_faults(ledger.boot.faults)
        faulty = {
            (subject, instance)
            for subject, scoped in self._by_subject.items()
            for instance, one in scoped
            if one.severity is Severity.UNHEALTHY and REASONS[one.reason].nature is Nature.HARDWARE
        }
        self._add_faults(hold_downs(ledger.boot, faulty, config.timings, ledger.clock()))
        self._add(
            finding(reasons.CORDONED, subject, f"{subject} is cordoned: {cordon.reason}")
            for subject, cordon in cordons.items()
        )

    def of_gpu(self, address: str) -> list[Finding]:
        return [found for _, found in self._by_subject.get(address, ())]

    def suspects(self, present: Mapping[str, Device]) -> set[str]:
        """Every device for which `of_present` finds anything, and perhaps more. Cheaper than asking about each."""
        hosts = {device.gpu for device in present.values() if device.kind is not _PASSTHROUGH}
        hosts.update(device.parent for device in present.values() if device.parent and device.parent != device.gpu)
        subjects = self._by_subject.keys() | filter(self._of_host, hosts)
        found = checks.not_ready(present, self._snapshot)
        if subjects:
            found.update(
                device.id
                for device in present.values()
                if device.gpu in subjects or device.parent in subjects or device.id in subjects
            )
        return found

    def of_present(self, device: Device) -> list[Finding]:
        found = self.configured(checks.of_present(device, self._snapshot))
        if device.is_vgpu:
            found += self._of_host(device.gpu) or self._of_host(device.parent or device.gpu)
        if self._by_subject:
            found += self._inherited(device)
        return found

    def of_lost(self, device: Device) -> list[Finding]:
        return [checks.of_lost(device, self._snapshot)]

    def _of_host(self, address: str) -> list[Finding]:
        if address not in self._hosts:
            self._hosts[address] = checks.of_vgpu_host(address, self._snapshot)
        return self._hosts[address]

    def _inherited(self, device: Device) -> list[Finding]:
        # A fault on one MIG instance spares a vGPU only if that is known to be on another.
        return [
            found
            for subject in dict.fromkeys((device.gpu, device.parent or device.id, device.id))
            for instance, found in self._by_subject.get(subject, ())
            if instance is None or device.mig_instance in (None, instance)
        ]

    def configured(self, findings: Iterable[Finding]) -> list[Finding]:
        """With the severities that the configuration gives them."""
        severities = self._config.severity
        rated = (replace(one, severity=severities.of(one.reason, one.severity)) for one in findings)
        return [one for one in rated if one.severity is not Severity.IGNORE]

    def _add(self, findings: Iterable[Finding], instance: int | None = None) -> None:
        for found in self.configured(findings):
            self._by_subject.setdefault(found.subject, []).append((instance, found))

    def _add_faults(self, faults: Iterable[Fault]) -> None:
        for fault in faults:
            found = finding(fault.reason, fault.subject, fault.message)
            if fault.reason == reasons.XID_FATAL and fault.xid is not None:
                # The configuration may have changed since it was latched.
                found = replace(found, severity=xids.severity_of(fault.xid, self._config.severity.xids))
            elif fault.reason == reasons.NVLINK_FATAL:
                found = replace(found, severity=self._config.severity.xids.get(fault.xid or 0, found.severity))
            self._add([found], fault.instance)
