"""The status document. It is `deviceplugin status --output json`, so fields may be added but not changed."""

import hashlib
import time
from collections.abc import Iterable, Mapping

import msgspec
from msgspec import Struct

from deviceplugin import __version__
from deviceplugin.cards.record import Card
from deviceplugin.config.values import plain
from deviceplugin.discovery.name_warnings import name_warnings
from deviceplugin.inventory.engine import Engine
from deviceplugin.model import Coverage, Finding, Identity, Kind, Offer, Progress
from deviceplugin.reasons import Action, Severity
from deviceplugin.report.rules import matched_rules
from deviceplugin.report.tally import state_of, tally
from deviceplugin.tasks import TaskStatus
from deviceplugin.text import code_of


class _Part(Struct, frozen=True, rename="camel"):
    pass


class FindingStatus(_Part, frozen=True):
    reason: str
    severity: Severity
    subject: str
    message: str
    remedy: str
    action: str = Action.INVESTIGATE.value  # text, so that a later release can add one
    planned: bool = False


class HolderStatus(_Part, frozen=True):
    source: str
    may_be_stale: bool
    namespace: str | None
    pod: str | None
    pod_uid: str | None
    vm: str | None


class DeviceStatus(_Part, frozen=True):
    id: str
    listed_id: str
    kept_name: bool
    todays_resource: str | None
    default_name: str | None
    kind: Kind
    gpu: str
    pci_id: str
    vgpu_type: str | None
    healthy: bool
    since: str
    numa_node: int | None
    iommu_group: str | None
    findings: list[FindingStatus]
    holder: HolderStatus | None
    planned: bool = False
    vgpu_type_id: str | None = None
    parent: str | None = None
    state: str = ""  # as in `counts`
    pci_class: str = ""


class ResourceStatus(_Part, frozen=True):
    name: str
    capacity: int
    allocatable: int
    registered: bool
    problem: str | None
    devices: list[DeviceStatus]
    problem_code: str = ""


class CardStatus(_Part, frozen=True):
    """One GPU or NVSwitch, whether or not anything on it is offered."""

    address: str
    use: str
    functions: list[str]
    devices: list[str]
    held: list[str]
    findings: list[FindingStatus]
    identity: Identity = Identity()
    served: str | None = None  # what it last did for anyone
    bridge: str | None = None
    missing_since: str | None = None
    excluded: bool = False
    provisioning: Progress | None = None


class CordonStatus(_Part, frozen=True):
    id: str
    reason: str
    since: str  # empty for one in the configuration


class MdevType(_Part, frozen=True):
    id: str
    name: str


class VgpuType(_Part, frozen=True):
    """One that a card supports, whether or not it has been created."""

    kind: Kind
    pci_id: str
    id: str
    name: str
    resource: str | None


