"""What Allocate must know afresh, because it changes with no event: a VF's type, and whether a group is open."""

import asyncio
import time
from collections.abc import Iterable

from deviceplugin import reasons
from deviceplugin.health import checks, occupancy
from deviceplugin.host import use
from deviceplugin.host.attributes import Attributes, trouble_from
from deviceplugin.host.guard import Guard, Hung
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.snapshot import Snapshot
from deviceplugin.model import Device, Finding, finding

_PATIENCE = 2.0  # a refusal fails the pod, so a busy driver gets longer than in a scan
_ASK_AGAIN = 0.05


class LastLook:
    def __init__(self, paths: HostPaths) -> None:
        self._paths = paths
        self._guard = Guard()
        self._turn = asyncio.Lock()

    async def changed_type(self, vfs: Iterable[Device]) -> Finding | None:
        """The read can hang in the driver, so it is made on a thread."""
        async with self._turn:
            self._guard.forget_late_reads()
            deadline = time.monotonic() + _PATIENCE
            for vf in vfs:
                try:
                    type_id = await self._read_type(vf, deadline)
                except FileNotFoundError:
                    return checks.gone(vf.id, vf.id)
                except OSError as error:
                    return finding(reasons.UNREADABLE, vf.id, trouble_from(error, None, 0).message)
                if str(type_id) != vf.vgpu_type_id:
                    return checks.vgpu_deleted(vf.id)
        return None

    async def _read_type(self, vf: Device, deadline: float) -> int:
        files = Attributes(self._guard, f"{self._paths.pci_devices}/{vf.id}", vf.gpu)
        while True:
            try:
                return await self._guard.run(lambda: files.number("nvidia/current_vgpu_type"))
            except Hung:
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(_ASK_AGAIN)

    def open_elsewhere(self, device: Device, snapshot: Snapshot, idle: occupancy.IdleCounts) -> Finding | None:
        function, opener = snapshot.functions.get(device.id), snapshot.openers.get(device.group or "")
        if opener and use.group_opened_by(self._paths, opener.descriptor) != device.group:
            opener = None
        members = (function.address, *function.mates) if function else ()
        uses = {address: use.read_use(self._paths, address) for address in members if address in snapshot.uses}
        evidence = occupancy.evidence_of_use(function, uses, opener, idle)
        return occupancy.open_elsewhere(device.id, device.group, evidence) if evidence else None
