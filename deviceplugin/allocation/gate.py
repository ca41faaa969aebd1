"""The last checks before a device is given out, by Allocate or by DRA's Prepare."""

from collections.abc import Callable, Sequence

from deviceplugin.allocation.last_look import LastLook
from deviceplugin.allocation.nodes import NodeFinder, NotReady
from deviceplugin.api.reasons import Severity
from deviceplugin.api.status import Kind
from deviceplugin.cards.node import Node
from deviceplugin.health.finding import Finding
from deviceplugin.host.device import Device
from deviceplugin.host.paths import HostPaths


def why_refused(name: str, findings: Sequence[Finding]) -> str:
    why = "; ".join(found.for_tenants for found in findings)
    return f"{name} is Unhealthy ({why}). {findings[0].remedy}"


class Gate:
    """Each check looks at the host afresh. It raises NotReady, and has the device read again, or raises OSError."""

    def __init__(self, node: Node, paths: HostPaths, reread: Callable[[str], None]) -> None:
        self._node = node
        self._reread = reread
        self._last_look = LastLook(paths)
        self.finder = NodeFinder(paths)

    async def check_types(self, devices: Sequence[Device]) -> None:
        vfs = [device for device in devices if device.kind is Kind.SRIOV]
        if vfs and (found := await self._last_look.changed_type(vfs)):
            self._reread(found.subject)
            raise NotReady(found)

    def check_closed(self, device: Device) -> None:
        node = self._node
        found = self._last_look.open_elsewhere(device, node.snapshot, node.state.boot.idle_counts)
        if found and node.config.severity.of(found.reason, found.severity) is Severity.UNHEALTHY:
            self._reread(device.id)
            raise NotReady(found)

    def nodes_for(self, devices: Sequence[Device]) -> list[str]:
        try:
            return self.finder.nodes_for(devices, self._node.config.vfio_nodes, self._node.snapshot.egm)
        except NotReady as problem:
            self._reread(problem.finding.subject)
            raise
