"""Joins the parts: takes what has been observed, advances the cards, and tells everyone who subscribes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from deviceplugin import logs
from deviceplugin.allocation.allocator import Allocator
from deviceplugin.allocation.last_look import LastLook
from deviceplugin.api.admin import Reply, Request
from deviceplugin.api.status import OVER_DRA, SourceState, Status
from deviceplugin.cards.observations import Configured, Labelled, Observation, Polled
from deviceplugin.config.names import name_warnings
from deviceplugin.config.schema import Config
from deviceplugin.config.settings import Settings
from deviceplugin.config.source import ConfigSource
from deviceplugin.daemon import commands
from deviceplugin.daemon.admin_server import AdminServer
from deviceplugin.daemon.executor import Executor
from deviceplugin.daemon.holders_service import HoldersService
from deviceplugin.daemon.nvml_service import NvmlService
from deviceplugin.daemon.repair_service import RepairService
from deviceplugin.daemon.watch_service import WatchService
from deviceplugin.health.incidents import What
from deviceplugin.host.device import Device
from deviceplugin.host.nvml.messages import Reading
from deviceplugin.inventory.engine import Engine
from deviceplugin.inventory.kubelet_lists import KubeletLists
from deviceplugin.kubelet.claims import Claims
from deviceplugin.kubelet.endpoints import Endpoints
from deviceplugin.kubelet.lock import NodeLock
from deviceplugin.model import Inventory
from deviceplugin.report.announcements import Event
from deviceplugin.report.changes import SourceLog, Transition, log_changes
from deviceplugin.report.chronicle import Chronicle
from deviceplugin.report.status import describe
from deviceplugin.report.telemetry import Telemetry
from deviceplugin.state.store import Store, make_directory
from deviceplugin.tasks import Supervisor

if TYPE_CHECKING:
    from deviceplugin.daemon.provision_service import ProvisionService
    from deviceplugin.dra.driver import Driver

_log = logging.getLogger(__name__)

_LOOK_AGAIN = 0.21  # while something is settling
_SAVE_WAIT = 5.0


class LockLost(Exception):
    """Another instance serves this node now."""


class Daemon:
    """The running plugin. Only its passes, Allocate and the operator's commands advance the cards."""

    def __init__(
        self,
        settings: Settings,
        config: ConfigSource,
        products: Mapping[str, str],
        lock: NodeLock,
        telemetry: Telemetry,
        supervisor: Supervisor,
    ) -> None:
        self._settings = settings
        self._config = config
        self._lock = lock
        self._tasks = tasks = supervisor or Supervisor()
        self._news = asyncio.Event()
        self._store = Store(settings.state_dir, settings.plugin_dir)
        state, paths = self._store.state, settings.paths
        claims = Claims(settings.plugin_dir, state.released_entries)
        self.engine = engine = Engine(state, paths.boot_id(), products, claims, config.config, settings.node_name)
        self._watch = watch = WatchService(settings, engine, telemetry, self._news.set, self._on_rebind)
        watch.file_events.watch(settings.plugin_dir, self._on_plugin_dir)
        if settings.config_file:
            watch.file_events.watch(settings.config_file.parent, self._on_config_dir, writes=True)
        self._observed: list[Observation] = []
        self._nvml = NvmlService(settings, engine, self._on_reading, watch.incidents.from_nvml, tasks)
        self._executor = Executor(settings, engine.node, telemetry, self._tell)
        self._repair = RepairService(settings, engine, telemetry, watch.wakeup.scan_everything, self._executor)
        self._provisioning: ProvisionService | None = None  # a node with no rule imports none of it
        self._dra: Driver | None = None  # likewise
        self._telemetry = telemetry
        self._holders = HoldersService(settings, engine, self._news.set)
        allocator = Allocator(engine, paths, self._publish, self._news.set, watch.wakeup.scan)
        self.endpoints = Endpoints(settings.plugin_dir, allocator, telemetry, tasks)
        self._lists = KubeletLists(self.endpoints)
        self._admin = AdminServer(settings.state_dir, self._command)
        chronicle = Chronicle(state, engine.node.history)
        self._subscribers: list[Callable[[Inventory, Sequence[Transition]], None]] = [
            lambda inventory, _: chronicle.changed(inventory),
            telemetry.changed,
        ]
        self._cluster = None
        if settings.kube_api and settings.node_name:
            from deviceplugin.report.cluster import ClusterReporter

            soon = asyncio.get_running_loop().call_soon_threadsafe
            self._cluster = ClusterReporter(
                settings, tasks, state, lambda labels: soon(self._observe, Labelled(labels))
            )
            self._subscribers.append(self._cluster.changed)
        self._source_log = SourceLog()
        self._names_checked: tuple[Config, set[str], list[str]] | None = None
        self._published: Inventory | None = None
        self._look_again: asyncio.TimerHandle | None = None
        self.last_pass = time.monotonic()

    @property
    def has_listed(self) -> bool:
        return self._published is not None

    def sources(self) -> list[SourceState]:
        cluster = self._cluster.source_state if self._cluster else SourceState("kubernetes-api", "off")
        dropped = f"{logs.dropped_lines()} lines could not be written" if logs.dropped_lines() else ""
        own = [
            self._store.source_state,
            self._admin.source_state,
            SourceState("log", "reduced" if dropped else "working", dropped),
        ]
        services = [part.source_state for part in (self._holders, self._repair, self._config)]
        services += [self._provisioning.source_state] if self._provisioning else []
        services += self._dra.source_state() if self._dra else []
        return [*self._watch.source_state(), *services, *self._nvml.source_state(), *own, cluster]

    def registrations(self) -> Mapping[str, str | None]:
        """By resource: why the kubelet is not being served, if so."""
        over_dra = (name for name in self.engine.inventory.resources if name.startswith(OVER_DRA))
        return {**self.endpoints.problems(), **dict.fromkeys(over_dra, self._dra.problem if self._dra else None)}

    def status(self) -> Status:
        problems, tasks = self.registrations(), self._tasks.statuses()
        return describe(self.engine, self._settings.node_name, problems, self.sources(), tasks)

    async def run(self) -> None:
        works = {"watch": self._watch.run, "holders": self._holders.run, "state": self._store.keep_saved}
        helpers = [self._tasks.start(name, work) for name, work in works.items()]
        try:
            await self._tasks.start("publish", self._keep_publishing, fatal=(LockLost,))
        finally:
            for helper in helpers:
                helper.cancel()

    async def close(self) -> None:
        self._nvml.kill_helpers()
        self._repair.slot.kill()
        self._admin.close()
        await self.endpoints.close()
        if self._dra:
            await self._dra.close()
        if self.has_listed:
            await self._store.save()

    async def _keep_publishing(self) -> None:
        self._news.set()
        while True:
            await self._news.wait()
            self._news.clear()
            if self._watch.last_round is not None:
                started = time.monotonic()
                await self._pass()
                self.last_pass = min(time.monotonic(), self._watch.last_round + self.engine.config.timings.interval)
                if self._news.is_set():
                    await asyncio.sleep(min(time.monotonic() - started, _LOOK_AGAIN))  # room for RPCs in a storm

    async def _pass(self) -> None:
        engine, watch = self.engine, self._watch
        if not self._lock.keep():
            raise LockLost
        self._take_config()
        engine.claims.refresh()
        (scanned, reports), others, self._observed = watch.observations(), self._observed, []
        self._publish(scanned, *reports, *others)
        await asyncio.sleep(0)  # the list goes out before the housekeeping
        if any(one.incident.what is What.XID and watch.incidents.matters(one.incident) for one in reports):
            self._nvml.poller.prompt()
        self._nvml.adjust(watch.kernel_log.readable)
        self._repair.consider()
        self._holders.ask_if_needed()
        self._plan_next_look()
        await self._tidy()

    def _take_config(self) -> None:
        self._config.refresh()
        config, before = self._config.config, self.engine.config
        if self._cluster:
            self._cluster.configured(config, self._config.problem)
        if config is not before:
            self.engine.advance(Configured(config))
            self._watch.wakeup.scan()

    def _publish(self, *observations: Observation) -> None:
        self.engine.advance(*observations)
        self._before_dra()
        self._provision()
        inventory = self.engine.evaluate()
        if inventory is not self._published:
            earlier, self._published = self._published or Inventory(), inventory
            self._lists.changed(inventory)
            transitions = log_changes(earlier, inventory)
            for subscriber in self._subscribers:
                subscriber(inventory, transitions)
        if self._dra:
            self._dra.changed(self.engine.cards)

    def _before_dra(self) -> None:
        state = self.engine.state
        if self._dra is None and (self.engine.config.dra or state.dra_cards or state.dra_claims):
            from deviceplugin.dra import driver

            hooks = driver.Hooks(self._reconsider, self._watch.wakeup.scan, self._save)
            self._dra = driver.Driver(self._settings, self.engine, self._telemetry, self._tasks, hooks)
        if self._dra:
            self._dra.before_listing()

    def _reconsider(self) -> None:
        self._publish()
        self._news.set()

    def _provision(self) -> None:
        if self._provisioning is None and (self.engine.config.cards or self.engine.state.boot.work):
            from deviceplugin.daemon import provision_service

            nvml = self._nvml
            hooks = provision_service.Hooks(self._watch.wakeup, nvml.quiet, self._news.set, self._save, nvml.kept_away)
            self._provisioning = provision_service.ProvisionService(self._settings, self.engine, self._executor, hooks)
        if self._provisioning:
            self._provisioning.consider()

    async def _save(self) -> str | None:
        await self._store.save()
        return self._store.problem

    def _tell(self, event: Event) -> None:
        if self._cluster:
            self._cluster.tell(event)

    def _plan_next_look(self) -> None:
        settling = _LOOK_AGAIN if self.engine.unsettled or self._config.settling else None
        waits = settling, *(part.due_in for part in (self._repair, self._provisioning, self._dra) if part)
        wait = min((one for one in waits if one is not None), default=None)
        loop = asyncio.get_running_loop()
        if wait is not None and not (self._look_again and self._look_again.when() <= loop.time() + wait):
            if self._look_again:
                self._look_again.cancel()
            self._look_again = loop.call_later(wait, self._look_now)

    def _look_now(self) -> None:
        self._look_again = None
        for name in self.engine.node.unsettled:
            self._watch.wakeup.scan(name)
        self._news.set()

    async def _tidy(self) -> None:
        if self._config.good_text is not None:
            self.engine.state.last_good_config = self._config.good_text
        with contextlib.suppress(OSError):  # the store says why
            if not self._settings.state_dir.is_dir():
                make_directory(self._settings.state_dir, self._settings.plugin_dir)
        self._store.save_soon()
        self.endpoints.prompt()
        await self._admin.maintain()
        await self.endpoints.retire_empty()
        self._source_log.log_changes(self.sources())
        self._log_name_warnings()

    def _log_name_warnings(self) -> None:
        engine = self.engine
        basis = engine.config, set(engine.inventory.resources), engine.contested_names
        if basis != self._names_checked:
            said = name_warnings(*self._names_checked) if self._names_checked else []
            for warning in name_warnings(*basis):
                if warning not in said:
                    _log.warning("%s", warning, extra=logs.fields(source="config"))
            self._names_checked = basis

    def _on_config_dir(self) -> None:
        self._config.refresh()
        if self._config.settling or self._config.config is not self.engine.config:
            self._news.set()

    def _on_plugin_dir(self) -> None:
        self.endpoints.prompt()
        if self.engine.claims.refresh():
            self._news.set()

    def _on_rebind(self, address: str) -> None:
        self._nvml.quiet.rebound(address)

    def _on_reading(self, reading: Reading) -> None:
        self._observe(Polled(reading))

    def _observe(self, observation: Observation) -> None:
        self._observed.append(observation)
        self._news.set()

    def _is_open(self, device: Device) -> object:
        node = self.engine.node
        return LastLook(self._settings.paths).open_elsewhere(device, node.snapshot, node.state.boot.idle_counts)

    async def _command(self, request: Request) -> Reply:
        engine = self.engine
        if request.command == "status":
            return Reply(True, status=self.status())
        try:
            if request.command == "history":
                return Reply(True, history=commands.history(engine, request.id))
            message = commands.carry_out(engine, request, self._is_open)
        except commands.CommandError as error:
            return Reply(False, str(error))
        self._publish()
        self._nvml.adjust(self._watch.kernel_log.readable)
        self._news.set()
        if request.command == "nvml-pause" and not await self._nvml.released():
            return Reply(False, "paused, but a helper is stuck in the driver and still has it open")
        saved, _ = await asyncio.wait([asyncio.create_task(self._store.save())], timeout=_SAVE_WAIT)
        problem = self._store.problem if saved else "the disk is slow to save it"
        return Reply(problem is None, f"{message}; but {problem}" if problem else message)
