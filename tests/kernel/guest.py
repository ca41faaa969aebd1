"""What an operator would do to a real kernel's PCI devices. For the QEMU guest only."""

import contextlib
import ctypes
import fcntl
import os
import struct
from pathlib import Path

PCI = Path("/sys/bus/pci/devices")
WITH_AUDIO, AUDIO_FUNCTION, ALONE, VGPU_HOST = "0000:01:00.0", "0000:01:00.1", "0000:02:00.0", "0000:03:00.0"
PORT_OF_ALONE = "0000:00:12.0"

_SET_IOMMU, _GROUP_STATUS, _SET_CONTAINER, _DEVICE_FD = 0x3B66, 0x3B67, 0x3B68, 0x3B6A
_TYPE1, _VIABLE = 1, 1
_EXPRESS_CAPABILITY = 0x10
_CAPBSET_DROP, _CAP_NET_ADMIN = 24, 12

if "deviceplugin_lab" not in Path("/proc/cmdline").read_text().split():
    raise RuntimeError("these tests remove PCI devices; they run only in the guest, through make test-kernel")


def drop_net_admin():
    """From the processes that this one starts. As in a pod, their uevent buffer is then small enough to overrun."""
    assert ctypes.CDLL(None).prctl(_CAPBSET_DROP, _CAP_NET_ADMIN) == 0


def driver(address):
    return (PCI / address / "driver").resolve().name if (PCI / address / "driver").exists() else None


def group(address):
    return (PCI / address / "iommu_group").resolve().name


def unbind(address):
    if driver(address):
        (PCI / address / "driver/unbind").write_text(address)


def bind(address, name="vfio-pci"):
    if driver(address) != name:
        unbind(address)
        (PCI / address / "driver_override").write_text(name)
        Path("/sys/bus/pci/drivers_probe").write_text(address)


def remove(address):
    (PCI / address / "remove").write_text("1")


def rescan():
    Path("/sys/bus/pci/rescan").write_text("1")


def create_mdev(uuid):
    (PCI / VGPU_HOST / "mdev_supported_types/nvidia-230/create").write_text(uuid)


def remove_mdev(uuid):
    Path(f"/sys/bus/mdev/devices/{uuid}/remove").write_text("1")


def kernel_says(text):
    Path("/sys/module/lab_vgpu/parameters/say").write_text(text)


def _set_bits(address, offset, bits, on=True):
    with open(PCI / address / "config", "r+b", buffering=0) as config:
        (word,) = struct.unpack("<H", os.pread(config.fileno(), 2, offset))
        os.pwrite(config.fileno(), struct.pack("<H", word | bits if on else word & ~bits), offset)


def _express_capability(address):
    config = (PCI / address / "config").read_bytes()
    offset = config[0x34]
    while config[offset] != _EXPRESS_CAPABILITY:
        offset = config[offset + 1]
    return offset


def power_slot(on):
    """Without power the device in ALONE's slot reads all ones, and the kernel raises no event."""
    _set_bits(PORT_OF_ALONE, _express_capability(PORT_OF_ALONE) + 0x18, 0x400, not on)


def inject_aer(error):
    _set_bits(ALONE, _express_capability(ALONE) + 0x08, 0xF)  # report every kind
    _set_bits(ALONE, 0x04, 0x100)  # SERR#
    Path("/dev/console").write_text(f"@@MONITOR pcie_aer_inject_error gpu2 {error}\n")


def group_is_viable(address):
    with open(f"/dev/vfio/{group(address)}", "r+b", buffering=0) as node:
        status = fcntl.ioctl(node, _GROUP_STATUS, struct.pack("II", 8, 0))
    return bool(struct.unpack("II", status)[1] & _VIABLE)


@contextlib.contextmanager
def vm_holding(address, nodes):
    """Opens the device as QEMU does, through the nodes that Allocate gave."""
    with open(nodes[0], "r+b", buffering=0) as container, open(nodes[1], "r+b", buffering=0) as node:
        fcntl.ioctl(node, _SET_CONTAINER, struct.pack("i", container.fileno()))
        fcntl.ioctl(container, _SET_IOMMU, _TYPE1)
        device = fcntl.ioctl(node, _DEVICE_FD, bytearray(address.encode() + b"\0"))
        try:
            yield
        finally:
            os.close(device)
