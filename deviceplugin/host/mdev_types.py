"""Learns which mdev types a card supports. Like the list of SR-IOV types, it never counts for or against a device."""

import contextlib
from collections.abc import Iterable, Mapping

from deviceplugin.host import sysfs
from deviceplugin.host.attributes import Attributes
from deviceplugin.host.guard import Guard
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.snapshot import Function


class MdevTypes:
    """Of one card. Its VFs all have the same types, and a type keeps its name."""

    def __init__(self, paths: HostPaths, guard: Guard) -> None:
        self._devices = str(paths.pci_devices)
        self._guard = guard
        self._names: Mapping[str, str] = {}

    def read(self, functions: Iterable[Function]) -> Mapping[str, Mapping[str, str]]:
        parent = next((function for function in functions if function.mdev_capable), None)
        if parent is None:
            self._names = {}
            return {}
        directory, known = f"{self._devices}/{parent.address}/mdev_supported_types", self._names
        files = Attributes(self._guard, directory)
        with contextlib.suppress(OSError):
            self._names = {key: known.get(key) or files.text(f"{key}/name") for key in sysfs.name_set(directory)}
        return {parent.card: self._names}
