"""The resource and ID that each device is listed under."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from deviceplugin.api.saved import State
from deviceplugin.api.status import OVER_DRA, Kind
from deviceplugin.config.names import with_suffix
from deviceplugin.config.pools import Pools
from deviceplugin.host.device import Device
from deviceplugin.kubelet.claims import Claim, Slot


class Wish(NamedTuple):
    """The slots that some devices would take if they were alone on the node."""

    slots: Mapping[str, Slot]
    names: Set[tuple[str, bool]]  # each with whether it is wanted for mdevs
    held_names: Mapping[str, bool]  # the same, of the held devices
    models: Set[str] = frozenset()  # the devices' PCI IDs


class Naming:
    """KubeVirt reads PCI devices and mdevs from different variables, so one name cannot have both."""

    def __init__(self, pools: Pools, state: State | None = None) -> None:
        self.pools = pools
        self._state = state or State()
        self.dra_cards = frozenset(self._state.dra_cards)
        self._is_mdev: dict[str, bool] = {}

    def todays_slot(self, device: Device) -> Slot | None:
        resource = self.pools.resource_of(device)
        if resource and self.dra_cards and device.card in self.dra_cards:
            return OVER_DRA + resource, device.id
        return (resource, device.id) if resource else None

    def is_todays(self, device: Device, slot: Slot) -> bool:
        today = self.todays_slot(device)
        return today is not None and (slot == today or slot == (_set_apart(today[0], device), device.id))

    def slots(self, devices: Mapping[str, Device], held: Mapping[str, Sequence[Claim]]) -> dict[str, Slot]:
        wish = self.wish(devices, held)
        return grant(wish, devices, held, self.settle_contests([wish]))

    def wish(self, devices: Mapping[str, Device], held: Mapping[str, Sequence[Claim]]) -> Wish:
        """A held device keeps the slot it was given out under. Under another it would look free."""
        wanted = {key: held[key][0][:2] if key in held else self.todays_slot(devices[key]) for key in sorted(devices)}
        slots = {key: slot for key, slot in wanted.items() if slot}
        kinds = {key: (slot[0], devices[key].kind is Kind.MDEV) for key, slot in slots.items()}
        held_names = dict(kinds[key] for key in reversed(kinds) if key in held)
        return Wish(slots, set(kinds.values()), held_names, {devices[key].pci_id for key in slots})

    def settle_contests(self, wishes: Iterable[Wish]) -> Mapping[str, bool]:
        """For each name that both kinds want: whether mdevs get it. A held device decides, or else who had it."""
        models: dict[tuple[str, bool], set[str]] = {}
        held_names: dict[str, bool] = {}
        for wish in wishes:
            for key in (key for key in wish.names if not key[0].startswith(OVER_DRA)):
                models.setdefault(key, set()).update(wish.models)
            held_names = {**wish.held_names, **held_names} if wish.held_names else held_names
        winners = {}
        for (name, is_mdev), of_models in models.items():
            owner = self._state.name_owners.get(name)
            is_stranger = owner and (owner.kind is Kind.MDEV) != is_mdev
            # A model that changes kind, as a vGPU can with the host's kernel, is still the same hardware.
            if owner and is_stranger and owner.pci_id not in of_models and self._still_owns(owner, name):
                winners[name] = held_names.get(name, not is_mdev)
            elif (name, not is_mdev) in models and name not in winners:
                before = owner.kind is Kind.MDEV if owner else self._is_mdev.get(name, True)
                winners[name] = held_names.get(name, before)
        self._is_mdev = dict(models.keys()) | winners
        return winners

    def _still_owns(self, owner: Device, name: str) -> bool:
        """Even while it is away, as vGPUs are after a reboot."""
        known = any(card.pci_id == owner.pci_id for card in self._state.cards.values())
        return known and self.pools.resource_of(owner) == name


def grant(
    wish: Wish, devices: Mapping[str, Device], held: Mapping[str, Sequence[Claim]], winners: Mapping[str, bool]
) -> dict[str, Slot]:
    """The free devices of the kind that lost a name get it with a suffix."""
    slots = dict(wish.slots)
    for key, (name, _) in wish.slots.items():
        if name in winners and winners[name] != (devices[key].kind is Kind.MDEV) and key not in held:
            slots[key] = _set_apart(name, devices[key]), key
    return slots


def _set_apart(resource: str, device: Device) -> str:
    return with_suffix(resource, "_MDEV" if device.kind is Kind.MDEV else "_PCI")
