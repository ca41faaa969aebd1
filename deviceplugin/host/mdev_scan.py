"""Reads mdevs, re-reading only what can have changed."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from deviceplugin.host import sysfs
from deviceplugin.host.attributes import Attributes, trouble_from
from deviceplugin.host.guard import Guard
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.pci_scan import IsStale, PciScanner
from deviceplugin.host.snapshot import Mdev
from deviceplugin.host.vf_quick_check import has_instance


class MdevScanner:
    """Keeps the records of the mdevs whose parents `pci` knows."""

    def __init__(self, paths: HostPaths, guard: Guard, clock: Callable[[], float], pci: PciScanner) -> None:
        self._devices = str(paths.mdev_devices)
        self._parents = str(paths.pci_devices)
        self._guard = guard
        self._clock = clock
        self._pci = pci
        self.mdevs: dict[str, Mdev] = {}
        self.foreign: set[str] = set()

    def scan(self, full: bool, is_stale: IsStale, listing: Mapping[str, int], bound: sysfs.BoundDevices) -> None:
        for uuid in self.mdevs.keys() - listing.keys():
            del self.mdevs[uuid]
        self.foreign = set()
        type_names: dict[str, str] = {}
        # MIG needs an SR-IOV card, so on any other an instance is looked for only now and then.
        instances_due = full and (self._pci.details_were_due or any(f.physfn for f in self._pci.functions.values()))
        for uuid, inode in listing.items():
            known = self.mdevs.get(uuid)
            if known is None or known.inode != inode or known.type_name is None:
                self._meet(uuid, inode, known, type_names)
            elif (
                not known.driver
                or known.trouble
                or is_stale(uuid, known.group)
                or (full and (known.mig_instance is not None or uuid not in bound(known.driver)))
                or (instances_due and has_instance(f"{self._devices}/{uuid}"))
            ):
                self._refresh(known)

    def _meet(self, uuid: str, inode: int, known: Mdev | None, type_names: dict[str, str]) -> None:
        directory = f"{self._devices}/{uuid}"
        parent = sysfs.parent_name(directory)
        function = self._pci.functions.get(parent)
        if function is None:
            self.mdevs.pop(uuid, None)
            if parent in self._pci.foreign:
                self.foreign.add(uuid)
            return
        mdev = Mdev(uuid, inode, parent)
        try:
            mdev = replace(mdev, type_id=sysfs.link_name(f"{directory}/mdev_type"))
            type_dir = f"{self._parents}/{parent}/mdev_supported_types/{mdev.type_id}"
            if type_dir not in type_names:
                type_names[type_dir] = Attributes(self._guard, type_dir, function.physfn or parent).text("name")
        except OSError as error:
            trouble = trouble_from(error, known.trouble if known else None, self._clock())
            self.mdevs[uuid] = replace(mdev, trouble=trouble)
        else:
            self._refresh(replace(mdev, type_name=type_names[type_dir]))

    def _refresh(self, known: Mdev) -> None:
        directory, parent = f"{self._devices}/{known.uuid}", self._pci.functions.get(known.parent)
        files, mdev = Attributes(self._guard, directory, (parent and parent.physfn) or known.parent), known
        try:
            driver, group = sysfs.link_name(f"{directory}/driver"), sysfs.link_name(f"{directory}/iommu_group")
            mdev = replace(mdev, driver=driver, group=group)
            instance = files.number_if_present("nvidia/gpu_instance_id")
            mdev = replace(mdev, mig_instance=instance, trouble=None)
        except OSError as error:
            mdev = replace(mdev, trouble=trouble_from(error, known.trouble, self._clock()))
        self.mdevs[known.uuid] = known if mdev == known else mdev
