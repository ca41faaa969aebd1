"""The devices to list: those discovered now, and those lost but not yet forgotten."""

from collections.abc import Callable, Iterable, Mapping, Set

from deviceplugin.inventory.takeover import stand_in
from deviceplugin.model import Device


class Roster:
    def __init__(self) -> None:
        self._present: Mapping[str, Device] = {}
        self._lost_at: dict[str, float] = {}
        self.devices: dict[str, Device] = {}

    @property
    def lost(self) -> Set[str]:
        return self._lost_at.keys()

    def follow(self, present: Mapping[str, Device], was_listed: Callable[[str], bool], now: float) -> None:
        if present is self._present:
            return
        for device_id in self._present.keys() - present.keys():
            if was_listed(device_id):
                self._lost_at[device_id] = now
            else:
                del self.devices[device_id]
        for device_id in self._lost_at.keys() & present.keys():
            del self._lost_at[device_id]
        self.devices.update(present)
        self._present = present

    def add_unseen(self, held: Iterable[str]) -> None:
        for device_id in held:
            if device_id not in self.devices:
                self.devices[device_id] = stand_in(device_id)
                self._lost_at[device_id] = float("-inf")

    def forget(self, lost_before: float, may_be_held: Callable[[str], bool]) -> None:
        for device_id, lost_at in list(self._lost_at.items()):
            if lost_at <= lost_before and not may_be_held(device_id):
                del self._lost_at[device_id], self.devices[device_id]
