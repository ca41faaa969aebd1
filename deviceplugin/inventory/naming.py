"""The resource and ID that each device is listed under."""

from collections.abc import Mapping, Sequence

from deviceplugin.discovery.names import with_suffix
from deviceplugin.discovery.pools import Pools
from deviceplugin.kubelet.claims import Claim, Slot
from deviceplugin.model import Device, Kind


class Naming:
    def __init__(self, pools: Pools) -> None:
        self.pools = pools
        self._cache: dict[str, tuple[Device, Slot | None]] = {}
        self._is_mdev: dict[str, bool] = {}
        self._inputs: tuple[Mapping[str, Device], Mapping[str, Slot]] = ({}, {})
        self._slots: dict[str, Slot] = {}

    def todays_slot(self, device: Device) -> Slot | None:
        cached = self._cache.get(device.id)
        if cached is None or cached[0] is not device:
            resource = self.pools.resource_of(device)
            cached = self._cache[device.id] = device, ((resource, device.id) if resource else None)
        return cached[1]

    def is_todays(self, device: Device, slot: Slot) -> bool:
        today = self.todays_slot(device)
        return today is not None and (slot == today or slot == (_set_apart(today[0], device), device.id))

    def slots(self, devices: Mapping[str, Device], held: Mapping[str, Sequence[Claim]]) -> dict[str, Slot]:
        """A held device keeps the slot it was given out under. Under another it would look free."""
        kept = {device_id: claims[0][:2] for device_id, claims in held.items()}
        if (devices, kept) != self._inputs:
            for device_id in self._cache.keys() - devices.keys():
                del self._cache[device_id]
            slots = {key: slot for key in sorted(devices) if (slot := self.todays_slot(devices[key]))} | kept
            self._keep_kinds_apart(slots, devices, held)
            self._inputs, self._slots = (dict(devices), kept), slots
        return dict(self._slots)

    def _keep_kinds_apart(
        self, slots: dict[str, Slot], devices: Mapping[str, Device], held: Mapping[str, Sequence[Claim]]
    ) -> None:
        """KubeVirt reads PCI devices and mdevs from different variables, so one name cannot have both."""
        mdev = Kind.MDEV
        uses = {(slot[0], devices[device_id].kind is mdev) for device_id, slot in slots.items()}
        owners = dict(uses)
        for name in {name for name, is_mdev in uses if (name, not is_mdev) in uses}:
            members = [device_id for device_id, slot in slots.items() if slot[0] == name]
            pinned = [devices[device_id].kind is mdev for device_id in members if device_id in held]
            owners[name] = pinned[0] if pinned else self._is_mdev.get(name, True)
            for device_id in members:
                if (devices[device_id].kind is mdev) != owners[name] and device_id not in held:
                    slots[device_id] = _set_apart(name, devices[device_id]), device_id
        self._is_mdev = owners


def _set_apart(resource: str, device: Device) -> str:
    return with_suffix(resource, "_MDEV" if device.kind is Kind.MDEV else "_PCI")
