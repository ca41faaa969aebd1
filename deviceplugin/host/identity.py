"""What tells a card from the others without its driver: where it is plugged in, and its PCIe serial number."""

import struct

from deviceplugin.host import sysfs
from deviceplugin.host.attributes import Attributes
from deviceplugin.host.guard import Guard
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.snapshot import Function

_FIRST_CAPABILITY, _SERIAL_NUMBER = 0x100, 0x0003
_MAX_CAPABILITIES = 64
_VENDOR_BITS = 24


def read_serial(function: Attributes) -> str | None:
    """As lspci prints it. Without CAP_SYS_ADMIN the kernel gives nothing this far into config space."""
    offset = _FIRST_CAPABILITY
    for _ in range(_MAX_CAPABILITIES):
        capability = function.raw("config", 12, offset)
        if len(capability) < 12:
            break
        header, serial = struct.unpack("<IQ", capability)
        if header & 0xFFFF == _SERIAL_NUMBER:  # some cards have only their vendor's part of it
            return serial.to_bytes(8).hex("-") if 0 < serial >> _VENDOR_BITS < (1 << 40) - 1 else None
        offset = header >> 20 & ~3
        if offset < _FIRST_CAPABILITY or header == 0xFFFFFFFF:
            break
    return None


def read_slot(paths: HostPaths, guard: Guard, function: Function) -> str | None:
    """The firmware's name for the slot that it, or a bridge on its own board, is in; or else its label."""
    slots = f"{paths.sys}/bus/pci/slots"
    names = {Attributes(guard, f"{slots}/{name}").text_if_present("address"): name for name in sysfs.names(slots)}
    places = (address.rpartition(".")[0] for address in (function.address, *reversed(function.bridges[1:])))
    slot = next((names[place] for place in places if place and place in names), None)
    return slot or Attributes(guard, f"{paths.pci_devices}/{function.address}").text_if_present("label")[:80] or None
