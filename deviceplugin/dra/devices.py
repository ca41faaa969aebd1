"""A card's devices as DRA knows them. Their health is the card record's, with no check of its own."""

from collections.abc import Iterator
from typing import NamedTuple

from deviceplugin.api.status import Kind
from deviceplugin.cards.record import Card
from deviceplugin.config.pools import Pools
from deviceplugin.health.finding import Finding
from deviceplugin.host.device import COMPANION_CLASSES, Device
from deviceplugin.host.snapshot import NVSWITCH_CLASS

Attributes = dict[str, dict[str, str | int]]

_STANDARD = "resource.kubernetes.io/"
_MAX_TEXT = 64  # bytes
_CLASSES = {**COMPANION_CLASSES, NVSWITCH_CLASS: "nvswitch"}


class Served(NamedTuple):
    """One device of a card that is on DRA's side."""

    device: Device
    attributes: Attributes
    findings: tuple[Finding, ...]

    def faults(self, held: bool) -> list[Finding]:
        return [found for found in self.findings if found.withdraws(held)]


def name_of(device: Device) -> str:
    """A DNS label. A VF's has its type, so that an earlier allocation can never mean another profile."""
    place = device.id.replace(":", "-").replace(".", "-")
    if device.kind is Kind.SRIOV:
        return f"vf-{place}-{device.vgpu_type_id}"
    return f"mdev-{place}" if device.kind is Kind.MDEV else f"pci-{place}"


def served_by(card: Card, pools: Pools) -> Iterator[tuple[str, Served]]:
    for device in card.devices.values():
        if resource := pools.resource_of(device):
            found = tuple(card.findings.get(device.id, ()))
            yield name_of(device), Served(device, _attributes(device, card, resource), found)


def _attributes(device: Device, card: Card, resource: str) -> Attributes:
    values = {
        "mdevUUID" if device.kind is Kind.MDEV else f"{_STANDARD}pciBusID": device.id,
        f"{_STANDARD}pcieRoot": next((name for name in device.bridges if name.startswith("pci")), None),
        f"{_STANDARD}numaNode": device.numa,
        "kind": device.kind.value,
        "class": "gpu" if device.pci_class.startswith("03") else _CLASSES.get(device.pci_class, "other"),
        "product": card.known.identity.model if card.known else None,
        "pciId": device.pci_id,
        "resource": resource.partition("/")[2],
        "vgpuType": device.vgpu_type,
        "physicalGpu": device.gpu,
        "numaNode": device.numa,
        "iommuGroup": int(device.group) if device.group and device.group.isdecimal() else None,
    }
    return {
        name: {"int": value}
        if isinstance(value, int)
        else {"string": value.encode()[:_MAX_TEXT].decode(errors="ignore")}
        for name, value in values.items()
        if value is not None
    }
