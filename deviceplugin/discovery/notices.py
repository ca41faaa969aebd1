"""Why the node, or one of its GPUs, offers nothing."""

from collections.abc import Iterator

from deviceplugin import reasons
from deviceplugin.host.snapshot import NVIDIA_DRIVER, Function, Snapshot
from deviceplugin.model import Finding, finding

NODE = "node"


def about_node(snapshot: Snapshot) -> Iterator[Finding]:
    if not snapshot.functions:
        yield finding(reasons.NO_GPU, NODE, "no NVIDIA GPU is on the PCI bus; waiting for one")
    if "vfio" not in snapshot.vfio_nodes:
        yield finding(reasons.NO_VFIO, NODE, "/dev/vfio/vfio does not exist; waiting for it")


def about_idle_gpu(gpu: Function, snapshot: Snapshot) -> Finding:
    """For a physical GPU that is not passed through and has no vGPU."""
    address = gpu.address
    if gpu.driver is None:
        return finding(reasons.NO_DRIVER, address, f"{address} has no driver")
    vfs = [function for function in snapshot.functions.values() if function.physfn == address]
    if any(function.mdev_capable or function.vgpu_type is not None for function in (gpu, *vfs)):
        return finding(reasons.NO_VGPU, address, f"{address} can host vGPUs, but none has been created")
    if gpu.driver == NVIDIA_DRIVER and gpu.sriov_capable and not vfs:
        return finding(reasons.VFS_DISABLED, address, f"{address} is on nvidia and has no VFs enabled")
    message = f"{address} is on {gpu.driver}, not vfio-pci"
    if gpu.driver == NVIDIA_DRIVER:
        message += ", and has no vGPU types" + ("" if snapshot.has_mdev_bus else " (there is no mdev bus)")
    return finding(reasons.HOST_DRIVER, address, message)
