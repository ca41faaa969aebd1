"""The immutable values that the layers share."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Literal

from msgspec import Struct

from deviceplugin.addresses import first_function
from deviceplugin.reasons import CARD_IDLE, CORDONED, NOT_AS_DECLARED, REASONS, Action, Nature, Severity, remedy_of

COMPANION_CLASSES = {"0403": "audio", "0c03": "usb", "0c80": "ucsi"}
OVER_DRA = "dra:"  # before a resource's name, for devices that are reported like any other and never listed
# The API server cuts a generated pod name to fit, and keeps only its random end.
_LAUNCHER, _GENERATED_NAME, _RANDOM_SUFFIX = "virt-launcher-", 63, 5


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
    def is_hardware_failure(self) -> bool:
        return self.severity is Severity.UNHEALTHY and REASONS[self.reason].nature is Nature.HARDWARE

    @property
    def for_tenants(self) -> str:
        """For a pod's events and status. A cordon's reason is among operators."""
        return f"{self.reason}: {f'{self.subject} is cordoned' if self.reason == CORDONED else self.message}"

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
    def card(self) -> str:
        """A held mdev that this run has never seen has only its UUID to go by."""
        return self.gpu if "-" in self.gpu else first_function(self.gpu)

    @property
    def is_vgpu(self) -> bool:
        return self.kind is not Kind.PASSTHROUGH


class Holder(Struct, frozen=True, rename="camel"):
    """The pod that has a device, as far as that is known."""

    source: Literal["pod-resources", "checkpoint", "allocate", "saved", "dra"]
    namespace: str | None = None
    pod: str | None = None
    pod_uid: str | None = None

    @property
    def is_certain(self) -> bool:
        return self.source in ("pod-resources", "dra")

    @property
    def vm(self) -> str | None:
        """A name that may have been cut ends in three dots."""
        if not (self.pod and self.pod.startswith(_LAUNCHER)):
            return None
        if len(self.pod) == _GENERATED_NAME:
            return f"{self.pod[len(_LAUNCHER) : -_RANDOM_SUFFIX].rstrip('-')}..."
        return self.pod.removeprefix(_LAUNCHER).rpartition("-")[0] or None

    @property
    def name(self) -> str:
        """For people."""
        if self.pod:
            return f"VM {self.namespace}/{self.vm}" if self.vm else f"pod {self.namespace}/{self.pod}"
        return f"pod {self.pod_uid}" if self.pod_uid else "a pod"


class Identity(Struct, frozen=True, rename="camel", omit_defaults=True):
    """Which card it is, as far as that could ever be read."""

    model: str | None = None
    slot: str | None = None
    pcie_serial: str | None = None  # tells cards apart, but is not the number printed on them
    board_serial: str | None = None  # the one that an RMA needs
    uuid: str | None = None
    part_number: str | None = None
    vbios: str | None = None
    driver_version: str | None = None
    unconfirmed: str | None = None  # the serial that was last read here, of a card that may have been swapped since

    @property
    def serial(self) -> str | None:
        if self.board_serial:
            return f"board serial {self.board_serial}"
        return self.pcie_serial and f"PCIe serial {self.pcie_serial}"

    @property
    def summary(self) -> str:
        serial = f"{self.unconfirmed} unless it was swapped" if self.unconfirmed else self.serial
        return ", ".join(filter(None, (self.model, self.slot and f"slot {self.slot}", serial)))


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
    planned: bool = False  # whatever is wrong with it is the operator's doing, or in their hands

    @property
    def faults(self) -> list[Finding]:
        return [found for found in self.findings if found.severity is Severity.UNHEALTHY]

    @property
    def failures(self) -> list[Finding]:
        """The faults that someone should hear of."""
        return [] if self.planned else [found for found in self.faults if found.action is not Action.NONE]


class Inventory(Struct, frozen=True):
    """All that the kubelet is told, and why the rest is not offered."""

    offers: Mapping[str, Offer] = {}  # by device ID
    resources: Mapping[str, Mapping[str, Offer]] = {}  # by name, then by listed ID
    notices: tuple[Finding, ...] = ()  # about the node, and about GPUs that are not offered
    planned: frozenset[str] = frozenset()  # the subjects of notices that are no problem
    identities: Mapping[str, Identity] = {}  # by card
    by_card: Mapping[str, Mapping[str, Offer]] = {}  # the offers again

    @property
    def card_problems(self) -> list[Finding]:
        """The notices that someone should hear of."""
        heard = (CARD_IDLE, NOT_AS_DECLARED)
        grave = (one for one in self.notices if one.severity is Severity.UNHEALTHY or one.reason in heard)
        return [one for one in grave if one.subject not in self.planned and one.action is not Action.NONE]


class Coverage(Struct, frozen=True):
    """Whether one source of knowledge works. `idle` means that this node does not need it."""

    source: str
    state: Literal["working", "reduced", "idle", "off"]
    detail: str = ""
    code: str = ""  # for programs: the kind of trouble, where there are several


class TypeFacts(Struct, frozen=True):
    """Of one vGPU type on one model of card."""

    id: str  # an mdev type's directory, or the number that a VF takes
    most: int | None = None  # on one card
    mig_profile: int | None = None


class Stage(StrEnum):
    """Where a card stands against its rule under `cards`."""

    AS_DECLARED = "as-declared"
    LEFT_ALONE = "left-alone"
    DIFFERS = "differs"
    WAITING = "waiting"
    WORKING = "working"
    REFUSED = "refused"
    FAILED = "failed"


class Progress(Struct, frozen=True):
    """Of the provisioning of one card."""

    stage: Stage
    detail: str = ""
    withholds: tuple[str, ...] = ()  # the cards whose free devices are withdrawn meanwhile

    @property
    def is_problem(self) -> bool:
        return self.stage in (Stage.DIFFERS, Stage.REFUSED, Stage.FAILED)
