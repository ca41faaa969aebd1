"""What VFIO needs of the node as a whole. Each fault needs positive evidence: a file that is absent proves none."""

import functools
import re

from deviceplugin.files import exists, read_regular, unless_absent
from deviceplugin.host import sysfs
from deviceplugin.host.attributes import Attributes
from deviceplugin.host.guard import Guard, Hung
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.snapshot import Platform

_BACKENDS = ("vfio_iommu_type1", "iommufd", "vfio_iommu_spapr_tce")
# Without privilege the addresses read as zeros, but the nesting shows.
_FRAMEBUFFER = re.compile(
    r"^( *)\S+ : (\S+\.[0-7])\n\1 +\S+ : (BOOTFB|efifb|vesafb|simplefb|simpledrm|simple-framebuffer\S*)$", re.MULTILINE
)


class PlatformReader:
    """Raises OSError where it cannot tell."""

    def __init__(self, paths: HostPaths, guard: Guard) -> None:
        self._paths = paths
        self._guard = guard
        self._remapping: bool | None = None  # it is settled at boot

    def read(self, earlier: Platform) -> Platform:
        modules = f"{self._paths.sys}/module"
        backends = [f"{modules}/{name}" for name in _BACKENDS if exists(f"{modules}/{name}")]
        try:
            unsafe = self._lacks_remapping() and not any(map(self._allows_unsafe_interrupts, backends))
        except Hung:
            return earlier
        return Platform(
            not backends and exists(f"{modules}/vfio"), unsafe, self._framebuffers(), self._allows_direct_mappings
        )

    @functools.cached_property
    def _allows_direct_mappings(self) -> bool:
        """Before Linux 6.6 only Intel's IOMMU driver refused such a device. If a kernel has the later rule
        all the same, its log says so at the first VM."""
        with unless_absent():
            version, cpu, cmdline = (
                read_regular(self._paths.proc / name, 4096).decode(errors="replace")
                for name in ("version", "cpuinfo", "cmdline")
            )
            release = re.match(r"Linux version ([0-9]+)\.([0-9]+)", version)
            # Red Hat's version numbers do not say how old a kernel's IOMMU code is.
            is_old = release is not None and (int(release[1]), int(release[2])) < (6, 6) and ".el9" not in version
            return is_old and ("GenuineIntel" not in cpu or "relax_rmrr" in cmdline)
        return False

    def _allows_unsafe_interrupts(self, module: str) -> bool:
        return Attributes(self._guard, module).text_if_present("parameters/allow_unsafe_interrupts") == "Y"

    def _lacks_remapping(self) -> bool:
        """On x86, remapping puts IR- before the names of the interrupt chips."""
        if self._remapping is None:
            interrupts = f"{self._paths.sys}/kernel/irq"
            for number in sorted(sysfs.name_set(interrupts), key=lambda name: (len(name), name)):
                chip = Attributes(self._guard, interrupts).text_if_present(f"{number}/chip_name")
                if "IR-" in chip:
                    self._remapping = True
                    break
                if chip == "IO-APIC":
                    self._remapping = False
        return self._remapping is False

    def _framebuffers(self) -> dict[str, str]:
        with unless_absent():
            claims = (self._paths.proc / "iomem").read_text(errors="replace")
            return {address: name for _, address, name in _FRAMEBUFFER.findall(claims)}
        return {}
