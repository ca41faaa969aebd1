"""One look at the node: the daemon's word if one answers, or else the daemon's own code, run once."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from deviceplugin.api import admin
from deviceplugin.api.status import SourceState, Status
from deviceplugin.cards.incident_queue import IncidentQueue
from deviceplugin.cards.observations import Provisioned
from deviceplugin.config.schema import Config
from deviceplugin.config.settings import Settings
from deviceplugin.config.source import ConfigSource
from deviceplugin.host import pci_ids
from deviceplugin.host.kmsg import KernelLog
from deviceplugin.host.nvml import client
from deviceplugin.host.nvml.messages import LEFT_ALONE, Reading
from deviceplugin.host.nvml.poller import NvmlUse
from deviceplugin.host.nvml.quiet import OperatorWatch, Quiet
from deviceplugin.host.scanner import Scanner
from deviceplugin.host.snapshot import Snapshot
from deviceplugin.host.writer.client import give, writer
from deviceplugin.host.writer.steps import Surveyed
from deviceplugin.inventory.engine import Engine
from deviceplugin.kubelet.claims import Claims
from deviceplugin.provision.judge import Judge
from deviceplugin.provision.orders import order_for
from deviceplugin.report.status import describe
from deviceplugin.state.store import peek
from deviceplugin.text import code_of

_LOOK_AGAIN = 0.25
_MAX_LOOKS = 60  # longer than any doubt lasts


class Survey(NamedTuple):
    """All that doctor's checks go by."""

    settings: Settings
    snapshot: Snapshot
    status: Status
    from_daemon: bool

    def source(self, name: str) -> SourceState:
        return next((source for source in self.status.sources if source.source == name), SourceState(name, "off"))


def survey(settings: Settings, use_nvml: bool) -> Survey:
    """Raises OSError if the host's buses cannot be listed."""
    try:
        status = admin.ask(settings.state_dir, admin.Request("status")).status
    except admin.NoDaemon:
        status = None
    if status:
        return Survey(settings, asyncio.run(Scanner(settings.paths).scan()), status, True)
    return asyncio.run(_without_daemon(settings, use_nvml))


async def look_once(settings: Settings, config: Config, scanner: Scanner) -> Engine:
    """The daemon's view, from the saved state and one look. Nothing is saved."""
    state = peek(settings.state_dir)
    products: Mapping[str, str] = pci_ids.find(settings.paths.root, settings.pci_ids)[1]
    claims = Claims(settings.plugin_dir, state.released_entries)
    claims.refresh()
    engine = Engine(state, settings.paths.boot_id(), products, claims, config, settings.node_name)
    for _ in range(_MAX_LOOKS):
        engine.see(await scanner.scan())
        if not engine.snapshot.in_doubt:
            break
        await asyncio.sleep(_LOOK_AGAIN)
    return engine


def _read_kernel_log(engine: Engine, settings: Settings) -> SourceState:
    incidents = IncidentQueue(engine.node, lambda: None)
    log = KernelLog(settings.paths, incidents.from_log)
    log.maintain()
    incidents.take_subjects()
    engine.advance(*incidents.take_ready(log.readable, lambda _: set(), {}))
    return log.source_state


async def surveyed_judge(settings: Settings, engine: Engine) -> Judge:
    """One that has asked each card with a rule for vGPUs what it can give."""
    judge, slot = Judge(settings, engine), writer(settings.state_dir, "survey.lock")
    for card, target in judge.targets():
        if judge.needs_survey(card, target) and not judge.why_left_alone(card):
            order = order_for(settings, engine.node, card, (), only_read=True)
            if OperatorWatch(settings.paths, settings.driver_root).at_work() or any(
                one.active for one in engine.state.boot.work.values()
            ):
                order = replace(order, library=None)  # any user of NVML makes sriov-manage fail
            outcome = await give(slot, order, engine.config.timings.nvml_deadline, lambda _: None)
            judge.take_survey(card, outcome.surveyed or Surveyed(nvml_problem=outcome.failure or ""))
    return judge


async def _without_daemon(settings: Settings, use_nvml: bool) -> Survey:
    source, scanner = ConfigSource(settings, peek(settings.state_dir).last_good_config), Scanner(settings.paths)
    engine = await look_once(settings, source.config, scanner)
    log = _read_kernel_log(engine, settings)
    nvml = await _poll_nvml(engine, settings, source.config) if use_nvml else SourceState("nvml", "off")
    judge = await surveyed_judge(settings, engine)
    engine.advance(Provisioned({card: judge.standing(card, target) for card, target in judge.targets()}))
    engine.evaluate()
    status = describe(engine, settings.node_name, {}, [scanner.source_state, source.source_state, log, nvml])
    return Survey(settings, engine.snapshot, status, False)


async def _poll_nvml(engine: Engine, settings: Settings, config: Config) -> SourceState:
    use = NvmlUse(engine.gpus_for_nvml(), settings.paths.root, settings.driver_root, 0, config.timings.nvml_deadline)
    if config.nvml == "off" or engine.state.nvml_paused:
        return SourceState("nvml", "off", "it is paused or turned off")
    if not use.gpus:
        return SourceState("nvml", "idle")
    library = use.library()
    if library is None:
        return SourceState("nvml", "reduced", use.no_library())
    if why := Quiet(settings.paths, settings.driver_root).why_wait(0):
        return SourceState("nvml", "reduced", why, LEFT_ALONE)
    slot = client.nvml_helper(settings.state_dir, "poll")
    readings: list[Reading] = []
    problem = await client.poll(slot, library, use.gpus, use.deadline, readings.append)
    if any(reading.outcome == "no-handle" for reading in readings):  # that counts the second time
        problem = await client.poll(slot, library, use.gpus, use.deadline, readings.append)
    for reading in readings:
        engine.take_reading(reading)
    return SourceState("nvml", "reduced" if problem else "working", str(problem or ""), code_of(problem))
