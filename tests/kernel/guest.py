"""What an operator would do to a real kernel's PCI devices. For the QEMU guest only."""

import contextlib
import ctypes
import fcntl
import os
import struct
import subprocess
from pathlib import Path

PCI, MDEVS = Path("/sys/bus/pci/devices"), Path("/sys/bus/mdev/devices")
WITH_AUDIO, AUDIO_FUNCTION, ALONE, VGPU_HOST = "0000:01:00.0", "0000:01:00.1", "0000:02:00.0", "0000:03:00.0"
PORT_OF_ALONE = "0000:00:12.0"
SRIOV_HOST, VFS = "0000:04:00.0", ("0000:04:00.1", "0000:04:00.2")

_SET_IOMMU, _GROUP_STATUS, _SET_CONTAINER, _DEVICE_FD = 0x3B66, 0x3B67, 0x3B68, 0x3B6A
_TYPE1, _VIABLE = 1, 1
_EXPRESS_CAPABILITY = 0x10
_CAPBSET_DROP, _CAP_NET_ADMIN = 24, 12

if "deviceplugin_lab" not in Path("/proc/cmdline").read_text().split():
    raise RuntimeError("these tests remove PCI devices; they run only in the guest, through make test-kernel")


def drop_net_admin():
    """From the processes that this one starts. As in a pod, their uevent buffer is then small enough to overrun."""
    assert ctypes.CDLL(None).prctl(_CAPBSET_DROP, _CAP_NET_ADMIN) == 0


def is_present(device):
    return (PCI / device).exists() or (MDEVS / device).exists()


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
    (MDEVS / uuid / "remove").write_text("1")


def set_vfs(count):
    """The steps of NVIDIA's sriov-manage."""
    if int((PCI / SRIOV_HOST / "sriov_numvfs").read_text()) != count:
        bind(SRIOV_HOST, "pci-pf-stub")
        (PCI / SRIOV_HOST / "sriov_numvfs").write_text(str(count))
    for address in (*VFS[:count], SRIOV_HOST):
        bind(address, "nvidia")


@contextlib.contextmanager
def vfs_of_vfio_pci():
    Path("/sys/module/vfio_pci/parameters/enable_sriov").write_text("Y")
    (PCI / SRIOV_HOST / "sriov_numvfs").write_text("1")
    try:
        yield
    finally:
        (PCI / SRIOV_HOST / "sriov_numvfs").write_text("0")


def vgpu_type(vf):
    return int((PCI / vf / "nvidia/current_vgpu_type").read_text())


def set_vgpu_type(vf, type_id):
    if vgpu_type(vf) != type_id:
        (PCI / vf / "nvidia/current_vgpu_type").write_text(str(type_id))


@contextlib.contextmanager
def memory_claimed(address, by_function=True):
    """As a boot framebuffer claims the largest BAR."""
    rows = [[int(word, 16) for word in line.split()] for line in (PCI / address / "resource").read_text().splitlines()]
    start, end, _ = max(rows[:6], key=lambda row: row[1] - row[0])
    parameter = Path("/sys/module/lab_ids/parameters/framebuffer")
    if not by_function:
        remove(address)  # so that a rescan finds no room for the BAR
    parameter.write_text(f"{start:x} {end - start + 1:x}")
    try:
        yield
    finally:
        parameter.write_text("none")


@contextlib.contextmanager
def without_module(name):
    subprocess.run(["/run/busybox", "rmmod", name], check=True)
    try:
        yield
    finally:
        subprocess.run(["/run/busybox", "insmod", f"/run/modules/{name}.ko"], check=True)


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


def allow_resets(allowed):
    """Without power, each of the resets in a VM's start waits a minute for the device."""
    Path("/sys/module/lab_ids/parameters/no_bus_reset").write_text("0" if allowed else "1")
    (PCI / ALONE / "reset_method").write_text("default" if allowed else "\n")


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
