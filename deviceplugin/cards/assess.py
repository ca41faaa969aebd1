"""From all that is known of one card to its record. A pure function: the same case gives the same card."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from deviceplugin.api.saved import Fault, KnownCard
from deviceplugin.api.status import CardUse, Progress
from deviceplugin.cards.record import Card, Holders
from deviceplugin.config.schema import Config
from deviceplugin.health import checks, occupancy
from deviceplugin.health.assessor import Findings, cordon_faults
from deviceplugin.health.finding import Finding
from deviceplugin.host.device import Device
from deviceplugin.host.snapshot import Snapshot
from deviceplugin.host.sysfs import is_vfio_driver


class Case(NamedTuple):
    """All that a card's record depends on."""

    seen: Snapshot
    devices: Mapping[str, Device]
    idle_counts: occupancy.IdleCounts
    config: Config
    remembered: list[Fault]
    holders: Holders
    busy_groups: Mapping[str, str]  # a GPU of each that is held, perhaps on another card
    just_released: frozenset[str]  # by their pods, whose VMs may not have closed them yet
    known: KnownCard | None = None
    concerns: tuple[Finding, ...] = ()
    cordons: Mapping[str, str] = {}
    excluded: bool = False
    progress: Progress | None = None
    withheld: tuple[Fault, ...] = ()


def assess(address: str, case: Case) -> Card:
    findings = Findings(case.seen, [*case.remembered, *cordon_faults(case.cordons), *case.withheld], case.config)
    found = {key: findings.of_gpu(key) for key, function in case.seen.functions.items() if function.is_card}
    for device in case.devices.values():
        found[device.id] = findings.of_present(device) + findings.configured(_in_use(device, case))
    by_subject = {subject: tuple(listed) for subject, listed in found.items() if listed}
    facts = case.holders, case.known, case.concerns, case.cordons, case.excluded, case.progress, bool(case.withheld)
    return Card(address, _use(address, case), case.seen, case.devices, by_subject, *facts)


def open_by(device: Device, seen: Snapshot, idle_counts: occupancy.IdleCounts) -> str | None:
    """What shows that the device's group is open."""
    opener = seen.openers.get(device.group or "")
    return occupancy.evidence_of_use(seen.functions.get(device.id), seen.uses, opener, idle_counts)


def _in_use(device: Device, case: Case) -> Iterator[Finding]:
    """An IOMMU group can serve only one VM."""
    holders, function = case.holders, case.seen.functions.get(device.id)
    held_gpu = case.busy_groups.get(device.group or "")
    if device.id in holders.by_device:
        return
    if held_gpu and (held_gpu in holders.whole_groups or not device.is_companion):
        yield checks.group_in_use(device, held_gpu)
    elif evidence := open_by(device, case.seen, case.idle_counts):
        group = (device.id, *(function.mates if function else ()))
        holder = next((one for one in group if holders.may_hold(one) or one in case.just_released), None)
        if holder is None:
            yield occupancy.open_elsewhere(device.id, device.group, evidence)
        elif holder != device.id:
            yield checks.group_in_use(device, holder)


def _use(address: str, case: Case) -> CardUse:
    functions = case.seen.functions
    driver = functions[address].driver if address in functions else None
    if case.known and case.known.missing_since is not None:
        return CardUse.MISSING
    if any(one.mdev_capable or one.vgpu_type is not None for one in functions.values()):
        return CardUse.VGPU
    if is_vfio_driver(driver):
        return CardUse.PASSTHROUGH
    return CardUse.HOST if driver else CardUse.NONE
