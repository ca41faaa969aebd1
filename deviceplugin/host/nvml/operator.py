"""Whether NVIDIA's GPU Operator is still setting the driver up, which any user of NVML can make fail."""

from pathlib import Path

from deviceplugin.files import exists
from deviceplugin.host import sysfs
from deviceplugin.text import cause

# The first two follow the enabling of VFs. The last is for a node whose GPUs serve containers.
_READY = {"vgpu-manager-ready", "host-vgpu-manager-ready", "driver-ready"}


def validations(driver_root: Path) -> Path | None:
    """The Operator's directory: beside its own driver root, or under the node's root."""
    places = (driver_root.parent / "validations", driver_root / "run/nvidia/validations")
    return next((place for place in places if exists(place)), None)


def still_setting_up(driver_root: Path) -> str | None:
    try:
        directory = validations(driver_root)
        if directory is None or _READY & sysfs.name_set(directory):
            return None
    except OSError as error:
        return f"{error.filename} can be read ({cause(error)})"
    return f"the GPU Operator has written vgpu-manager-ready in {directory}"
