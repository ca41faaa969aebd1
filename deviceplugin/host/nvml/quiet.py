"""When to stay away from NVML. Any user of it makes `sriov-manage` fail, which rebinds each GPU in turn."""

import time
from collections.abc import Callable
from pathlib import Path

from deviceplugin.host.nvml.operator import OperatorWatch
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.snapshot import NVIDIA_DRIVER, Snapshot

_VF_STUB = "pci-pf-stub"  # a card is on it while its VFs are enabled


class Quiet:
    """Knows when NVIDIA's driver was last disturbed."""

    def __init__(self, paths: HostPaths, driver_root: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self.operator = OperatorWatch(paths, driver_root)
        self._clock = clock
        self._snapshot: Snapshot | None = None
        self._bound: dict[str, tuple[int, str | None]] = {}
        self._disturbed_at = float("-inf")

    def rebound(self, address: str) -> None:
        """For a bind or unbind event: the GPU can be back on its driver before a scan looks."""
        if address in self._bound:
            self._disturbed_at = self._clock()

    def see(self, snapshot: Snapshot) -> None:
        if snapshot is self._snapshot:
            return
        functions = snapshot.functions.values()
        bound: dict[str, tuple[int, str | None]] = {
            one.address: (one.inode, one.driver) for one in functions if one.driver in (NVIDIA_DRIVER, _VF_STUB)
        }
        if bound != self._bound and (self._snapshot is not None or _vfs_may_be_coming(snapshot)):
            self._disturbed_at = self._clock()
        self._snapshot, self._bound = snapshot, bound

    def why_wait(self, quiet_for: float) -> str | None:
        until = self.operator.at_work()
        if until is None and self._clock() - self._disturbed_at < quiet_for:
            until = f"no GPU has joined or left NVIDIA's driver for {quiet_for:g} s"
        return until and f"NVML is left alone until {until}"


def _vfs_may_be_coming(snapshot: Snapshot) -> bool:
    """At a start there is no earlier scan to compare with."""
    with_vfs = {function.physfn for function in snapshot.functions.values()}
    return any(
        gpu.driver == _VF_STUB or (gpu.driver == NVIDIA_DRIVER and gpu.sriov_capable and gpu.address not in with_vfs)
        for gpu in snapshot.gpus
    )
