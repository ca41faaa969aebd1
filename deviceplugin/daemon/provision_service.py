"""Brings each card to its rule: withdraw its free devices, wait for its holders, look again, and only then write.

Each pass decides afresh from the card as it is, so after a kill the next start simply goes on.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from deviceplugin.api.saved import Target, Work
from deviceplugin.api.status import Progress, SourceState, Stage
from deviceplugin.cards.observations import Provisioned
from deviceplugin.config.settings import Settings
from deviceplugin.daemon.executor import Executor
from deviceplugin.daemon.wakeup import Wakeup
from deviceplugin.host.nvml.quiet import Quiet
from deviceplugin.host.writer import programs
from deviceplugin.host.writer.steps import Surveyed
from deviceplugin.inventory.engine import Engine
from deviceplugin.logs import fields
from deviceplugin.provision import tries
from deviceplugin.provision.facts import PASSTHROUGH, NotYet, Refusal
from deviceplugin.provision.judge import Judge
from deviceplugin.provision.planner import Plan
from deviceplugin.provision.rivals import likely_rival

_log = logging.getLogger(__name__)

_LOOK_AGAIN = 2.0  # at a process that has the card open
_DRIVER_TAKES = 15.0  # from a step to the types that it brings
_SURVEY_AGAIN = 60.0
_SAVE_TAKES = 10.0
_ITS_TURN = "its turn"
_STUCK = "an earlier write, which is stuck in the kernel"


class Hooks(NamedTuple):
    """What provisioning needs of the rest of the daemon."""

    wakeup: Wakeup
    quiet: Quiet
    on_news: Callable[[], None]
    save: Callable[[], Awaitable[str | None]]  # returns why it could not
    without_nvml: Callable[[], AbstractAsyncContextManager[bool]]  # whether our helpers have let go


class ProvisionService:
    """Owns `boot.work`."""

    def __init__(self, settings: Settings, engine: Engine, executor: Executor, hooks: Hooks) -> None:
        self._settings = settings
        self._engine = engine
        self._node = engine.node
        self._executor = executor
        self._hooks = hooks
        self._judge = Judge(settings, engine)
        self._at_work: str | None = None  # the card of our turn
        self._changed_at: dict[str, float] = {}
        self._surveyed_at: dict[str, float] = {}
        self._waiting_for: dict[str, str] = {}  # that only the writer can see
        self._settled: dict[str, object] = {}
        self.due_in: float | None = None

    @property
    def source_state(self) -> SourceState:
        mode = self._node.config.provision
        if any(one.detail == _STUCK for one in self._node.progress.values()):
            return SourceState("provisioning", "reduced", f"it waits for {_STUCK}")
        return SourceState(
            "provisioning", "off" if mode == "off" else "working", "dry run" if mode == "dry-run" else ""
        )

    def consider(self) -> None:
        """Call this before the lists are worked out, so that a card which is about to change is never offered."""
        node, self.due_in, work = self._node, None, self._node.state.boot.work
        targets, earlier = dict(self._judge.targets()), node.progress
        for card in work.keys() - (targets.keys() if node.config.provision == "on" else set()) - {self._at_work}:
            if not (card in node.sightings and node.sightings[card].unread):
                del work[card]
        progress = {card: self._unless_settled(card, target) for card, target in targets.items()}
        if self._at_work and self._at_work in earlier:
            progress.setdefault(self._at_work, earlier[self._at_work])  # its rule may have gone meanwhile
        if progress != earlier:
            for card, one in progress.items():
                self._tell(card, earlier.get(card), one)
            node.advance(Provisioned(progress))

    def _unless_settled(self, card: str, target: Target) -> Progress:
        """A card's sighting is made anew whenever it, or the configuration, changes."""
        sighting = self._node.sightings[card]
        if self._settled.get(card) is sighting and not self._node.cordons_of(card):
            return Progress(Stage.AS_DECLARED)
        self._settled.pop(card, None)
        if (progress := self._consider(card, target)).stage is Stage.AS_DECLARED and card != self._at_work:
            self._settled[card] = sighting
        return progress

    def _consider(self, card: str, target: Target) -> Progress:
        node, judge = self._node, self._judge
        work, last = node.state.boot.work.get(card), node.progress.get(card)
        if last and (card == self._at_work or not node.read_since(card, self._changed_at.get(card, 0.0))):
            return last
        if why := judge.why_left_alone(card):
            node.state.boot.work.pop(card, None)
            return Progress(Stage.LEFT_ALONE, why)
        is_on = node.config.provision == "on"
        if is_on and (work is None or work.goal != target):
            carried = work if work and work.active else Work(target)
            work = node.state.boot.work[card] = Work(target, carried.active, carried.before, carried.torn_down)
        aim = tries.aim(work, target)
        if judge.needs_survey(card, aim):
            return self._await_survey(card, work if is_on else None)
        if work and work.active:
            return self._go_on(card, work, aim)
        standing = judge.standing(card, target)
        if standing.stage is Stage.REFUSED and time.monotonic() > self._surveyed_at.get(card, 0.0) + _SURVEY_AGAIN:
            judge.forget_survey(card)  # NVML may answer by now
        if work and standing.stage is Stage.AS_DECLARED:
            work.problem, work.failures, work.teardowns = "", 0, 0
        return self._begin(card, work) if work and standing.stage is Stage.DIFFERS else standing

    def _await_survey(self, card: str, work: Work | None) -> Progress:
        node, last = self._node, self._node.progress.get(card)
        self._hooks.quiet.see(node.snapshot)
        # Unless it is our own job, someone else may be running sriov-manage.
        is_quiet = work or not self._hooks.quiet.why_wait(node.config.timings.driver_quiet)
        waits = self._take_turn(card, self._survey) if is_quiet else "NVIDIA's driver to be quiet"
        if last and not (work and work.active) and last.is_problem:
            return last
        # A card that serves nothing loses nothing by this, and is not taken for idle meanwhile.
        withheld = work and (work.active or not node.sightings[card].devices)
        detail = waits or "the card to say which vGPU types it has"
        return Progress(Stage.WAITING, detail, self._node.sharing(card) if withheld else ())

    def _begin(self, card: str, work: Work) -> Progress:
        facts, now = self._judge.facts(card), time.monotonic()
        tries.note_difference(work, facts, now)
        if tries.has_rival(work):
            work.problem = work.problem or likely_rival(self._settings.paths, self._settings.driver_root, facts)
            return Progress(Stage.FAILED, f"its set-up was undone {tries.TRIES} times, probably by {work.problem}")
        if tries.has_given_up(work):
            return Progress(Stage.FAILED, f"{work.problem}. Gave up after {tries.TRIES} tries")
        if self._is_early(work):
            return Progress(Stage.FAILED, work.problem)
        tries.begin(work, facts, now)
        self._waiting_for.pop(card, None)
        self._judge.forget_survey(card)  # someone may have changed its modes
        return self._consider(card, work.goal)

    def _go_on(self, card: str, work: Work, aim: Target) -> Progress:
        judge, now, backoff = self._judge, time.monotonic(), self._node.config.timings.repair_backoff
        try:
            planned = judge.plan(card, aim)
            if planned.steps and work.batches >= tries.MAX_BATCHES:
                raise Refusal(f"it does not keep the change: {planned}")
        except Refusal as refusal:
            if isinstance(refusal, NotYet) and now < self._changed_at.get(card, 0.0) + _DRIVER_TAKES:
                self._due(1.0)
                return Progress(Stage.WAITING, f"the driver ({refusal})", self._node.sharing(card))
            tries.fail(work, str(refusal), backoff, now)
            return self._consider(card, work.goal)
        if not planned.steps:
            if work.rolling_back:
                tries.end(work, f"{work.problem}. It is back as it was", backoff, now)
            else:
                tries.succeed(work, judge.facts(card))
            return self._consider(card, work.goal)
        waits = judge.holders(card) or self._why_wait(card, work) or self._take_turn(card, self._write)
        if waits and waits != _ITS_TURN:
            return Progress(Stage.WAITING, waits, self._node.sharing(card))
        if (last := self._node.progress.get(card)) and last.stage is Stage.WAITING and card in self._waiting_for:
            return last  # until the writer has looked again
        return Progress(Stage.WORKING, f"{'rolling back: ' * work.rolling_back}{planned}", self._node.sharing(card))

    def _why_wait(self, card: str, work: Work) -> str | None:
        return self._waiting_for.get(card, _ITS_TURN) if self._is_early(work) else None

    def _is_early(self, work: Work) -> bool:
        if (wait := work.next_at - time.monotonic()) > 0:
            self._due(wait)
        return wait > 0

    def _due(self, wait: float) -> None:
        self.due_in = min(wait, self.due_in or wait)

    def _take_turn(self, card: str, turn: Callable[[str], Awaitable[None]]) -> str | None:
        """Returns what it must wait for."""
        work = self._node.state.boot.work.get(card)
        needs_driver = self._judge.facts(card).on_nvidia or (work and work.goal.use != PASSTHROUGH)
        if needs_driver and self._hooks.quiet.operator.at_work():
            return "the GPU Operator to finish setting up the driver"
        if not self._executor.free or self._at_work:
            return _ITS_TURN if self._executor.in_turn else _STUCK

        async def run() -> None:
            try:
                await turn(card)
            finally:
                self._at_work = None
                self._hooks.on_news()

        self._at_work = card
        self._executor.start(run())
        return None

    async def _survey(self, card: str) -> None:
        outcome = await self._executor.read(card)
        self._surveyed_at[card] = time.monotonic()
        if card in dict(self._judge.targets()):
            self._judge.take_survey(card, outcome.surveyed or Surveyed(nvml_problem=outcome.failure or ""))

    async def _write(self, card: str) -> None:
        work, paths = self._node.state.boot.work[card], self._settings.paths
        places = programs.roots(paths, self._settings.driver_root)
        try:
            vfio_driver = await asyncio.to_thread(programs.vfio_module, paths, places, card)
        except OSError as error:
            return self._wait(card, work, f"{error.filename} to be readable")
        if not (planned := self._still_due(card, work, vfio_driver)):
            return None
        look = await self._executor.read(card, planned.steps)
        if waits := look.in_use_by or look.failure:
            return self._wait(card, work, waits)
        was_torn_down, work.batches = work.torn_down, work.batches + 1
        work.torn_down |= any(step.tears_down for step in planned.steps)
        async with self._hooks.without_nvml() as has_let_go:
            waits = await self._saved() if has_let_go else "our NVML helper, which is stuck in the driver"
            if waits or self._still_due(card, work, vfio_driver) != planned:
                work.torn_down, work.batches = was_torn_down, work.batches - 1
                return self._wait(card, work, waits) if waits else None
            self._waiting_for.pop(card, None)
            outcome = await self._executor.take("provisioning", card, planned.steps)
        tried = planned.steps[: outcome.done + bool(outcome.failure)]
        work.torn_down = was_torn_down or any(step.tears_down for step in tried)
        if outcome.failure:
            why = f"could not {tried[-1]}: {outcome.failure}"
            tries.fail(work, why, self._node.config.timings.repair_backoff, time.monotonic())
        elif outcome.in_use_by:
            work.batches -= not outcome.done
            self._wait(card, work, outcome.in_use_by)
        return self._read_again(card)

    def _still_due(self, card: str, work: Work, vfio_driver: str) -> Plan | None:
        """After each wait: the configuration, the card and its holders may all have changed."""
        judge = self._judge
        if self._node.config.provision != "on" or dict(judge.targets()).get(card) != work.goal:
            return None
        if judge.why_left_alone(card) or judge.holders(card):
            return None
        try:
            planned = judge.plan(card, tries.aim(work, work.goal), vfio_driver)
        except Refusal:
            return None
        return planned if planned.steps else None

    async def _saved(self) -> str | None:
        try:
            problem = await asyncio.wait_for(asyncio.shield(self._hooks.save()), _SAVE_TAKES)
        except TimeoutError:
            problem = "the disk is slow"
        return problem and f"its state to be saved ({problem})"

    def _wait(self, card: str, work: Work, what: str) -> None:
        self._waiting_for[card], work.next_at = what, time.monotonic() + _LOOK_AGAIN

    def _read_again(self, card: str) -> None:
        """A VF's type changes with no event, so each is named."""
        self._changed_at[card] = time.monotonic()
        self._judge.forget_survey(card)
        self._hooks.wakeup.scan()
        for name in self._node.sightings[card].seen.functions if card in self._node.sightings else ():
            self._hooks.wakeup.scan(name)

    def _tell(self, card: str, before: Progress | None, now: Progress) -> None:
        if before == now:
            return
        is_dry_run = self._node.config.provision == "dry-run" and now.stage is Stage.DIFFERS
        message = "provisioning: dry run" if is_dry_run else f"provisioning: {now.stage}"
        _log.info(message, extra=fields(device=card, detail=now.detail))
        was_at_work = before is not None and bool(before.withholds)
        if was_at_work and not now.withholds:
            self._engine.forget_lost(card)  # what we took away is no failure
        if now.is_problem and self._node.config.provision == "on" and not (before and before.is_problem):
            self._node.history.note(card, "provisioning", f"{now.stage}: {now.detail}")
