"""The devices to list: those discovered now, and those lost but not yet forgotten."""

from collections.abc import Callable, Mapping, Set

from deviceplugin.host.device import Device


class LostDevices:
    """A lost device stays listed for a while, so that allocatable falls before capacity does."""

    def __init__(self) -> None:
        self._lost_at: dict[str, float] = {}
        self.devices: dict[str, Device] = {}

    @property
    def lost(self) -> Set[str]:
        return self._lost_at.keys()

    def replace(
        self, before: Mapping[str, Device], after: Mapping[str, Device], was_listed: Callable[[str], bool], now: float
    ) -> None:
        """Takes the change to some of the devices, such as one card's."""
        for device_id in before.keys() - after.keys():
            if self.devices.get(device_id) != before[device_id]:
                continue  # another card has a vGPU with this UUID by now
            if was_listed(device_id):
                self._lost_at[device_id] = now
            else:
                del self.devices[device_id]
        for device_id in self._lost_at.keys() & after.keys():
            del self._lost_at[device_id]
        self.devices.update(after)

    def add_unseen(self, device: Device) -> None:
        self.devices[device.id], self._lost_at[device.id] = device, float("-inf")

    def forget(self, lost_before: float, may_be_held: Callable[[str], bool]) -> None:
        for device_id, lost_at in list(self._lost_at.items()):
            if lost_at <= lost_before and not may_be_held(device_id):
                del self._lost_at[device_id], self.devices[device_id]
