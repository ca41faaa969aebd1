"""What the daemon counts. This base counts nothing, so a daemon without HTTP imports no metrics."""

from collections.abc import Iterable

from deviceplugin.kubelet.contract import Meter
from deviceplugin.model import Inventory
from deviceplugin.report.changes import Transition


class Telemetry(Meter):
    """A subscriber to each change of the inventory, and to the daemon's own doings."""

    def scanned(self, full: bool, seconds: float) -> None:
        pass

    def changed(self, inventory: Inventory, transitions: Iterable[Transition]) -> None:
        pass

    def repaired(self, outcome: str) -> None:
        pass

    def stepped(self, writer: str, step: str, outcome: str) -> None:
        pass
