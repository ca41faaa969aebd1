"""What VFIO needs of the node as a whole. Each fault needs positive evidence: a file that is absent proves none."""

import re

from deviceplugin.files import exists, unless_absent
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
        return Platform(not backends and exists(f"{modules}/vfio"), unsafe, self._framebuffers())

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
