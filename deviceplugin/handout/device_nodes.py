"""The device nodes that a container needs, read afresh: group numbers change and are reused."""

from collections.abc import Mapping, Sequence

from deviceplugin.api.status import Kind
from deviceplugin.files import exists
from deviceplugin.health import checks
from deviceplugin.health.finding import Finding
from deviceplugin.host import sysfs
from deviceplugin.host.device import Device
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.snapshot import NVIDIA_DRIVER


class NotReady(Exception):
    """A device has changed since the last scan, and no VM could use it now."""

    def __init__(self, found: Finding) -> None:
        super().__init__(found.message)
        self.finding = found


class NodeFinder:
    """Only links and listings are read, so it cannot hang."""

    def __init__(self, paths: HostPaths) -> None:
        self._dev = str(paths.dev)
        self._pci_devices = str(paths.pci_devices)
        self._mdev_devices = str(paths.mdev_devices)
        self._groups = str(paths.iommu_groups)

    def nodes_for(
        self, devices: Sequence[Device], mode: str, egm: Mapping[str, frozenset[str]]
    ) -> dict[str, list[str]]:
        """By device, as the host sees them. Raises NotReady if one has changed since the last scan, or OSError."""
        ids = {device.id for device in devices}
        # An EGM node goes only with all of its GPUs.
        shared = [name for name, gpus in sorted(egm.items()) if gpus and gpus <= ids and self._exists(name)]
        return {device.id: [f"/dev/{node}" for node in (*self._of_device(device, mode), *shared)] for device in devices}

    def group_members(self, device: Device) -> list[str]:
        if device.kind is Kind.MDEV:
            return [device.id]
        return sysfs.names(f"{self._pci_devices}/{device.id}/iommu_group/devices")

    def _exists(self, node: str) -> bool:
        return exists(f"{self._dev}/{node}")

    def _of_device(self, device: Device, mode: str) -> list[str]:
        bus = self._mdev_devices if device.kind is Kind.MDEV else self._pci_devices
        directory = f"{bus}/{device.id}"
        group = self._usable_group(device, directory)
        needed = ["vfio/vfio", f"vfio/{group}"]
        iommufd = [] if mode == "group" else ["iommu"]
        if iommufd and self._exists("vfio/devices"):
            iommufd.append(f"vfio/devices/{sysfs.vfio_cdev(directory)}")
        for node in needed:
            if not self._exists(node):
                raise NotReady(checks.no_node(device.id, f"/dev/{node}"))
        return needed + [node for node in iommufd if self._exists(node)]

    def _usable_group(self, device: Device, directory: str) -> str:
        driver = sysfs.link_name(f"{directory}/driver")
        if driver is None and not exists(directory):
            raise NotReady(checks.gone(device.id, device.id))
        if not _drives(driver, device.kind):
            raise NotReady(checks.unbound(device.id, driver))
        group = sysfs.link_name(f"{directory}/iommu_group")
        if group is None:
            raise NotReady(checks.no_group(device.id))
        # An mdev is alone in its group.
        if device.kind is not Kind.MDEV and (blockers := sysfs.group_blockers(self._groups, group, device.id)):
            raise NotReady(checks.not_viable(device.id, group, blockers))
        return group


def _drives(driver: str | None, kind: Kind) -> bool:
    if kind is Kind.PASSTHROUGH:
        return sysfs.is_vfio_driver(driver)
    return driver == NVIDIA_DRIVER if kind is Kind.SRIOV else driver is not None
