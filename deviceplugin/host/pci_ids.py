"""NVIDIA's device names from a pci.ids file."""

import gzip
import re
import zlib
from pathlib import Path

from deviceplugin.files import read_regular
from deviceplugin.text import cause

USUAL_PLACES = (
    "usr/pci.ids",  # where NVIDIA's image has it
    "usr/share/hwdata/pci.ids",
    "usr/share/misc/pci.ids",
    "usr/share/pci.ids",
    "usr/share/misc/pci.ids.gz",
    "pci.ids",
)
_MAX_SIZE = 32 << 20
_VENDOR = re.compile(rb"\n10de[ \t]", re.IGNORECASE)
_NEXT_VENDOR = re.compile(rb"\n[^\s#]")
_DEVICE = re.compile(rb"^\t([0-9a-fA-F]{4})[ \t]+(\S[^\n]*)", re.MULTILINE)


class PciIdsError(Exception):
    pass


def parse(content: bytes) -> dict[str, str]:
    content = b"\n" + content.removeprefix(b"\xef\xbb\xbf")
    vendor = _VENDOR.search(content)
    if not vendor:
        return {}
    following = _NEXT_VENDOR.search(content, vendor.end())
    section = content[vendor.end() : following.start() if following else None]
    return {pci_id.decode().lower(): name.decode(errors="replace").strip() for pci_id, name in _DEVICE.findall(section)}


def load(path: Path) -> dict[str, str]:
    try:
        content = read_regular(path, _MAX_SIZE)
        names = parse(gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content)
    except (OSError, EOFError, zlib.error) as error:
        raise PciIdsError(f"cannot read {path}: {cause(error)}") from error
    if not names:
        raise PciIdsError(f"{path} has no devices under vendor 10de; is it a pci.ids file?")
    return names


def find(root: Path, named: Path | None) -> tuple[Path | None, dict[str, str]]:
    """A file that was named must be good; the usual places are merely tried."""
    if named:
        return named, load(named)
    for place in USUAL_PLACES:
        try:
            return root / place, load(root / place)
        except PciIdsError:
            continue
    return None, {}
