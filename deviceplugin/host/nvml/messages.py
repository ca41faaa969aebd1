"""What the NVML helper answers."""

from typing import Literal

from msgspec import Struct

_Outcome = Literal["answered", "lost", "reset-required", "no-handle", "no-answer", "no-permission", "not-found"]


# The codes of reduced coverage that have a fix of their own.
NO_PERMISSION, MISMATCH, LEFT_ALONE, PAUSED = "no-permission", "version-mismatch", "left-alone", "paused"


class Unusable(Struct, tag=True):
    """NVML cannot be used at all. This says nothing about any GPU."""

    why: str
    code: str = ""


class Begin(Struct, tag=True):
    """Whatever goes wrong next is this GPU's doing."""

    gpu: str


class Reading(Struct, tag=True):
    """None means that the call is not supported or failed, which is no signal."""

    gpu: str
    outcome: _Outcome = "answered"
    detail: str = ""
    recovery_action: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    retirement_pending: bool | None = None
    retired_pages: int | None = None
    ecc_uncorrectable: int | None = None
    hw_slowdown: bool | None = None
    mig_on: bool | None = None
    mig_pending: bool | None = None
    mig_instances: int | None = None
    vgpu_types: dict[int, str] = {}
    began: float | None = None  # on the monotonic clock, which all processes share
    identity: dict[str, str | None] = {}  # by the fields of Identity


# As NVML numbers them.
_LICENSE_STATES = (
    "unknown",
    "uninitialized",
    "unlicensed-unrestricted",
    "unlicensed-restricted",
    "unlicensed",
    "licensed",
)


class VgpuSample(Struct):
    """Of one active vGPU. The licence and the driver's version are its guest's word."""

    instance: int
    mdev: str | None = None
    utilization: dict[str, int] = {}  # in percent, by engine
    framebuffer_used: int | None = None
    framebuffer_size: int | None = None
    license_state: int | None = None
    guest_driver: str | None = None

    @property
    def license(self) -> str:
        return dict(enumerate(_LICENSE_STATES)).get(self.license_state or 0, "unknown")

    @property
    def is_slowed(self) -> bool:
        return self.license in ("unlicensed-restricted", "unlicensed")


class Sample(Struct, tag=True):
    """What is measured of one GPU. It never decides anything."""

    gpu: str
    celsius: int | None = None
    milliwatts: int | None = None
    driver: str | None = None
    ecc: bool | None = None
    vgpus: list[VgpuSample] = []


class Listening(Struct, tag=True):
    gpus: list[str]


class XidEvent(Struct, tag=True):
    gpu: str
    xid: int
    instance: int | None


Message = Unusable | Begin | Reading | Sample | Listening | XidEvent