class Status(_Part, frozen=True):
    """All that the daemon knows, at one moment."""

    version: str
    node: str | None
    resources: list[ResourceStatus]
    not_offered: list[FindingStatus]
    cordons: list[CordonStatus]
    sources: list[Coverage]
    mdev_types: list[MdevType]  # of every mdev on the node, offered or not
    config_warnings: list[str] = []
    cards: list[CardStatus] = []
    tasks: list[TaskStatus] = []
    holders_unknown: bool = False  # any device may be held
    counts: dict[str, dict[str, int]] = {}  # by resource and state
    name_warnings: list[str] = []
    vgpu_types: list[VgpuType] = []
    config_digest: str = ""  # equal on nodes with the same configuration
    matched_rules: list[str] = []
    container_runtime: str = ""  # known only where DRA is in use

    @property
    def devices(self) -> list[DeviceStatus]:
        return [device for resource in self.resources for device in resource.devices]


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def describe(
    engine: Engine,
    node: str | None,
    registration: Mapping[str, str | None],
    sources: Iterable[Coverage],
    tasks: Iterable[TaskStatus] = (),
) -> Status:
    resources = []
    for name, offers in sorted(engine.inventory.resources.items()):
        devices = [
            _device(offer, engine) for offer in sorted(offers.values(), key=lambda o: (o.device.gpu, o.device.id))
        ]
        problem = registration.get(name, "no daemon is running")
        healthy = sum(device.healthy for device in devices)
        said = problem and str(problem)
        resources.append(ResourceStatus(name, len(devices), healthy, not problem, said, devices, code_of(problem)))
    types = {(mdev.type_id or "", mdev.type_name) for mdev in engine.snapshot.mdevs.values() if mdev.type_name}
    return Status(
        __version__,
        node,
        resources,
        [_finding(notice, notice.subject in engine.inventory.planned) for notice in engine.inventory.notices],
        [CordonStatus(key, cordon.reason, timestamp(cordon.at)) for key, cordon in sorted(engine.state.cordons.items())]
        + [
            CordonStatus(key, reason, "")
            for card in engine.cards.values()
            for key, reason in card.cordons.items()
            if key not in engine.state.cordons
        ],
        list(sources),
        [MdevType(*pair) for pair in sorted(types)],
        [],
        [_card(card) for _, card in sorted(engine.cards.items())],
        list(tasks),
        engine.claims.sourceless,
        tally(engine),
        name_warnings(engine.config, engine.inventory.resources, engine.contested_names),
        _vgpu_types(engine),
        hashlib.blake2s(msgspec.json.encode(engine.config, enc_hook=plain), digest_size=8).hexdigest(),
        matched_rules(engine.node),
        engine.state.boot.container_runtime,
    )


def _vgpu_types(engine: Engine) -> list[VgpuType]:
    found = (
        VgpuType(one.kind, one.pci_id, one.vgpu_type_id or "", one.vgpu_type or "", engine.todays_resource(one))
        for gpu in engine.snapshot.gpus
        for one in engine.node.vgpu_types(gpu)
    )
    return list(dict.fromkeys(found))


def _card(card: Card) -> CardStatus:
    held, known = card.devices.keys() & card.holders.by_device.keys(), card.known
    found = dict.fromkeys((*card.concerns, *(one for listed in card.findings.values() for one in listed)))
    return CardStatus(
        card.address,
        card.use,
        sorted(card.seen.functions),
        sorted(card.devices),
        sorted(held),
        [_finding(one, card.is_planned_work) for one in found],
        known.shown_identity if known else Identity(),
        known.served if known else None,
        known.bridge if known else None,
        timestamp(known.missing_since) if known and known.missing_since else None,
        card.excluded,
        card.progress,
    )


def _finding(found: Finding, planned: bool) -> FindingStatus:
    return FindingStatus(
        found.reason, found.severity, found.subject, found.message, found.remedy, found.action, planned
    )


def _device(offer: Offer, engine: Engine) -> DeviceStatus:
    device, held = offer.device, offer.holder
    holder = None
    if held:
        stale = not held.is_certain
        holder = HolderStatus(held.source, stale, held.namespace, held.pod, held.pod_uid, held.vm)
    return DeviceStatus(
        id=device.id,
        listed_id=offer.listed_id,
        kept_name=offer.kept_name,
        todays_resource=engine.todays_resource(device) if offer.kept_name else offer.resource,
        default_name=device.default_name,
        kind=device.kind,
        gpu=device.gpu,
        pci_id=device.pci_id,
        vgpu_type=device.vgpu_type,
        healthy=offer.healthy,
        since=timestamp(offer.since),
        numa_node=device.numa,
        iommu_group=device.group,
        findings=[_finding(found, offer.planned) for found in offer.findings],
        holder=holder,
        planned=offer.planned,
        vgpu_type_id=device.vgpu_type_id,
        parent=device.parent,
        state=state_of(offer, engine.claims.sourceless).value,
        pci_class=device.pci_class,
    )
