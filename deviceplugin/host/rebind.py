"""One repair, as a value. The writer takes its steps.

python -m deviceplugin.host.rebind ROOT PLAN
"""

import msgspec

from deviceplugin.host.writer.steps import Bind, Remove, Rescan, Step


class Binding(msgspec.Struct, frozen=True):
    """A function, the model that it must still be, and the driver that it should get."""

    address: str
    pci_id: str
    driver: str


class Plan(msgspec.Struct, frozen=True):
    """The writes of one repair: removals, then a rescan, then bindings."""

    gpu: str
    bind: tuple[Binding, ...]
    remove: tuple[str, ...] = ()
    rescan_bridge: str | None = None

    @property
    def steps(self) -> tuple[Step, ...]:
        rescan = [Rescan(self.rescan_bridge, self.gpu.rpartition(":")[0])] if self.rescan_bridge else []
        return (*map(Remove, self.remove), *rescan, *(Bind(one.address, one.pci_id, one.driver) for one in self.bind))

    def describe(self) -> str:
        return ", ".join(map(str, self.steps))
