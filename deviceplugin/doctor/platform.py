"""What the node runs, as far as advice depends on it. /proc shows that even from inside a pod."""

import re
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from deviceplugin import files
from deviceplugin.config.settings import Settings
from deviceplugin.host.nvml import operator

_OUR_PARAMETERS = re.compile(r"\S*iommu\S*|intremap=\S*|pci=\S*|pcie_\S*|vfio\S*|pci-stub\S*|initcall_blacklist=\S*")


class Family(Enum):
    """Of distributions that set kernel parameters and drivers the same way."""

    RED_HAT = auto()
    DEBIAN = auto()
    IMMUTABLE = auto()  # configured from outside, and without driverctl
    OTHER = auto()


class Host(NamedTuple):
    """`operator` is true if the GPU Operator runs the driver in a pod."""

    family: Family
    intel: bool
    in_vm: bool
    operator: bool


def read_text(path: Path) -> str | None:
    try:
        return files.read_regular(path, 1 << 16).decode(errors="replace").strip()
    except OSError:
        return None


def kernel_parameters(settings: Settings) -> str:
    """Only those that concern VFIO. The rest can hold a token or a password."""
    words = (read_text(settings.paths.proc / "cmdline") or "").split()
    return " ".join(word for word in words if _OUR_PARAMETERS.fullmatch(word) and "://" not in word)


def describe_host(settings: Settings) -> Host:
    version, cmdline, cpu = (read_text(settings.paths.proc / name) or "" for name in ("version", "cmdline", "cpuinfo"))
    if re.search(r"(^| )(ostree=|talos\.|flatcar\.)", cmdline) or re.search("-(talos|flatcar)", version):
        family = Family.IMMUTABLE
    elif re.search(r"\.(el|fc)[0-9]", version):
        family = Family.RED_HAT
    else:
        family = Family.DEBIAN if re.search("Debian|Ubuntu", version) else Family.OTHER
    validations = operator.validations(settings.driver_root)
    in_pod = validations is not None and not files.exists(validations / "host-vgpu-manager-ready")
    return Host(family, "GenuineIntel" in cpu, "hypervisor" in cpu.split(), in_pod)
