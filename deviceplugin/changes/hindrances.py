"""What keeps provisioning from a card that could be changed: the GPU Operator, a rival's work, or a lack of rights."""

import math
import os
import time

from deviceplugin.api.saved import Target
from deviceplugin.cards.card import Cards
from deviceplugin.changes.facts import PASSTHROUGH, Facts, TooFewVfs
from deviceplugin.config.settings import Settings
from deviceplugin.files import stamp
from deviceplugin.host.nvml.quiet import OperatorWatch
from deviceplugin.host.processes import sees_the_node
from deviceplugin.host.snapshot import NVIDIA_DRIVER
from deviceplugin.host.sysfs import is_vfio_driver

_DEPLOYS_THE_DRIVER = "nvidia.com/gpu.deploy.vgpu-manager"
_OPERATOR_COMES_WITHIN = 600.0  # its label stays where its driver is turned off


class Hindrances:
    """Each answer is a phrase that follows "waits for", but for `why_never`."""

    def __init__(self, settings: Settings, operator: OperatorWatch) -> None:
        self._paths = settings.paths
        self._driver_root = settings.driver_root
        self._operator = operator
        self._started = time.monotonic()
        self._vfs: dict[str, tuple[object, float]] = {}  # by card: as last seen, and since when

    def coming_unbind(self, cards: Cards) -> str | None:
        """The Operator's driver pod unbinds every GPU as it starts. At boot, our pod may be there first."""
        is_expected = (cards.pools.labels or {}).get(_DEPLOYS_THE_DRIVER) == "true"
        is_early = time.monotonic() < self._started + _OPERATOR_COMES_WITHIN
        no_driver = is_expected and is_early and stamp(self._paths.pci_drivers / NVIDIA_DRIVER) is None
        return "the GPU Operator, which is about to unbind it" if self._operator.will_unbind(no_driver) else None

    def operator_at_work(self) -> str | None:
        return "the GPU Operator to finish setting up the driver" if self._operator.at_work() else None

    def vfs_on_the_move(self, card: Facts, quiet_for: float, outcome: object) -> str | None:
        """At first sight there is nothing to compare with, and only too few of them are a sign."""
        now, seen = time.monotonic(), _vfs_of(card)
        earlier, since = self._vfs.get(card.gpu.address, (None if isinstance(outcome, TooFewVfs) else seen, -math.inf))
        self._vfs[card.gpu.address] = seen, (since := now if seen and seen != earlier else since)
        return "its VFs, which someone else is enabling" if now < since + quiet_for else None

    def own_vfs(self, card: Facts) -> None:
        """Whatever has happened to them was our doing."""
        self._vfs[card.gpu.address] = _vfs_of(card), -math.inf

    def driver_load(self) -> str:
        """Differs after NVIDIA's module was loaded again, or the Operator's driver pod has restarted."""
        module = stamp(self._paths.pci_drivers / NVIDIA_DRIVER)
        try:
            installed = (self._driver_root / "usr/bin/nvidia-smi").lstat().st_ctime_ns
        except OSError:
            installed = 0
        return f"{module and module[0]} {installed}"

    def why_never(self, card: Facts, goal: Target) -> str | None:
        """Why this pod could not finish the change, however long it waited."""
        if not os.access(self._paths.sys / "bus/pci/drivers_probe", os.W_OK):
            return "it cannot write to sysfs"
        only_vfio = goal.use == PASSTHROUGH and all(not f.driver or is_vfio_driver(f.driver) for f in card.physical)
        return None if only_vfio or sees_the_node(self._paths.proc) else "it lacks hostPID, to see who uses the card"


def _vfs_of(card: Facts) -> object:
    return [(vf.address, vf.driver) for vf in card.vfs]
