"""The record of one card, which is what everything that serves or reports goes by."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from deviceplugin.api.saved import KnownCard
from deviceplugin.api.status import CardUse, Progress, Stage
from deviceplugin.health.finding import Finding
from deviceplugin.host.device import Device
from deviceplugin.host.snapshot import NVIDIA_DRIVER, Snapshot
from deviceplugin.model import Holder


class Holders(Struct, frozen=True):
    """Who holds which devices, in whatever way they were given out."""

    by_device: Mapping[str, Holder] = {}
    whole_groups: frozenset[str] = frozenset()  # devices that were given with the rest of their IOMMU group
    unknown: bool = False  # no source can be read, so any other device may be held too
    shown_free: frozenset[str] = frozenset()  # the exceptions to that

    def may_hold(self, device_id: str) -> bool:
        return device_id in self.by_device or (self.unknown and device_id not in self.shown_free)


class Card(Struct, frozen=True):
    """One GPU or NVSwitch, with all that is in its PCI slot. A record that is still true stays the same object."""

    address: str  # of function 0
    use: CardUse
    seen: Snapshot  # its functions, VFs and mdevs
    devices: Mapping[str, Device]  # what a VM could be given, sound or not
    findings: Mapping[str, tuple[Finding, ...]]  # by device, and by the address of a GPU that is no device itself
    holders: Holders  # of its devices, and of those that share their groups
    known: KnownCard | None = None  # its identity and its past; None only while it has never been readable
    concerns: tuple[Finding, ...] = ()  # about the card itself: that it is missing, swapped or idle
    cordons: Mapping[str, str] = {}  # the reasons, by the card's or a device's ID
    excluded: bool = False
    progress: Progress | None = None  # if it has a rule under `cards`
    withheld: bool = False  # while it, or a card of its IOMMU group, is provisioned or changes sides

    @property
    def is_planned_work(self) -> bool:
        return self.withheld or self.address in self.cordons

    @property
    def is_as_declared(self) -> bool:
        return self.progress is not None and self.progress.stage is Stage.AS_DECLARED

    def working(self) -> Iterator[Device]:
        """The devices that a VM has, or could have, the use of."""
        for device_id, device in self.devices.items():
            held = self.holders.may_hold(device_id)
            if not any(found.withdraws(held) for found in self.findings.get(device_id, ())):
                yield device

    @property
    def was_moved_to_host(self) -> bool:
        """From passthrough to NVIDIA's driver, as for containers."""
        return (
            self.use is CardUse.HOST
            and self.known is not None
            and self.known.served == CardUse.HOST
            and self._on_nvidia
        )

    @property
    def _on_nvidia(self) -> bool:
        return (self.seen.functions[self.address].driver or "").startswith(NVIDIA_DRIVER)

    def has_moved_on_from(self, lost: Device) -> bool:
        """Whether it now works at something other than what this lost device was part of."""
        if self.is_as_declared:
            return True
        if self.use is CardUse.HOST:
            return self.was_moved_to_host
        uses = {(one.kind, one.vgpu_type) for one in self.devices.values() if not one.is_companion}
        return (lost.kind, lost.vgpu_type) not in uses and any(not one.is_companion for one in self.working())
