"""Puts the status document together."""

import hashlib
from collections.abc import Iterable, Mapping

import msgspec

from deviceplugin import __version__
from deviceplugin.api.status import (
    CardStatus,
    CordonStatus,
    DeviceStatus,
    FindingStatus,
    HolderStatus,
    Identity,
    MdevType,
    ResourceStatus,
    SourceState,
    Status,
    TaskStatus,
    VgpuType,
    timestamp,
)
from deviceplugin.cards.record import Card
from deviceplugin.config.names import name_warnings
from deviceplugin.config.values import plain
from deviceplugin.health.finding import Finding
from deviceplugin.inventory.engine import Engine
from deviceplugin.model import Offer
from deviceplugin.report.rules import matched_rules
from deviceplugin.report.tally import state_of, tally
from deviceplugin.text import code_of


def describe(
    engine: Engine,
    node: str | None,
    registration: Mapping[str, str | None],
    sources: Iterable[SourceState],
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
