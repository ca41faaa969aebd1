"""Which cards each holder concerns: its device's own, and every card that shares the device's IOMMU group."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from deviceplugin.cards.record import Holders
from deviceplugin.host.device import COMPANION_CLASSES
from deviceplugin.host.snapshot import Function, Snapshot
from deviceplugin.host.sysfs import is_vfio_driver


def occupies_group(function: Function | None) -> bool:
    """Whether its holder keeps the GPUs of its group from other VMs. An unbind that has finished ends that."""
    if function is None or function.pci_class in COMPANION_CLASSES:
        return False
    return bool(is_vfio_driver(function.driver) or function.vgpu_type or function.still_enabled or function.trouble)


def by_card(
    holders: Holders, snapshot: Snapshot, card_of: Mapping[str, str]
) -> Mapping[str, tuple[Holders, Mapping[str, str]]]:
    """For each card that is concerned: its holders, and a held GPU of each of its busy groups."""
    concerning: defaultdict[str, list[str]] = defaultdict(list)
    busy_groups: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for device_id in sorted(holders.by_device.keys() & card_of.keys()):
        function = snapshot.functions.get(device_id)
        group = (device_id, *(function.mates if function else ()))
        for card in {card_of[member] for member in group if member in card_of}:
            concerning[card].append(device_id)
            if function and function.group and occupies_group(function):
                busy_groups[card][function.group] = device_id

    def only(ids: list[str]) -> Holders:
        held = {key: holders.by_device[key] for key in ids}
        return replace(holders, by_device=held, whole_groups=holders.whole_groups.intersection(ids))

    return {card: (only(ids), busy_groups[card]) for card, ids in concerning.items()}
