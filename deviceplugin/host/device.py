"""What one VM can be given."""

from msgspec import Struct

from deviceplugin.addresses import first_function
from deviceplugin.api.status import Kind

COMPANION_CLASSES = {"0403": "audio", "0c03": "usb", "0c80": "ucsi"}
GPU_CLASS = "03"  # with any subclass
NVSWITCH_CLASS = "0680"


# gc=False: it can be part of no cycle, and thousands of them would lengthen each collection.
class Device(Struct, frozen=True, gc=False):
    """Something that one VM can be given: a PCI function or a vGPU."""

    id: str  # a PCI address or an mdev's UUID
    kind: Kind
    gpu: str  # the address of the physical GPU; a card's function 0 for its audio and USB functions
    default_name: str | None = None  # the resource that NVIDIA's plugin would use
    pci_id: str = ""  # four hex digits; of the physical GPU, for an mdev
    pci_class: str = ""
    parent: str | None = None  # the PCI function under an mdev
    vgpu_type: str | None = None
    vgpu_type_id: str | None = None
    mig_instance: int | None = None
    numa: int | None = None
    group: str | None = None
    bridges: tuple[str, ...] = ()  # from the root complex down

    @property
    def is_companion(self) -> bool:
        return self.pci_class in COMPANION_CLASSES

    @property
    def card(self) -> str:
        """A held mdev that this run has never seen has only its UUID to go by."""
        return self.gpu if "-" in self.gpu else first_function(self.gpu)

    @property
    def is_vgpu(self) -> bool:
        return self.kind is not Kind.PASSTHROUGH
