"""Carries out repairs: one GPU at a time, in a helper process, three tries each."""

import asyncio
import logging
import time
from collections.abc import Callable

import msgspec

from deviceplugin.addresses import first_function
from deviceplugin.config.settings import Settings
from deviceplugin.health.repair_plans import Forbidden, plan_for, remember_offered
from deviceplugin.host.child import ChildError, ChildSlot
from deviceplugin.host.rebind import Plan
from deviceplugin.inventory.engine import Engine
from deviceplugin.logs import fields
from deviceplugin.model import Coverage
from deviceplugin.report.telemetry import Telemetry
from deviceplugin.state.format import RepairTries

_log = logging.getLogger(__name__)

_TRIES = 3
_BACKOFF_GROWTH = 3
# Lets udev, or an operator who is binding by hand, go first.
_HEAD_START = 1.0


class RepairService:
    """Owns the saved record of what was offered, and of the tries at repairing it."""

    def __init__(self, settings: Settings, engine: Engine, telemetry: Telemetry, on_done: Callable[[], None]) -> None:
        self._root = settings.paths.root
        self._node = engine.node
        self._telemetry = telemetry
        self._on_done = on_done
        self.slot = ChildSlot("deviceplugin.host.rebind", settings.state_dir / "repair.lock")
        self._task: asyncio.Task[None] | None = None
        self._said: dict[str, str] = {}
        self._needed_since: dict[str, float] = {}
        self._blocked = False
        self.due_in: float | None = None

    @property
    def coverage(self) -> Coverage:
        mode = self._node.config.repair
        if mode != "off" and (self._blocked or (self.slot.busy and not self._running)):
            return Coverage("repair", "reduced", "a repair is stuck in the kernel; no other starts until it ends")
        return Coverage("repair", "off" if mode == "off" else "working", "dry run" if mode == "dry-run" else "")

    @property
    def _running(self) -> bool:
        return self._task is not None and not self._task.done()

    def follow(self) -> None:
        self.consider()

    def consider(self) -> None:
        node, boot = self._node, self._node.state.boot
        remember_offered(boot, node.snapshot, node.passed_through())
        self.due_in = None
        self._blocked = self._blocked and self.slot.locked_elsewhere()
        if node.config.repair == "off" or self._running:
            return
        for gpu in sorted({first_function(address) for address in boot.offered}):
            if (plan := self._plan(gpu)) and not self._running:
                self._schedule(plan, boot.repairs.setdefault(gpu, RepairTries()))

    def _plan(self, gpu: str) -> Plan | None:
        node = self._node
        function = node.snapshot.functions.get(gpu)
        try:
            plan = plan_for(gpu, node.state.boot, node.snapshot, node.holders.may_hold)
            if plan and (gpu in node.state.cordons or ((card := node.assess().get(gpu)) and gpu in card.cordons)):
                raise Forbidden("it is cordoned")
            if plan and function and node.excludes(function):
                raise Forbidden("it is excluded")
        except Forbidden as why:
            self._say(gpu, f"not repairing: {why}")
            return None
        if plan is None:
            self._said.pop(gpu, None)
            self._needed_since.pop(gpu, None)
            if function and function.driver and function.vitals.silent_since is None:
                node.state.boot.repairs.pop(gpu, None)
        return plan

    def _schedule(self, plan: Plan, tries: RepairTries) -> None:
        now = time.monotonic()
        wait = max(self._needed_since.setdefault(plan.gpu, now) + _HEAD_START, tries.next_at) - now
        if self._node.config.repair == "dry-run":
            if self._say(plan.gpu, f"dry run: would {plan.describe()}"):
                self._telemetry.repaired("dry-run")
        elif tries.count >= _TRIES:
            self._say(plan.gpu, f"gave up repairing after {_TRIES} tries; deviceplugin clear allows more")
        elif wait > 0:
            self.due_in = min(wait, self.due_in or wait)
        elif not self.slot.busy:
            self._task = asyncio.create_task(self._try(plan, tries))

    async def _try(self, plan: Plan, tries: RepairTries) -> None:
        timings, about = self._node.config.timings, fields(device=plan.gpu, attempt=tries.count + 1)
        self._blocked = self.slot.locked_elsewhere()
        if self._blocked:
            return
        tries.count += 1
        tries.removed |= bool(plan.remove)
        _log.warning("repairing: %s", plan.describe(), extra=about)
        failure = None
        try:
            arguments = [str(self._root), msgspec.json.encode(plan).decode()]
            async for line in self.slot.lines(arguments, timings.repair_deadline):
                step = line.decode(errors="replace").strip()
                if step.startswith("failed: "):
                    failure = step.removeprefix("failed: ")
                else:
                    _log.info("repair: %s", step, extra=about)
        except ChildError as error:
            failure = f"the helper {error}"
        if failure:
            _log.error("repair failed: %s", failure, extra=about)
        else:
            _log.info("repair succeeded", extra=about)
        self._node.history.note(
            plan.gpu, "repair", f"{plan.describe()}: {f'failed: {failure}' if failure else 'succeeded'}"
        )
        self._telemetry.repaired("failed" if failure else "succeeded")
        tries.next_at = time.monotonic() + timings.repair_backoff * _BACKOFF_GROWTH ** (tries.count - 1)
        self._needed_since.pop(plan.gpu, None)  # so that a scan comes before any next try
        self._on_done()

    def _say(self, gpu: str, message: str) -> bool:
        news = self._said.get(gpu) != message
        if news:
            self._said[gpu] = message
            _log.warning("%s", message, extra=fields(device=gpu))
        return news
