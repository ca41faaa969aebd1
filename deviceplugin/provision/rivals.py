"""Who else may be setting a card up."""

import contextlib
from pathlib import Path

from deviceplugin.host import sysfs
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.processes import Processes
from deviceplugin.host.writer.programs import roots
from deviceplugin.provision.facts import Facts

# As in /proc/PID/comm.
_MANAGERS = {
    "vfio-manage": "the GPU Operator's vfio-manager",
    "nvidia-k8s-vgpu": "the GPU Operator's vgpu-device-manager",
}
_KUBEVIRT = "KubeVirt, which deletes mdevs of a type that its CR does not list"


def likely_rival(paths: HostPaths, driver_root: Path, card: Facts) -> str:
    with contextlib.suppress(OSError):
        for root in roots(paths, driver_root):
            overrides, definitions = (sysfs.name_set(root / "etc" / name) for name in ("driverctl.d", "mdevctl.d"))
            if any(f"pci-{address}" in overrides for address in card.seen.functions):
                return "driverctl, which has an override for it"
            if definitions & card.seen.functions.keys():
                return "mdevctl, which has definitions for it"
        for command in Processes(paths.proc).commands().values():
            if command in _MANAGERS:
                return _MANAGERS[command]
    return _KUBEVIRT if any(one.mdev_capable for one in card.parents) else "the GPU Operator, or a script on the node"
