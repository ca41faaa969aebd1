"""Shows with one read that a VF is as it was. Reading it whole costs five times as much, and a node has hundreds."""

import os

from deviceplugin.host import sysfs
from deviceplugin.host.attributes import Attributes
from deviceplugin.host.guard import Guard
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.snapshot import Function


def has_instance(directory: str, within: int | None = None) -> bool:
    """A hint that a vGPU's MIG instance is worth reading. The driver can add the file at any time."""
    return os.access(f"{directory}/nvidia/gpu_instance_id", os.F_OK, dir_fd=within)


class VfQuickCheck:
    """Never says how a VF has changed: that is left to the whole read."""

    def __init__(self, paths: HostPaths, guard: Guard) -> None:
        self._devices = str(paths.pci_devices)
        self._guard = guard
        self.alone: set[str] = set()  # in its IOMMU group, so that no other device's driver can block it

    def is_unchanged(self, vf: Function, numa_due: bool, bound: sysfs.BoundDevices) -> bool:
        """False when in doubt."""
        if vf.trouble or vf.blockers or vf.mig_instance is not None:
            return False
        if (vf.vgpu_type or sysfs.is_vfio_driver(vf.driver)) and vf.address not in self.alone:
            return False
        directory, gpu = f"{self._devices}/{vf.address}", vf.physfn or ""
        try:
            if vf.address not in bound[vf.driver or ""] or (vf.vgpu_type and has_instance(directory)):
                return False
            if numa_due and Attributes(self._guard, directory, gpu).optional_number("numa_node", vf.numa) != vf.numa:
                return False
            if vf.vgpu_type is not None:
                # A driver may keep the VFIO device across a change of type, and then nothing else shows it.
                return self._guard.read(directory, "nvidia/current_vgpu_type", gpu) == b"%d\n" % vf.vgpu_type
        except OSError:
            return False
        if vf.mdev_capable:
            return os.access(f"{directory}/mdev_supported_types", os.F_OK)
        return sysfs.is_vfio_driver(vf.driver)
