"""Takes snapshots of the host."""

import os
import time
from collections.abc import Callable, Set

from deviceplugin.host import sysfs
from deviceplugin.host.attributes import Attributes
from deviceplugin.host.guard import Guard, Hung
from deviceplugin.host.mdev_scan import MdevScanner
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.pci_scan import PciScanner
from deviceplugin.host.platform import PlatformReader
from deviceplugin.host.snapshot import Snapshot, Use
from deviceplugin.host.use import OpenerSearch, read_use

_SWEEP_EVERY = 5


class Scanner:
    def __init__(self, paths: HostPaths, clock: Callable[[], float] = time.monotonic) -> None:
        self._paths = paths
        self._guard = Guard()
        self._pci = PciScanner(paths, self._guard, clock)
        self._mdev = MdevScanner(paths, self._guard, clock, self._pci)
        self._platform = PlatformReader(paths, self._guard)
        self._openers = OpenerSearch(paths)
        self._full_scans = 0
        self._nodes: dict[str, int] = {}
        self._last = Snapshot()

    async def scan(self, full: bool = True, named: Set[str] = frozenset(), cdevs: bool = False) -> Snapshot:
        """Returns the previous object if nothing changed.

        A scan that is not `full` answers an event: it leaves the hardware alone, and re-reads a vGPU
        or VF only if it is `named` or its node under /dev/vfio changed.
        """
        return await self._guard.run(lambda: self._scan(full, named, cdevs))

    def _scan(self, full: bool, named: Set[str], cdevs: bool) -> Snapshot:
        nodes = sysfs.inodes(self._paths.vfio)
        changed = {name for name, _ in nodes.items() ^ self._nodes.items()}

        def is_stale(device: str, group: str | None) -> bool:
            return group is None or group in changed or device in named

        self._pci.scan(full, is_stale)
        self._mdev.scan(full, is_stale)
        sweep, last = full and self._full_scans % _SWEEP_EVERY == 0, self._last
        snapshot = Snapshot(
            functions=dict(self._pci.functions),
            mdevs=dict(self._mdev.mdevs),
            foreign=frozenset(self._pci.foreign) | self._mdev.foreign,
            unidentified=dict(self._pci.unidentified),
            vfio_nodes=frozenset(nodes) if changed else self._last.vfio_nodes,
            cdevs=self._devices_with_cdev() if cdevs else None,
            has_mdev_bus=os.path.isdir(self._paths.mdev_devices),
            egm=self._read_egm(),
            creatable_types=self._pci.creatable_types,
            uses=self._read_uses(),
            openers=self._openers.sweep() if sweep else self._openers.confirm(last.openers.items()),
            platform=self._platform.read(last.platform) if sweep or changed else last.platform,
        )
        self._full_scans += full
        self._nodes = nodes
        if snapshot != self._last:
            self._last = snapshot
        return self._last

    def _read_uses(self) -> dict[str, Use]:
        passed = (function for function in self._pci.functions.values() if sysfs.is_vfio_driver(function.driver))
        members = {address for function in passed for address in (function.address, *function.mates)}
        return {address: use for address in members if (use := read_use(self._paths, address))}

    def _devices_with_cdev(self) -> frozenset[str]:
        if not (self._paths.dev / "iommu").exists():
            return frozenset()
        present = set(sysfs.names(self._paths.vfio / "devices"))
        buses = ((self._paths.pci_devices, self._pci.functions), (self._paths.mdev_devices, self._mdev.mdevs))
        return frozenset(
            device for bus, devices in buses for device in devices if sysfs.vfio_cdev(f"{bus}/{device}") in present
        )

    def _read_egm(self) -> dict[str, frozenset[str]]:
        found = {}
        for node in sysfs.names(self._paths.egm):
            try:
                listed = Attributes(self._guard, f"{self._paths.egm}/{node}").optional_text("gpu_devices")
                found[node] = frozenset(listed.lower().split())
            except Hung:
                found[node] = self._last.egm.get(node, frozenset())
        return found
