"""The immutable values that the layers share."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Literal

from msgspec import Struct

from deviceplugin.reasons import REASONS, Action, Nature, Severity, remedy_of

COMPANION_CLASSES = {"0403": "audio", "0c03": "usb", "0c80": "ucsi"}


class Kind(StrEnum):
    """How a device reaches a VM."""

    PASSTHROUGH = "passthrough"
    MDEV = "mdev"
    SRIOV = "sriov-vgpu"


class Finding(Struct, frozen=True):
    """One thing that is wrong, or worth knowing, about a device or a card."""

    reason: str
    message: str
    subject: str  # what is at fault: the device itself, or its physical GPU
    severity: Severity
    needs: Action | None = None  # where that is not the reason's usual action

    @property
    def action(self) -> Action:
        return self.needs or REASONS[self.reason].action

    def withdraws(self, held: bool) -> bool:
        """A precaution never touches a working VM."""
        return self.severity is Severity.UNHEALTHY and not (held and REASONS[self.reason].nature is Nature.PRECAUTION)

    @property
    def remedy(self) -> str:
        return remedy_of(self.reason, self.action)


def finding(reason: str, subject: str, message: str) -> Finding:
    return Finding(reason, message, subject, REASONS[reason].severity)


# gc=False: it can be part of no cycle, and thousands of them would lengthen each collection.
class Device(Struct, frozen=True, gc=False):
    """Something that one VM can be given: a PCI function or a vGPU."""

    id: str  # a PCI address or an mdev's UUID
    kind: Kind
    gpu: str  # the address of the physical GPU; a card's function 0 for its audio and USB functions
    default_name: str | None = None  # the resource that NVIDIA's plugin would use
    pci_id: str = ""  # four hex digits; of the physical GPU, for an mdev
    pci_class: str = ""
    parent: str | None = None  # the PCI function under an mdev
    vgpu_type: str | None = None
    vgpu_type_id: str | None = None
    mig_instance: int | None = None
    numa: int | None = None
    group: str | None = None
    bridges: tuple[str, ...] = ()  # from the root complex down

    @property
    def is_companion(self) -> bool:
        return self.pci_class in COMPANION_CLASSES

    @property
    def is_vgpu(self) -> bool:
        return self.kind is not Kind.PASSTHROUGH


class Holder(Struct, frozen=True, rename="camel"):
    """The pod that has a device, as far as that is known."""

    source: Literal["pod-resources", "checkpoint", "allocate", "saved"]  # only pod-resources is certain
    namespace: str | None = None
    pod: str | None = None
    pod_uid: str | None = None

    @property
    def vm(self) -> str | None:
        prefix = "virt-launcher-"
        if self.pod and self.pod.startswith(prefix):
            return self.pod.removeprefix(prefix).rpartition("-")[0] or None
        return None


class Offer(Struct, frozen=True, gc=False):
    """A device as the kubelet is told of it."""

    device: Device
    resource: str
    listed_id: str  # differs from the device's ID only while a pod holds it under an old one
    healthy: bool
    findings: tuple[Finding, ...]
    since: float
    holder: Holder | None = None
    kept_name: bool = False  # the name or ID is the one it was given out under, not today's
    withdraw_when_free: bool = False

    @property
    def faults(self) -> list[Finding]:
        return [found for found in self.findings if found.severity is Severity.UNHEALTHY]


class Inventory(Struct, frozen=True):
    """All that the kubelet is told, and why the rest is not offered."""

    offers: Mapping[str, Offer] = {}  # by device ID
    resources: Mapping[str, Mapping[str, Offer]] = {}  # by name, then by listed ID
    notices: tuple[Finding, ...] = ()  # about the node, and about GPUs that are not offered


class Coverage(Struct, frozen=True):
    """Whether one source of knowledge works. `idle` means that this node does not need it."""

    source: str
    state: Literal["working", "reduced", "idle", "off"]
    detail: str = ""
    code: str = ""  # for programs: the kind of trouble, where there are several
