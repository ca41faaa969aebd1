"""Carries out repairs: one GPU at a time, in a helper process, three tries each."""

import logging
import time
from collections.abc import Callable

from deviceplugin.addresses import first_function
from deviceplugin.api.saved import RepairTries
from deviceplugin.api.status import SourceState
from deviceplugin.config.settings import Settings
from deviceplugin.daemon.executor import Executor
from deviceplugin.health.repair_plans import Forbidden, is_broken, plan_for, remember_offered
from deviceplugin.host.rebind import Plan
from deviceplugin.inventory.engine import Engine
from deviceplugin.logs import fields
from deviceplugin.report.telemetry import Telemetry

_log = logging.getLogger(__name__)

_TRIES = 3
_BACKOFF_GROWTH = 3
# Lets udev, or an operator who is binding by hand, go first.
_HEAD_START = 1.0
_LOOK_AGAIN = 2.0


class RepairService:
    """Owns the saved record of what was offered, and of the tries at repairing it."""

    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        telemetry: Telemetry,
        on_done: Callable[[], None],
        executor: Executor | None = None,
    ) -> None:
        self._node = engine.node
        self._telemetry = telemetry
        self._on_done = on_done
        self._executor = executor or Executor(settings, engine.node, telemetry)
        self.slot = self._executor.slot
        self._said: dict[str, str] = {}
        self._needed_since: dict[str, float] = {}
        self._blocked = False
        self.due_in: float | None = None

    @property
    def source_state(self) -> SourceState:
        mode = self._node.config.repair
        if mode != "off" and (self._blocked or (self.slot.busy and not self._running)):
            return SourceState("repair", "reduced", "a repair is stuck in the kernel; no other starts until it ends")
        return SourceState("repair", "off" if mode == "off" else "working", "dry run" if mode == "dry-run" else "")

    @property
    def _running(self) -> bool:
        return self._executor.in_turn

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
            plan = plan_for(
                gpu, node.state.boot, node.snapshot, node.holders.may_hold, is_broken(gpu, node.state.boot, node.config)
            )
            if plan and (gpu in node.state.cordons or ((card := node.assess().get(gpu)) and gpu in card.cordons)):
                raise Forbidden("it is cordoned")
            if plan and any(gpu in progress.withholds for progress in node.progress.values()):
                raise Forbidden("it is being provisioned")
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
        elif self._executor.free:
            self._executor.start(self._try(plan, tries))
        else:
            self._blocked = not self.slot.busy

    async def _try(self, plan: Plan, tries: RepairTries) -> None:
        if user := (await self._executor.read(plan.gpu, plan.steps)).in_use_by:
            self._say(plan.gpu, f"not repairing: waiting for {user}")
            tries.next_at = time.monotonic() + _LOOK_AGAIN
        elif self._plan(plan.gpu) == plan:  # the look took a moment
            await self._repair(plan, tries)
        self._needed_since.pop(plan.gpu, None)  # so that a scan comes before any next try
        self._on_done()

    async def _repair(self, plan: Plan, tries: RepairTries) -> None:
        about = fields(device=plan.gpu, attempt=tries.count + 1)
        tries.count += 1
        tries.removed |= bool(plan.remove)
        _log.warning("repairing: %s", plan.describe(), extra=about)
        outcome = await self._executor.take("repair", plan.gpu, plan.steps)
        if failure := outcome.failure or (outcome.in_use_by and f"it must wait for {outcome.in_use_by}"):
            _log.error("repair failed: %s", failure, extra=about)
        else:
            _log.info("repair succeeded", extra=about)
        self._telemetry.repaired("failed" if failure else "succeeded")
        backoff = self._node.config.timings.repair_backoff * _BACKOFF_GROWTH ** (tries.count - 1)
        tries.next_at = time.monotonic() + backoff

    def _say(self, gpu: str, message: str) -> bool:
        news = self._said.get(gpu) != message
        if news:
            self._said[gpu] = message
            _log.warning("%s", message, extra=fields(device=gpu))
        return news
