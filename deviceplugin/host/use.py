"""Signs that a VFIO device is open. None of these reads takes a lock that a driver holds, so none can hang."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from deviceplugin.files import read_regular, unless_absent
from deviceplugin.host import sysfs
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.snapshot import Opener, Use

_GROUP_NODE = "/dev/vfio/"
_HYPERVISORS = ("qemu", "cloud-hyperviso")  # as in /proc/PID/comm, which is cut at 15 characters


def _text(path: str) -> str:
    return read_regular(path, 4096).decode(errors="replace").strip()


def read_use(paths: HostPaths, address: str) -> Use | None:
    """None unless the function is on a VFIO driver. Raises OSError if that, or its use, cannot be told."""
    directory = f"{paths.pci_devices}/{address}"
    with unless_absent():
        binding = os.lstat(f"{directory}/driver").st_ino
        if sysfs.is_vfio_driver(sysfs.link_name(f"{directory}/driver")):
            count = _text(f"{directory}/enable")
            if not count.isdecimal():
                raise OSError(0, f"unexpected content {count[:32]!r}", f"{directory}/enable")
            if os.lstat(f"{directory}/driver").st_ino == binding:
                return Use(binding, int(count), int(count) > 0 and _has_vfio_interrupt(paths, address))
    return None


def _has_vfio_interrupt(paths: HostPaths, address: str) -> bool:
    """VFIO names its handlers like vfio-intx(ADDRESS) and vfio-msix[0](ADDRESS), and frees them on close."""
    directory = f"{paths.pci_devices}/{address}"
    with unless_absent():
        number = next(iter(sysfs.names(f"{directory}/msi_irqs")), None) or _text(f"{directory}/irq")
        handlers = _text(f"{paths.sys}/kernel/irq/{number}/actions").split(",")
        return any(name.startswith("vfio-") and name.endswith(f"({address})") for name in handlers)
    return False


def group_opened_by(paths: HostPaths, descriptor: str) -> str | None:
    """The group whose node a link such as /proc/7/fd/3 stands for now. Raises OSError if that cannot be told."""
    with unless_absent(), contextlib.suppress(ProcessLookupError):
        target = os.readlink(descriptor)
        group = target.rpartition(_GROUP_NODE)[2]
        # A container's node outlives its group, whose number is then reused.
        if _GROUP_NODE in target and group.isdecimal() and os.stat(descriptor).st_rdev == _device_of(paths, group):
            return group
    return None


def _device_of(paths: HostPaths, group: str) -> int:
    return os.stat(paths.vfio / group).st_rdev


class OpenerSearch:
    """Finds the hypervisors that have a group open. It is the only sign for a vGPU, and needs the node's PIDs."""

    def __init__(self, paths: HostPaths) -> None:
        self._paths = paths
        self._seen: set[str] = set()
        self._others: set[str] = set()

    def sweep(self) -> dict[str, Opener]:
        running = set(filter(str.isdigit, sysfs.name_set(self._paths.proc)))
        found: dict[str, Opener] = {}
        self._others &= running
        for pid in running - self._others:
            # Without privilege another user's process is as unseen as one in another namespace.
            with unless_absent(), contextlib.suppress(ProcessLookupError, PermissionError):
                found.update(self._examine(pid))
        self._seen = running
        return found

    def confirm(self, earlier: Iterable[tuple[str, Opener]]) -> dict[str, Opener]:
        return {group: one for group, one in earlier if group_opened_by(self._paths, one.descriptor) == group}

    def _examine(self, pid: str) -> Iterator[tuple[str, Opener]]:
        directory = f"{self._paths.proc}/{pid}"
        command = _text(f"{directory}/comm")
        if command.startswith(_HYPERVISORS):
            for number in sysfs.names(f"{directory}/fd"):
                if group := group_opened_by(self._paths, f"{directory}/fd/{number}"):
                    yield group, Opener(int(pid), command, f"{directory}/fd/{number}")
        elif pid in self._seen:  # a new process may not have reached its exec
            self._others.add(pid)
