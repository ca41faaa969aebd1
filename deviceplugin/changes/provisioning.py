"""Brings each card to its rule under `cards`.

Each pass decides afresh from the card as it is, so after a kill the next start simply goes on.
"""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence

from deviceplugin.api.saved import State, Target, Work
from deviceplugin.api.status import Progress, Stage
from deviceplugin.cards.card import Cards
from deviceplugin.cards.devices import Discovered
from deviceplugin.cards.observations import Feedback, Noted
from deviceplugin.changes import tries
from deviceplugin.changes.facts import PASSTHROUGH, NotYet, Refusal
from deviceplugin.changes.planner import Planner
from deviceplugin.changes.runner import ITS_TURN, LOOK_AGAIN, STUCK, TRIES, Runner
from deviceplugin.changes.tries import likely_rival
from deviceplugin.config.pools import Pools
from deviceplugin.config.settings import Settings
from deviceplugin.host.nvml.quiet import Quiet
from deviceplugin.host.writer import programs
from deviceplugin.host.writer.client import Outcome
from deviceplugin.host.writer.steps import Step
from deviceplugin.logs import fields

_log = logging.getLogger(__name__)

_DRIVER_TAKES = 15.0  # from a step to the types that it brings
_SURVEY_AGAIN = 60.0


class Provisioning:
    """Owns `boot.work`."""

    def __init__(self, settings: Settings, state: State, runner: Runner, feedback: Feedback, quiet: Quiet) -> None:
        self._settings = settings
        self._work = state.boot.work
        self._runner = runner
        self._feedback = feedback
        self._quiet = quiet
        self._planner = Planner(settings, feedback.cards)
        self._progress: dict[str, Progress] = {}
        self._changed_at: dict[str, float] = {}
        self._surveyed_at: dict[str, float] = {}
        self._waiting_for: dict[str, str] = {}  # that only the runner's last look can see
        self._settled: dict[str, tuple[Discovered, Pools]] = {}

    @property
    def _cards(self) -> Cards:
        return self._planner.cards

    def allow_more(self, card: str) -> bool:
        """Returns whether any tries had been used."""
        if (work := self._work.get(card)) and not work.active:
            del self._work[card]
        return bool(work and (work.problem or work.undone))

    def consider(self, cards: Cards, writing: Container[str]) -> Mapping[str, Progress]:
        """Where each card with a rule stands. The next list goes by it, so a card about to change is not offered."""
        self._planner.cards, earlier, at_work = cards, self._progress, self._runner.at_work
        targets = self._planner.targets()
        for card in self._work.keys() - (targets.keys() if cards.config.provision == "on" else set()) - {at_work}:
            if not (card in cards.by_address and cards.by_address[card].found.unread):
                del self._work[card]
        progress = {}
        for card, target in targets.items():
            if card in writing and self._runner.is_stuck:
                progress[card] = Progress(Stage.WAITING, STUCK, cards.sharing(card))
            elif card in earlier and (card == at_work or card in writing):
                progress[card] = earlier[card]
            else:
                progress[card] = self._unless_settled(card, target)
        if at_work and at_work in earlier:
            progress.setdefault(at_work, earlier[at_work])  # its rule may have gone meanwhile
        for card, now in progress.items():
            if now != earlier.get(card):
                self._tell(card, earlier.get(card), now)
        self._progress = progress
        return progress

    def _unless_settled(self, address: str, target: Target) -> Progress:
        card = self._cards.by_address[address]
        if self._settled.get(address) == (card.found, self._cards.pools) and not card.cordons:
            return Progress(Stage.AS_DECLARED)
        self._settled.pop(address, None)
        if (progress := self._consider(address, target)).stage is Stage.AS_DECLARED:
            self._settled[address] = card.found, self._cards.pools
        return progress

    def _consider(self, card: str, target: Target) -> Progress:
        planner, work = self._planner, self._work.get(card)
        if why := planner.why_left_alone(card):
            self._work.pop(card, None)
            return Progress(Stage.LEFT_ALONE, why)
        is_on = self._cards.config.provision == "on"
        if is_on and (work is None or work.goal != target):
            carried = work if work and work.active else Work(target)
            work = self._work[card] = Work(target, carried.active, carried.before, carried.torn_down)
        aim = tries.aim(work, target)
        if planner.needs_survey(card, aim):
            return self._await_survey(card, work if is_on else None)
        if work and work.active:
            return self._go_on(card, work, aim)
        standing = planner.standing(card, target)
        if standing.stage is Stage.REFUSED and time.monotonic() > self._surveyed_at.get(card, 0.0) + _SURVEY_AGAIN:
            planner.forget_survey(card)  # NVML may answer by now
        if work and standing.stage is Stage.AS_DECLARED:
            work.problem, work.failures, work.teardowns = "", 0, 0
        return self._begin(card, work) if work and standing.stage is Stage.DIFFERS else standing

    def _await_survey(self, card: str, work: Work | None) -> Progress:
        last = self._progress.get(card)
        self._quiet.see(self._cards.snapshot)
        # Unless it is our own job, someone else may be running sriov-manage.
        is_quiet = work or not self._quiet.why_wait(self._cards.config.timings.driver_quiet)
        waits = self._take_turn(card, self._survey) if is_quiet else "NVIDIA's driver to be quiet"
        if last and not (work and work.active) and last.is_problem:
            return last
        # A card that serves nothing loses nothing by this, and is not taken for idle meanwhile.
        withheld = work and (work.active or not self._cards.by_address[card].devices)
        detail = waits or "the card to say which vGPU types it has"
        return Progress(Stage.WAITING, detail, self._cards.sharing(card) if withheld else ())

    def _begin(self, card: str, work: Work) -> Progress:
        facts, now = self._planner.facts(card), time.monotonic()
        tries.note_difference(work, facts, now)
        if tries.has_rival(work):
            work.problem = work.problem or likely_rival(self._settings.paths, self._settings.driver_root, facts)
            return Progress(Stage.FAILED, f"its set-up was undone {TRIES} times, probably by {work.problem}")
        if tries.has_given_up(work):
            return Progress(Stage.FAILED, f"{work.problem}. Gave up after {TRIES} tries")
        if self._is_early(work):
            return Progress(Stage.FAILED, work.problem)
        tries.begin(work, facts, now)
        self._waiting_for.pop(card, None)
        self._planner.forget_survey(card)  # someone may have changed its modes
        return self._consider(card, work.goal)

    def _go_on(self, card: str, work: Work, aim: Target) -> Progress:
        planner, now, first_wait = self._planner, time.monotonic(), self._cards.config.timings.repair_backoff
        try:
            planned = planner.plan(card, aim)
            if planned.steps and work.batches >= tries.MAX_BATCHES:
                raise Refusal(f"it does not keep the change: {planned}")
        except Refusal as refusal:
            if isinstance(refusal, NotYet) and now < self._changed_at.get(card, 0.0) + _DRIVER_TAKES:
                self._feedback.look_again_in(1.0)
                return Progress(Stage.WAITING, f"the driver ({refusal})", self._cards.sharing(card))
            tries.fail(work, str(refusal), first_wait, now)
            return self._consider(card, work.goal)
        if not planned.steps:
            if work.rolling_back:
                tries.end(work, f"{work.problem}. It is back as it was", first_wait, now)
            else:
                tries.succeed(work, planner.facts(card))
            return self._consider(card, work.goal)
        waits = self._cards.who_holds(card)
        waits = waits or (
            self._waiting_for.get(card, ITS_TURN) if self._is_early(work) else self._take_turn(card, self._write)
        )
        if waits and waits != ITS_TURN:
            return Progress(Stage.WAITING, waits, self._cards.sharing(card))
        if (last := self._progress.get(card)) and last.stage is Stage.WAITING and card in self._waiting_for:
            return last  # until the writer has looked again
        return Progress(Stage.WORKING, f"{'rolling back: ' * work.rolling_back}{planned}", self._cards.sharing(card))

    def _is_early(self, work: Work) -> bool:
        if (wait := work.next_at - time.monotonic()) > 0:
            self._feedback.look_again_in(wait)
        return wait > 0

    def _take_turn(self, card: str, turn: Callable[[str], Awaitable[None]]) -> str | None:
        """Returns what it must wait for."""
        work = self._work.get(card)
        needs_driver = self._planner.facts(card).on_nvidia or (work and work.goal.use != PASSTHROUGH)
        if needs_driver and self._quiet.operator.at_work():
            return "the GPU Operator to finish setting up the driver"
        return self._runner.start(card, lambda: turn(card))

    async def _survey(self, card: str) -> None:
        outcome = await self._runner.survey(card)
        self._surveyed_at[card] = time.monotonic()
        if card in self._planner.targets():
            self._feedback.tell(self._planner.take_survey(card, outcome))

    async def _write(self, card: str) -> None:
        work, paths = self._work[card], self._settings.paths
        places, (was_torn_down, batches) = (
            programs.roots(paths, self._settings.driver_root),
            (work.torn_down, work.batches),
        )

        def note(steps: Sequence[Step]) -> None:
            work.torn_down, work.batches = (
                was_torn_down or any(step.tears_down for step in steps),
                batches + bool(steps),
            )

        try:
            vfio_driver = await asyncio.to_thread(programs.vfio_module, paths, places, card)
        except OSError as error:
            tried, outcome = list[Step](), Outcome(in_use_by=f"{error.filename} to be readable")
        else:
            due = functools.partial(self._still_due, card, work, vfio_driver)
            steps, outcome = await self._runner.change("provisioning", card, due, note)
            tried = list(steps)
        note(tried)
        self._waiting_for.pop(card, None)
        if tried:
            self._changed_at[card] = time.monotonic()
            self._planner.forget_survey(card)
        if outcome.failure:
            why = f"could not {tried[-1]}: {outcome.failure}"
            tries.fail(work, why, self._cards.config.timings.repair_backoff, time.monotonic())
        elif outcome.in_use_by:
            self._waiting_for[card], work.next_at = outcome.in_use_by, time.monotonic() + LOOK_AGAIN

    def _still_due(self, card: str, work: Work, vfio_driver: str, cards: Cards) -> Sequence[Step]:
        planner = self._planner
        planner.cards = cards
        if cards.config.provision != "on" or planner.targets().get(card) != work.goal or planner.why_left_alone(card):
            return ()
        try:
            return planner.plan(card, tries.aim(work, work.goal), vfio_driver).steps
        except Refusal:
            return ()

    def _tell(self, card: str, before: Progress | None, now: Progress) -> None:
        is_dry_run = self._cards.config.provision == "dry-run" and now.stage is Stage.DIFFERS
        message = "provisioning: dry run" if is_dry_run else f"provisioning: {now.stage}"
        _log.info(message, extra=fields(device=card, detail=now.detail))
        if now.is_problem and self._cards.config.provision == "on" and not (before and before.is_problem):
            self._feedback.tell(Noted(card, "provisioning", f"{now.stage}: {now.detail}"))
