"""What the host's files say of an NVLink fabric."""

import contextlib
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from deviceplugin.files import read_regular, unless_absent
from deviceplugin.host import sysfs
from deviceplugin.host.paths import HostPaths

_CONFIG = "usr/share/nvidia/nvswitch/fabricmanager.cfg"
_SLOT, _ONBOARD_DEVICE = 9, 41  # SMBIOS's types
_MOST = 1 << 20


def has_switch_bridge(paths: HostPaths) -> bool:
    """A B200's or B300's switches are not on the PCI bus. A ConnectX leads to them, and says so in its product data."""
    for name in sysfs.names(cards := paths.sys / "class/infiniband"):
        with contextlib.suppress(OSError):
            if b"SW_MNG" in read_regular(cards / name / "device/vpd", _MOST):
                return True
    return False


def manager_settings(paths: HostPaths, driver_root: Path) -> dict[str, str]:
    """From Fabric Manager's own configuration. Empty if that cannot be seen."""
    for root in (driver_root, paths.root):
        with unless_absent():
            text = read_regular(root / _CONFIG, _MOST).decode("utf-8-sig", errors="replace")
            return dict(re.findall(r"^[ \t]*(\w+)[ \t]*=[ \t]*(\S*)", text, re.MULTILINE))
    return {}


def modules_in_firmware(paths: HostPaths) -> dict[int, str]:
    """Some firmware calls a slot `GPU n, SXM m`, where m is the module, and gives the address of a device `GPUn`."""
    modules, addresses = {}, {}
    with contextlib.suppress(OSError):
        for fields, name in _structures(read_regular(paths.sys / "firmware/dmi/tables/DMI", _MOST)):
            if fields[0] == _SLOT and (match := re.search(rb"GPU *([0-9]+), *SXM *([0-9]+)", name)):
                modules[int(match[1])] = int(match[2])
            elif fields[0] == _ONBOARD_DEVICE and len(fields) > 10 and (match := re.fullmatch(rb"GPU *([0-9]+)", name)):
                domain, bus, slot = struct.unpack_from("<HBB", fields, 7)
                addresses[int(match[1])] = f"{domain:04x}:{bus:02x}:{slot >> 3:02x}.{slot & 7}"
    return {module: addresses[gpu] for gpu, module in modules.items() if gpu in addresses}


def _structures(table: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each one's fields, and the string that its first field names."""
    while len(table) > 4 and table[1] >= 4:
        fields, (strings, _, table) = table[: table[1]], table[table[1] :].partition(b"\0\0")
        yield fields, dict(enumerate(strings.split(b"\0"), 1)).get(fields[4] if len(fields) > 4 else 0, b"").strip()
