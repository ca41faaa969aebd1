"""Whether NVIDIA's GPU Operator is still setting the driver up, which any user of NVML can make fail."""

import time
from pathlib import Path

from deviceplugin.files import exists, unless_absent
from deviceplugin.host import sysfs
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.processes import Processes
from deviceplugin.text import cause

# The first two follow the enabling of VFs. The last is for a node whose GPUs serve containers.
_READY = {"vgpu-manager-ready", "host-vgpu-manager-ready", "driver-ready"}
# Its driver's pod runs one script for life. That installs and loads the driver, mounts its root, rests for a
# while, and enables the VFs. The workers before and under it end when their part is done.
_DRIVER_POD = "nvidia-driver"
_WORKERS = {"driver-manager", "nvidia-installe", "sriov-manage"}
_ENABLING_TAKES = 120.0  # from the installation until sriov-manage has begun


def validations(driver_root: Path) -> Path | None:
    """The Operator's directory: beside its own driver root, or under the node's root."""
    places = (driver_root.parent / "validations", driver_root / "run/nvidia/validations")
    return next((place for place in places if exists(place)), None)


class OperatorWatch:
    """A ready file shows that the work is over, but its absence shows nothing. A passthrough or mixed node never
    gets one, and from v26.3 the validator waits for VFs that may be ours to enable."""

    def __init__(self, paths: HostPaths, driver_root: Path) -> None:
        self._driver_root = driver_root
        self._processes = Processes(paths.proc)

    def at_work(self) -> str | None:
        """What there is to wait for, as a clause that follows "until"."""
        try:
            directory = validations(self._driver_root)
            if directory is None or _READY & sysfs.name_set(directory):
                return None
            doing = self._doing(directory.parent / "driver")
        except OSError as error:
            return f"{error.filename} can be read ({cause(error)})"
        return doing and f"the GPU Operator has set the driver up ({doing})"

    def _doing(self, its_root: Path) -> str | None:
        running = set(self._processes.commands().values())
        if workers := sorted(running & _WORKERS):
            return f"{workers[0]} is running"
        with unless_absent():
            is_new = abs(time.time() - (its_root / "usr/bin/nvidia-smi").lstat().st_ctime) < _ENABLING_TAKES
            return "it has just installed it" if is_new else None
        return "its driver's pod is starting" if _DRIVER_POD in running else None
