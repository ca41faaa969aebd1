"""The loop: wait for a reason, read the host, compute the inventory, tell everyone."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from deviceplugin.allocation.allocator import Allocator
from deviceplugin.config.cautions import cautions
from deviceplugin.config.settings import Settings
from deviceplugin.config.source import ConfigSource
from deviceplugin.daemon import commands
from deviceplugin.daemon.holders_service import HoldersService
from deviceplugin.daemon.incident_queue import IncidentQueue
from deviceplugin.daemon.nvml_service import NvmlService
from deviceplugin.daemon.repair_service import RepairService
from deviceplugin.daemon.wakeup import Due, Wakeup
from deviceplugin.host.file_events import FileEvents
from deviceplugin.host.kmsg import KernelLog
from deviceplugin.host.nvml.messages import Reading
from deviceplugin.host.scanner import Scanner
from deviceplugin.host.uevents import Uevent, Uevents
from deviceplugin.inventory.engine import Engine
from deviceplugin.kubelet.claims import Claims
from deviceplugin.kubelet.endpoints import Endpoints
from deviceplugin.kubelet.lock import NodeLock
from deviceplugin.logs import fields
from deviceplugin.model import Coverage, Inventory
from deviceplugin.report import status
from deviceplugin.report.admin import AdminServer, Reply, Request
from deviceplugin.report.changes import CoverageLog, log_changes
from deviceplugin.report.telemetry import Telemetry
from deviceplugin.state.store import Store, make_directory

if TYPE_CHECKING:
    from deviceplugin.report.cluster import ClusterReporter

_log = logging.getLogger(__name__)

_LOOK_AGAIN = 0.21  # while something is settling
_MIN_REST = 0.005  # between passes, so that an event storm leaves room for RPCs
_PASS_RETRY = 1.0
_SAVE_WAIT = 5.0


class LockLost(Exception):
    pass


class Daemon:
    def __init__(
        self,
        settings: Settings,
        config: ConfigSource,
        products: Mapping[str, str],
        lock: NodeLock,
        telemetry: Telemetry,
    ) -> None:
        self._settings = settings
        self._config = config
        self._lock = lock
        self._telemetry = telemetry
        self._wakeup = wakeup = Wakeup()
        self._store = Store(settings.state_dir, settings.plugin_dir)
        state, paths = self._store.state, settings.paths
        claims = Claims(settings.plugin_dir, state.released_entries)
        self.engine = engine = Engine(state, paths.boot_id(), products, claims, config.config, settings.node_name)
        self._scanner = Scanner(paths)
        self._incidents = IncidentQueue(engine, wakeup.scan)
        self._uevents = Uevents(self._on_uevent)
        self._kernel_log = KernelLog(paths.kmsg, self._incidents.from_log)
        self._file_events = self._watch_files()
        self._nvml = NvmlService(settings, engine, self._on_reading, self._incidents.from_nvml)
        self._repair = RepairService(settings, engine, telemetry, wakeup.scan_everything)
        self._holders = HoldersService(settings, engine, wakeup.reconsider)
        allocator = Allocator(engine, paths, self._publish, wakeup.scan, wakeup.scan)
        self.endpoints = Endpoints(settings.plugin_dir, allocator, telemetry)
        self._admin = AdminServer(settings.state_dir, self._command)
        self._cluster = _cluster_reporter(settings)
        self._coverage_log = CoverageLog()
        self._published: Inventory | None = None
        self.last_pass = time.monotonic()

    @property
    def has_listed(self) -> bool:
        return self._published is not None

    def sources(self) -> list[Coverage]:
        parts = (
            self._uevents,
            self._file_events,
            self._kernel_log,
            self._holders,
            self._repair,
            self._config,
        )
        cluster = self._cluster.coverage if self._cluster else Coverage("kubernetes-api", "off")
        own = [self._store.coverage, self._admin.coverage, cluster]
        return [*(part.coverage for part in parts), *self._nvml.coverage(), *own]

    async def run(self) -> None:
        helpers = [asyncio.create_task(self._holders.run()), asyncio.create_task(self._store.keep_saved())]
        try:
            while True:
                due = await self._wakeup.next(self.engine.config.timings.interval, self._look_again_in())
                started = time.monotonic()
                try:
                    await self._pass(due)
                except LockLost:
                    raise
                except Exception:
                    _log.exception("a check failed; the last list stands")
                    await asyncio.sleep(_PASS_RETRY)
                    continue
                self.last_pass = time.monotonic()
                if not due.full:
                    await asyncio.sleep(min(max(self.last_pass - started, _MIN_REST), _LOOK_AGAIN))
        finally:
            for helper in helpers:
                helper.cancel()

    async def close(self) -> None:
        self._nvml.kill_helpers()
        self._repair.slot.kill()
        self._admin.close()
        await self.endpoints.close()
        if self.has_listed:
            await self._store.save()

    def _look_again_in(self) -> float | None:
        return _LOOK_AGAIN if self.engine.unsettled or self._config.settling else self._repair.due_in

    async def _pass(self, due: Due) -> None:
        engine = self.engine
        if not self._lock.keep():
            raise LockLost
        if due.full:
            # Before the scan, so that no change falls between it and its events.
            self._uevents.maintain()
            self._kernel_log.maintain()
        if due.scan:
            self._file_events.maintain()
        self._config.refresh()
        reconfigured, engine.config = engine.config is not self._config.config, self._config.config
        if reconfigured or not self.has_listed:
            for caution in cautions(engine.config):
                _log.warning("%s", caution, extra=fields(source="config"))
        if due.scan or reconfigured:
            started = time.perf_counter()
            named = due.named | self._incidents.subjects
            engine.see(await self._scanner.scan(due.full, named, engine.config.vfio_nodes == "cdev"))
            self._telemetry.scanned(due.full, time.perf_counter() - started)
            if self._incidents.apply(self._kernel_log.readable):
                self._nvml.poller.prompt()
        engine.claims.refresh()
        self._publish()
        await asyncio.sleep(0)  # the list goes out before the housekeeping
        self._nvml.follow(self._kernel_log.readable)
        self._repair.follow()
        self._holders.follow()
        await self._tidy()

    async def _tidy(self) -> None:
        if self._config.good_text is not None:
            self.engine.state.last_good_config = self._config.good_text
        if not self._settings.state_dir.is_dir():
            with contextlib.suppress(OSError):  # the store says why
                make_directory(self._settings.state_dir, self._settings.plugin_dir)
        await self._admin.maintain()
        self.endpoints.prompt()
        await self.endpoints.retire_empty()
        self._store.save_soon()
        self._coverage_log.follow(self.sources())

    def _publish(self) -> None:
        inventory = self.engine.evaluate()
        if inventory is self._published:
            return
        earlier, self._published = self._published or Inventory(), inventory
        resources = inventory.resources.items()
        self.endpoints.publish(
            {name: {key: (o.healthy, o.device.numa) for key, o in offers.items()} for name, offers in resources},
            {name: {o.device.default_name or name for o in offers.values()} for name, offers in resources},
        )
        transitions = log_changes(earlier, inventory)
        self._telemetry.changed(inventory, transitions)
        if self._cluster:
            self._cluster.changed(inventory, transitions)

    def _watch_files(self) -> FileEvents:
        paths, settings, events = self._settings.paths, self._settings, FileEvents()
        # inotify is silent on real sysfs, where uevents do this job, but it fires on a fake tree.
        for directory in (
            paths.dev,
            paths.vfio,
            paths.pci_devices,
            paths.mdev_devices,
            settings.plugin_dir.parent,
        ):
            events.watch(directory, self._wakeup.scan)
        events.watch(settings.plugin_dir, self._on_plugin_dir)
        if paths.kmsg.is_file():
            events.watch(paths.kmsg, self._kernel_log.drain, writes=True)
        if settings.config_file:
            events.watch(settings.config_file.parent, self._on_config_dir, writes=True)
        return events

    def _on_config_dir(self) -> None:
        self._config.refresh()
        if self._config.settling or self._config.config is not self.engine.config:
            self._wakeup.reconsider()

    def _on_plugin_dir(self) -> None:
        self.endpoints.prompt()
        if self.engine.claims.refresh():
            self._wakeup.reconsider()

    def _on_uevent(self, event: Uevent | None) -> None:
        if event is None:
            self._wakeup.scan_everything()
        else:
            self._incidents.from_uevent(event)
            if event.action in ("bind", "unbind"):
                self._nvml.quiet.rebound(event.device)
            self._wakeup.scan(event.device)

    def _on_reading(self, reading: Reading) -> None:
        self.engine.take_reading(reading)
        self._wakeup.reconsider()

    async def _command(self, request: Request) -> Reply:
        engine = self.engine
        if request.command == "status":
            return Reply(
                True,
                status=status.describe(engine, self._settings.node_name, self.endpoints.problems(), self.sources()),
            )
        try:
            message = commands.carry_out(engine, request)
        except commands.CommandError as error:
            return Reply(False, str(error))
        self._publish()
        self._nvml.follow(self._kernel_log.readable)
        self._wakeup.reconsider()
        if request.command == "nvml-pause" and not await self._nvml.released():
            return Reply(False, "paused, but a helper is stuck in the driver and still has it open")
        saved, _ = await asyncio.wait([asyncio.create_task(self._store.save())], timeout=_SAVE_WAIT)
        problem = self._store.problem if saved else "the disk is slow to save it"
        return Reply(problem is None, f"{message}; but {problem}" if problem else message)


def _cluster_reporter(settings: Settings) -> "ClusterReporter | None":
    if not (settings.kube_api and settings.node_name):
        return None
    from deviceplugin.report.cluster import ClusterReporter

    return ClusterReporter(settings.node_name)
