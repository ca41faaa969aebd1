"""What keeps QEMU or virt-launcher from using a device that is itself sound. No memory and no I/O."""

from collections.abc import Iterator

from deviceplugin import addresses, reasons
from deviceplugin.host.snapshot import NVIDIA_DRIVER, Function, Platform, Snapshot
from deviceplugin.host.sysfs import is_vfio_driver
from deviceplugin.model import Finding, finding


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
        yield finding(reasons.DIRECT_MAPPING, address, message)
    if snapshot.platform.unsafe_interrupts:
        yield finding(reasons.NO_INTERRUPT_REMAPPING, address, "the node runs without interrupt remapping")
    if framebuffer := snapshot.platform.framebuffers.get(address):
        yield finding(reasons.BAR_IN_USE, address, f"the host's console ({framebuffer}) holds a BAR of {address}")
    if card and is_vfio_driver(card.driver) and is_vfio_driver(function.driver):
        yield finding(reasons.VF_TOKEN, address, f"{address} needs a VF token while its card is on {card.driver}")
    if card and card.driver == NVIDIA_DRIVER and card.address in function.mates:
        message = f"{address} shares IOMMU group {function.group} with its own card, {card.address}"
        yield finding(reasons.ACS_OFF, address, message)
