"""Builds the stand-in NVML library into a fake node's driver root, and drives it."""

import subprocess
from pathlib import Path

from deviceplugin.host.nvml.library import NAME, OPERATOR_DRIVER_ROOT
from deviceplugin.sim.hardware import NVIDIA, SimError
from deviceplugin.sim.node import FakeNode
from deviceplugin.sim.tree import link, write
from deviceplugin.text import cause

# `handle`, `query` and `register` hold an NVML status; the others, the value to report.
GPU_KEYS = (
    *(
        "handle",
        "query",
        "register",
        "recovery-action",
        "remap-pending",
        "remap-failed",
        "retirement-pending",
    ),
    *("retired-pages", "ecc-uncorrectable", "clock-reasons", "mig", "mig-next", "mig-instances", "vgpu-type"),
    "serial",
)
_WHOLE_GPU = 0xFFFFFFFF


class FakeNvml:
    """Sets what the library answers, through files beside it."""

    def __init__(self, node: FakeNode) -> None:
        self.library = node.root / OPERATOR_DRIVER_ROOT / "usr/lib64" / NAME
        self._controls = self.library.with_name("fake-nvml")
        self._controls.mkdir(parents=True, exist_ok=True)
        if not (self._controls / "bound").is_symlink():
            link(self._controls / "bound", node.paths.pci_drivers / NVIDIA)

    def install(self) -> None:
        draft, source = self.library.with_name("draft.so"), Path(__file__).with_name("fake_nvml.c")
        try:
            subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{NAME}", "-o", draft, source, "-ldl"], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SimError(f"the stand-in NVML needs a C compiler, cc: {cause(error)}") from error
        draft.replace(self.library)

    def set(self, gpu: str | None, key: str, value: int | str) -> None:
        write(self._controls / (f"{gpu}.{key}" if gpu else key), str(value))

    def raise_xid(self, gpu: str, xid: int, instance: int | None = None) -> None:
        with (self._controls / "events").open("a") as events:
            events.write(f"{gpu} {xid} {_WHOLE_GPU if instance is None else instance}\n")

    def users(self) -> list[int]:
        """Every process that has ever initialised the library."""
        log = self._controls / "users"
        return [int(pid) for pid in log.read_text().split()] if log.exists() else []
