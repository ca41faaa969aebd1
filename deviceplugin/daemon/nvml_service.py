"""Starts and stops the users of NVML as GPUs, configuration and the kernel log come and go."""

import asyncio
import logging
from collections.abc import Callable, Coroutine

from deviceplugin.config.settings import Settings
from deviceplugin.host.nvml.listener import Listener
from deviceplugin.host.nvml.messages import Reading, XidEvent
from deviceplugin.host.nvml.poller import NvmlUse, Poller
from deviceplugin.host.nvml.quiet import Quiet
from deviceplugin.inventory.engine import Engine
from deviceplugin.model import Coverage

_log = logging.getLogger(__name__)

_RELEASE_WAIT = 5.0
_RETRY = 5.0


class _Job:
    """A task that is restarted when its input changes, and absent while there are no GPUs for it."""

    def __init__(self, run: Callable[[NvmlUse], Coroutine[None, None, None]]) -> None:
        self._run = run
        self._task: asyncio.Task[None] | None = None
        self.use: NvmlUse | None = None

    def follow(self, use: NvmlUse) -> None:
        wanted = use if use.gpus else None
        if wanted != self.use:
            if self.use and self._task:
                self._task.cancel()
            if wanted:
                self._task = asyncio.create_task(self._after(self._task, wanted))
            self.use = wanted

    async def _after(self, earlier: asyncio.Task[None] | None, use: NvmlUse) -> None:
        if earlier:
            await asyncio.wait([earlier])
        while True:
            try:
                await self._run(use)
            except Exception:
                _log.exception("the NVML task failed; starting it again")
                await asyncio.sleep(_RETRY)


class NvmlService:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        on_reading: Callable[[Reading], None],
        on_xid: Callable[[XidEvent], None],
    ) -> None:
        self._settings = settings
        self._engine = engine
        self.poller = Poller(settings.state_dir, on_reading)
        self._listener = Listener(settings.state_dir, on_xid)
        self._polling, self._listening = _Job(self.poller.run), _Job(self._listener.run)
        self._log_readable = False
        self.quiet = Quiet(settings.driver_root)
        self._why_wait: str | None = None

    def follow(self, log_readable: bool) -> None:
        engine, settings, timings = self._engine, self._settings, self._engine.config.timings
        self._log_readable = log_readable
        gpus = () if self._why_off() else engine.gpus_for_nvml()
        self.quiet.follow(engine.snapshot)
        self._why_wait = self.quiet.why_wait(timings.driver_quiet) if gpus else None
        gpus = () if self._why_wait else gpus
        use = NvmlUse(gpus, settings.paths.root, settings.driver_root, timings.nvml_poll, timings.nvml_deadline)
        self._polling.follow(use)
        # Listening holds a GPU open, so only those with vGPUs to protect are held.
        listen = gpus and not log_readable and engine.config.nvml == "on"
        hosts = {offer.device.gpu for offer in engine.inventory.offers.values() if offer.healthy} if listen else ()
        self._listening.follow(use._replace(gpus=tuple(gpu for gpu in gpus if gpu in hosts)))

    async def released(self) -> bool:
        """Waits for the helpers to end. False if one is stuck."""
        for _ in range(int(_RELEASE_WAIT / 0.02)):
            if not (self.poller.slot.busy or self._listener.slot.busy):
                return True
            await asyncio.sleep(0.02)
        return False

    def kill_helpers(self) -> None:
        self.poller.slot.kill()
        self._listener.slot.kill()

    def coverage(self) -> list[Coverage]:
        if why := self._why_off():
            return [Coverage("nvml", "off", why), Coverage("nvml-events", "off", why)]
        polls = self.poller.coverage if self._polling.use else Coverage("nvml", "idle", "no GPU is on NVIDIA's driver")
        if self._why_wait:
            polls = Coverage("nvml", "reduced", self._why_wait)
        if self._listening.use:
            return [polls, self._listener.coverage]
        if self._engine.config.nvml == "poll-only":
            return [polls, Coverage("nvml-events", "off", "turned off")]
        if self._why_wait and not self._log_readable:
            return [polls, Coverage("nvml-events", "reduced", f"{self._why_wait}; Xids go unseen")]
        why = "Xids come from the kernel log" if self._log_readable else "there is no Healthy vGPU to protect"
        return [polls, Coverage("nvml-events", "idle", why)]

    def _why_off(self) -> str | None:
        if self._engine.state.nvml_paused:
            return "paused; run deviceplugin nvml resume"
        return "turned off" if self._engine.config.nvml == "off" else None
