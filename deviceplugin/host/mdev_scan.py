"""Reads the mdev bus, re-reading only what can have changed."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from deviceplugin.host import sysfs
from deviceplugin.host.attributes import Attributes, trouble_from
from deviceplugin.host.guard import Guard, Hung
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.pci_scan import IsStale, PciScanner
from deviceplugin.host.snapshot import Mdev


class MdevScanner:
    def __init__(self, paths: HostPaths, guard: Guard, clock: Callable[[], float], pci: PciScanner) -> None:
        self._devices = str(paths.mdev_devices)
        self._drivers = str(paths.mdev_drivers)
        self._parents = str(paths.pci_devices)
        self._guard = guard
        self._clock = clock
        self._pci = pci
        self.mdevs: dict[str, Mdev] = {}
        self.foreign: set[str] = set()

    def scan(self, full: bool, is_stale: IsStale) -> None:
        listing = sysfs.inodes(self._devices)
        for uuid in self.mdevs.keys() - listing.keys():
            del self.mdevs[uuid]
        self.foreign = set()
        type_names: dict[str, str] = {}
        bound = sysfs.bound_devices(self._drivers)
        for uuid, inode in listing.items():
            known = self.mdevs.get(uuid)
            if known is None or known.inode != inode or known.type_name is None:
                self._meet(uuid, inode, known, type_names)
            elif (
                not known.driver
                or is_stale(uuid, known.group)
                or (full and (known.mig_instance is not None or uuid not in bound(known.driver)))
            ):
                self._refresh(known)

    def _meet(self, uuid: str, inode: int, known: Mdev | None, type_names: dict[str, str]) -> None:
        directory = f"{self._devices}/{uuid}"
        try:
            parent = os.path.basename(os.path.dirname(os.readlink(directory)))
        except OSError:
            parent = ""
        function = self._pci.functions.get(parent)
        if function is None:
            self.mdevs.pop(uuid, None)
            if parent in self._pci.foreign:
                self.foreign.add(uuid)
            return
        mdev = Mdev(uuid, inode, parent, type_id=sysfs.link_name(f"{directory}/mdev_type"))
        type_dir = f"{self._parents}/{parent}/mdev_supported_types/{mdev.type_id}"
        try:
            if type_dir not in type_names:
                type_names[type_dir] = Attributes(self._guard, type_dir, function.physfn or parent).text("name")
            mdev = replace(mdev, type_name=type_names[type_dir])
        except OSError as error:
            mdev = replace(mdev, trouble=trouble_from(error, known.trouble if known else None, self._clock()))
        self.mdevs[uuid] = mdev
        self._refresh(mdev)

    def _refresh(self, known: Mdev) -> None:
        directory = f"{self._devices}/{known.uuid}"
        driver, group = sysfs.link_name(f"{directory}/driver"), sysfs.link_name(f"{directory}/iommu_group")
        instance = known.mig_instance
        # The driver adds the instance file when it binds; only MIG-backed vGPUs have one to follow.
        if instance is not None or group != known.group:
            instance = self._read_instance(known, directory)
        if driver != known.driver or group != known.group or instance != known.mig_instance:
            self.mdevs[known.uuid] = replace(known, driver=driver, group=group, mig_instance=instance)

    def _read_instance(self, mdev: Mdev, directory: str) -> int | None:
        parent = self._pci.functions.get(mdev.parent)
        files = Attributes(self._guard, directory, (parent and parent.physfn) or mdev.parent)
        try:
            return files.optional_number("nvidia/gpu_instance_id")
        except Hung:
            return mdev.mig_instance
