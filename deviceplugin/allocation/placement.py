"""The answer to GetPreferredAllocation. Pure and deterministic."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from operator import attrgetter

from deviceplugin.addresses import first_function
from deviceplugin.allocation import sharing, topology
from deviceplugin.api.status import Kind
from deviceplugin.host.device import Device
from deviceplugin.model import Inventory, Offer

# Beyond this a resource is made of VFs, whose place in the tree is their GPU's.
_MAX_FOR_TREE = 64
_FREE_CARD, _SPLIT_CARD = 1 << 16, 1 << 17

IsHeld = Callable[[Offer], object]


def prefer(
    inventory: Inventory,
    resource: str,
    available: Sequence[str],
    required: Sequence[str],
    size: int,
    *,
    spread: bool = False,
    just_given: Sequence[str] = (),
    is_held: IsHeld = attrgetter("holder"),
) -> list[str]:
    """`just_given` are the devices that the container being admitted has so far, latest first."""
    musts = dict.fromkeys(required)
    chosen = list(musts)
    if len(chosen) >= size:
        return chosen
    free = set(available)
    taken, usable, busy = _sort_out(inventory.resources.get(resource, {}), musts, free)
    wanted = min(size - len(musts), len(usable))
    if wanted > 0 and not usable[0].device.is_vgpu and len(usable) + len(taken) <= _MAX_FOR_TREE:
        chosen += _by_topology(inventory, usable, taken, wanted, just_given, is_held)
    elif wanted > 0:
        for name, rivals in inventory.resources.items():
            if name != resource:
                busy += [offer for offer in rivals.values() if offer.holder]
        by_device = inventory.offers
        chosen += [by_device[device.id].listed_id for device in _by_sharing(usable, taken, busy, wanted, spread)]
    if len(chosen) < size:
        # Allocate will refuse these, but an answer is owed.
        chosen += sorted(free.difference(chosen))[: size - len(chosen)]
    return chosen


def _sort_out(
    offers: Mapping[str, Offer], musts: Container[str], free: Container[str]
) -> tuple[list[Offer], list[Offer], list[Offer]]:
    """Those required, those to choose from, and those in use. One walk, for there may be thousands."""
    taken, usable, busy = [], [], []
    for listed_id, offer in offers.items():
        if listed_id in musts:
            taken.append(offer)
        elif offer.healthy and listed_id not in free:
            busy.append(offer)
        elif offer.healthy and not offer.withdraw_when_free:
            usable.append(offer)
    usable.sort(key=attrgetter("listed_id"))  # quick, since they are in order already
    return taken, usable, busy


def _by_topology(
    inventory: Inventory,
    usable: list[Offer],
    taken: list[Offer],
    wanted: int,
    just_given: Sequence[str],
    is_held: IsHeld,
) -> list[str]:
    candidates = [topology.Candidate(offer.device, required=True) for offer in taken]
    candidates += [
        topology.Candidate(
            offer.device, False, _pairing(offer, inventory.offers, just_given, is_held), bool(offer.findings)
        )
        for offer in usable
    ]
    listed_ids = {offer.device.id: offer.listed_id for offer in usable}
    return [listed_ids[i] for i in topology.choose(candidates, wanted + len(taken)) if i in listed_ids]


def _pairing(offer: Offer, offers: Mapping[str, Offer], just_given: Sequence[str], is_held: IsHeld) -> int:
    """Best is the card that this container has begun on; worst, one that it cannot have whole."""
    device = offer.device
    slot = first_function(device.id)[:-1]
    card = [offers[address] for n in range(8) if (address := f"{slot}{n}") in offers and address != device.id]
    mates = [mate for mate in card if mate.device.kind is Kind.PASSTHROUGH and mate.resource != offer.resource]
    mates = [mate for mate in mates if mate.device.is_companion or device.is_companion]
    begun = [just_given.index(mate.device.id) for mate in mates if mate.device.id in just_given]
    if begun:
        return min(begun)
    orphan = device.is_companion and all(mate.device.is_companion for mate in mates)
    return _SPLIT_CARD if orphan or any(is_held(mate) or not mate.healthy for mate in mates) else _FREE_CARD


def _by_sharing(usable: list[Offer], taken: list[Offer], busy: list[Offer], wanted: int, spread: bool) -> list[Device]:
    in_use = Counter([offer.device.gpu for offer in busy])
    devices = [offer.device for offer in taken]
    for warned in (False, True):
        if missing := wanted + len(taken) - len(devices):
            tier = [offer.device for offer in usable if bool(offer.findings) is warned]
            devices += sharing.choose(tier, devices, missing, in_use, spread)
    return devices[len(taken) :]
