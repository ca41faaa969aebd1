"""Takes Xids from NVML's event set, for a pod that cannot read the kernel log."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from deviceplugin.api.status import SourceState
from deviceplugin.host.helper import HelperError
from deviceplugin.host.nvml import client
from deviceplugin.host.nvml.messages import Begin, Listening, Unusable, XidEvent
from deviceplugin.host.nvml.poller import NvmlUse

_HEARTBEAT = 5.0


class Listener:
    """Keeps one helper waiting for Xids, and leaves out a GPU that breaks it."""

    def __init__(self, state_dir: Path, on_xid: Callable[[XidEvent], None]) -> None:
        self.helper = client.nvml_helper(state_dir, "events")
        self._on_xid = on_xid
        self.source_state = SourceState("nvml-events", "idle", "not started yet")

    async def run(self, use: NvmlUse) -> None:
        """Holds the GPUs open until it is cancelled."""
        gpus = list(use.gpus)
        while True:
            library = use.library()
            problem, culprit = await self._listen(library, gpus, use) if library else (use.no_library(), None)
            self._report(f"{problem}; Xids go unseen")
            if culprit and len(gpus) > 1:
                gpus.remove(culprit)
                continue
            gpus = list(use.gpus)
            await asyncio.sleep(use.interval)

    async def _listen(self, library: Path, gpus: list[str], use: NvmlUse) -> tuple[str, str | None]:
        """Returns why it ended, and the GPU to blame if there is one."""
        current = None
        stream = client.messages(self.helper, "listen", library, gpus, use.deadline + _HEARTBEAT)
        try:
            async with contextlib.aclosing(stream):
                async for message in stream:
                    current = message.gpu if isinstance(message, Begin) else None
                    if isinstance(message, Unusable):
                        return message.why, None
                    if isinstance(message, XidEvent):
                        self._on_xid(message)
                    elif isinstance(message, Listening) and message.gpus:
                        missing = [gpu for gpu in use.gpus if gpu not in message.gpus]
                        self._report(f"no Xid events for {', '.join(missing)}" if missing else "")
        except HelperError as error:
            return f"the NVML helper {error}", current
        return "no GPU supports Xid events", None

    def _report(self, problem: str) -> None:
        self.source_state = SourceState("nvml-events", "reduced" if problem else "working", problem)
