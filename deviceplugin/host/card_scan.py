"""Reads one card: its functions, its VFs and their vGPUs. The card is the unit of scanning."""

from collections.abc import Callable, Container, Set
from typing import NamedTuple

from msgspec.structs import replace

from deviceplugin.host import sysfs
from deviceplugin.host.attributes import trouble_from
from deviceplugin.host.buses import Members
from deviceplugin.host.guard import Guard
from deviceplugin.host.mdev_scan import MdevScanner
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.pci_scan import PciScanner
from deviceplugin.host.snapshot import Snapshot, Trouble, Use
from deviceplugin.host.use import read_use
from deviceplugin.host.vgpu_types import MdevTypes


class Round(NamedTuple):
    """What the cards that are read for one reason have in common."""

    full: bool
    nodes: Container[str]  # in /dev/vfio
    pci_bound: sysfs.BoundDevices
    mdev_bound: sysfs.BoundDevices


class CardScanner:
    """Remembers enough of one card to read again only what can have changed."""

    def __init__(self, paths: HostPaths, guard: Guard, clock: Callable[[], float]) -> None:
        self._paths = paths
        self._clock = clock
        self._pci = PciScanner(paths, guard, clock)
        self._mdev = MdevScanner(paths, guard, clock, self._pci)
        self._mdev_types = MdevTypes(paths, guard)
        self._last = Snapshot()

    def read(self, members: Members, named: Set[str], this: Round) -> Snapshot:
        """Runs under the card's guard. `named` are the devices and groups that events have named."""

        def is_stale(device: str, group: str | None) -> bool:
            return group is None or group in named or device in named

        self._pci.scan(this.full, is_stale, members.functions, this.pci_bound)
        self._mdev.scan(this.full, is_stale, members.mdevs, this.mdev_bound)
        functions, mdevs = dict(self._pci.functions), dict(self._mdev.mdevs)
        groups = {one.group for records in (functions, mdevs) for one in records.values() if one.group}
        nodes = {name for name in ("vfio", *groups) if name in this.nodes}
        nodes.update(name for group in groups - nodes if (name := f"noiommu-{group}") in this.nodes)
        uses, troubles = self._read_uses()
        functions |= {address: replace(functions[address], trouble=trouble) for address, trouble in troubles.items()}
        snapshot = Snapshot(
            functions=functions,
            mdevs=mdevs,
            foreign=frozenset((*self._pci.foreign, *self._mdev.foreign)),
            unidentified=dict(self._pci.unidentified),
            vfio_nodes=frozenset(nodes),
            creatable_types=self._pci.creatable_types,
            uses=uses,
            mdev_types=self._mdev_types.read(functions.values()),
        )
        if snapshot != self._last:
            self._last = snapshot
        return self._last

    def _read_uses(self) -> tuple[dict[str, Use], dict[str, Trouble]]:
        uses, troubles = {}, {}
        for function in self._pci.functions.values():
            for address in (function.address, *function.mates) if sysfs.is_vfio_driver(function.driver) else ():
                try:
                    use = read_use(self._paths, address)
                except OSError as error:
                    use, earlier = self._last.uses.get(address), self._last.functions.get(function.address, function)
                    trouble = trouble_from(error, earlier.trouble, self._clock())
                    troubles[function.address] = trouble if use else replace(trouble, lasting=True)  # never read
                if use:
                    uses[address] = use
        return uses, troubles


def unread(last: Snapshot, members: Members, error: OSError, now: float) -> Snapshot:
    """For a card that could not be read at all: what was known of it, with the trouble on every function."""
    functions = {
        key: replace(one, trouble=trouble_from(error, one.trouble, now)) for key, one in last.functions.items()
    }
    unknown = members.functions.keys() - functions.keys() - last.foreign
    unidentified = {key: trouble_from(error, last.unidentified.get(key), now) for key in unknown}
    return replace(last, functions=functions, unidentified=unidentified)
