"""What keeps QEMU or virt-launcher from using a device that is itself sound. No memory and no I/O."""

from collections.abc import Iterator

from msgspec.structs import replace

from deviceplugin import addresses, reasons
from deviceplugin.host.processes import VGPU_MANAGER
from deviceplugin.host.snapshot import NVIDIA_DRIVER, Function, Platform, Snapshot
from deviceplugin.host.sysfs import is_vfio_driver
from deviceplugin.model import Device, Finding, finding
from deviceplugin.reasons import Severity


def of_any_device(device_id: str, platform: Platform) -> Iterator[Finding]:
    if platform.no_backend:
        yield finding(reasons.NO_IOMMU_BACKEND, device_id, "vfio is loaded without vfio_iommu_type1")


def of_pci_device(function: Function, snapshot: Snapshot) -> Iterator[Finding]:
    """For a function that a VM is given by its address. An mdev's IOMMU and interrupts are emulated."""
    address, card = function.address, snapshot.functions.get(function.physfn or "")
    if not addresses.kubevirt_can_parse(address):
        message = f"KubeVirt cannot parse the domain of {address}, which has more than four digits"
        yield finding(reasons.PCI_DOMAIN, address, message)
    if function.direct_regions:
        message = f"the firmware demands a 1:1 mapping of {function.direct_regions[0]} in IOMMU group {function.group}"
        found = finding(reasons.DIRECT_MAPPING, address, message)
        yield replace(found, severity=Severity.WARNING) if snapshot.platform.allows_direct_mappings else found
    if snapshot.platform.unsafe_interrupts:
        yield finding(reasons.NO_INTERRUPT_REMAPPING, address, "the node runs without interrupt remapping")
    if framebuffer := snapshot.platform.framebuffers.get(address):
        yield finding(reasons.BAR_IN_USE, address, f"the host's console ({framebuffer}) holds a BAR of {address}")
    if card and is_vfio_driver(card.driver) and is_vfio_driver(function.driver):
        yield finding(reasons.VF_TOKEN, address, f"{address} needs a VF token while its card is on {card.driver}")
    if card and card.driver == NVIDIA_DRIVER and card.address in function.mates:
        message = f"{address} shares IOMMU group {function.group} with its own card, {card.address}"
        yield finding(reasons.ACS_OFF, address, message)


def of_vgpu(device: Device, snapshot: Snapshot) -> Iterator[Finding]:
    gpu = snapshot.functions.get(device.gpu)
    if snapshot.platform.no_vgpu_manager and gpu and gpu.driver == NVIDIA_DRIVER:
        yield finding(reasons.NO_VGPU_MANAGER, device.gpu, f"no {VGPU_MANAGER} process runs, so no vGPU can start")
