"""What is plugged into a fake node, whether or not its kernel sees it."""

import re

from msgspec import Struct

VFIO = "vfio-pci"
NVIDIA = "nvidia"

# Names from the PCI ID Project's list, for the devices that the presets use.
PRODUCTS = {
    "10f9": "TU106 High Definition Audio Controller",
    "1ada": "TU106 USB 3.1 Host Controller",
    "1adb": "TU106 USB Type-C UCSI Controller",
    "1aef": "GA102 High Definition Audio Controller",
    "1eb8": "TU104GL [Tesla T4]",
    "1f08": "TU106 [GeForce RTX 2060 Rev. A]",
    "20b0": "GA100 [A100 SXM4 40GB]",
    "2231": "GA102GL [RTX A5000]",
    "2236": "GA102GL [A10]",
    "22a3": "GH100 [H100 NVSwitch]",
    "2330": "GH100 [H100 SXM5 80GB]",
    "26b9": "AD102GL [L40S]",
    "2901": "GB100 [B200]",
    "2941": "GB100 [HGX GB200]",
    "2bb5": "GB202GL [RTX PRO 6000 Blackwell Server Edition]",
}


class Part(Struct, frozen=True):
    """One PCI function."""

    address: str
    pci_id: str = "1eb8"
    pci_class: str = "030200"
    vendor: str = "10de"
    subsystem_id: str = "0000"
    driver: str | None = VFIO  # what binds when it is found
    numa: int = 0
    bridges: tuple[str, ...] = ()  # from the root port down; empty on the root bus
    iommu: bool = True
    group_with: str | None = None  # shares this function's IOMMU group
    physfn: str | None = None
    total_vfs: int = 0
    boot_vga: bool = False
    mdev_types: dict[str, str] = {}  # directory to name, while on NVIDIA's driver
    vgpu_types: dict[int, str] = {}  # of a vendor-VFIO VF
    slot: str | None = None
    pcie_serial: int = 0  # its own five bytes; 0 for none, which is also how it looks without CAP_SYS_ADMIN
    vpd: str = ""  # its product data, which the PCI core serves with or without a driver


_GIGABYTES = {"1eb8": 16, "20b0": 40, "2236": 24, "26b9": 48, "2bb5": 96}


def gigabytes_of(name: str) -> int:
    """Of a vGPU type such as GRID T4-2Q."""
    size = re.search(r"-([0-9]+)[A-Z]$", name)
    return int(size[1]) if size else 1


def slices_of(name: str) -> int:
    """Of a MIG-backed type such as GRID A100-2-10C. Any other has none."""
    slices = re.search(r"-([1-7])-[0-9]+[A-Z]$", name)
    return int(slices[1]) if slices else 0


def _is_blackwell(name: str) -> bool:
    return " DC-" in name


def profile_of(name: str) -> int:
    """The ID of a MIG-backed type's instance profile, as on an RTX PRO 6000 or an A100."""
    return ({1: 47, 2: 35, 4: 32} if _is_blackwell(name) else {1: 19, 2: 14, 3: 9, 4: 5, 7: 0})[slices_of(name)]


def per_instance(name: str) -> int:
    """Blackwell shares an instance's 24 GB a slice among time-sliced vGPUs."""
    return min(24 * slices_of(name) // gigabytes_of(name), 12 * slices_of(name)) if _is_blackwell(name) else 1


def memory_of(part: Part) -> int:
    return _GIGABYTES.get(part.pci_id, 16)


def most_of(part: Part, name: str) -> int:
    slices = slices_of(name)
    most = (4 if _is_blackwell(name) else 7) // slices * per_instance(name) if slices else 32
    return min(memory_of(part) // gigabytes_of(name), most)


class SimError(Exception):
    pass
