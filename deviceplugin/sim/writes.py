"""Acts on writes to a fake sysfs, so that `echo 1 > remove` and the daemon's repair have their effect."""

import contextlib
from pathlib import Path

from deviceplugin.sim.hardware import SimError
from deviceplugin.sim.node import FakeNode


def _take(control: Path) -> str:
    # A FIFO in its place stands for a write that blocks.
    written = control.read_text(errors="replace").strip() if control.is_file() else ""
    if written:
        control.write_bytes(b"")
    return written


def act_on_writes(node: FakeNode) -> None:
    """Call this often. A rescan of one bridge brings devices back with no driver, as it usually does."""
    paths = node.paths
    with contextlib.suppress(SimError, FileNotFoundError):
        for control in list(paths.pci_devices.glob("*/remove")):
            if _take(control):
                node.remove(control.parent.name)
        if _take(paths.sys / "bus/pci/rescan"):
            node.rescan()
        for control in list(paths.pci_devices.glob("*/pci_bus/*/rescan")):
            if _take(control):
                node.rescan(bind=False, below=control.parents[2].name)
        for control in list(paths.pci_drivers.glob("*/bind")):
            if address := _take(control):
                node.bind(address, control.parent.name)
