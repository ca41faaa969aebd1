"""What provisioning does with the writer when a card has its turn: survey it, look for its users, or write."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from deviceplugin.api.saved import Work
from deviceplugin.cards.card import Cards
from deviceplugin.cards.observations import Feedback
from deviceplugin.changes.planner import Planner
from deviceplugin.changes.plans import Plan
from deviceplugin.changes.runner import LOOK_AGAIN, Runner
from deviceplugin.changes.way_back import remember
from deviceplugin.config.settings import Settings
from deviceplugin.host.writer import programs
from deviceplugin.host.writer.steps import Step


class Turns:
    """`survey` and `write` return what the turn must wait for. `due` and `on_failure` are provisioning's."""

    def __init__(
        self,
        settings: Settings,
        planner: Planner,
        runner: Runner,
        feedback: Feedback,
        due: Callable[[str, Work, str, Cards], Plan],
        on_failure: Callable[[str, str, bool], None],
    ) -> None:
        self.in_use: dict[str, str | None] = {}  # by card: what the writer found at its last look
        self.last_at: dict[str, float] = {}
        self.surveyed_at: dict[str, float] = {}
        self.wrote_at: dict[str, float] = {}
        self._settings = settings
        self._planner = planner
        self._runner = runner
        self._feedback = feedback
        self._due = due
        self._on_failure = on_failure

    def survey(self, card: str) -> str | None:
        return self._start(card, lambda: self._survey(card))

    def look(self, card: str, planned: Plan) -> None:
        """Unless the card was found free, or was looked at a moment ago."""

        async def turn() -> None:
            self.in_use[card] = await self._runner.look(card, planned.steps, planned.confined)

        if self.in_use.get(card, "") is not None:
            wait = self.last_at.get(card, 0.0) + LOOK_AGAIN - time.monotonic() if card in self.in_use else 0
            self._feedback.look_again_in(wait) if wait > 0 else self._start(card, turn)

    def write(self, card: str, work: Work) -> str | None:
        return self._start(card, lambda: self._write(card, work))

    def _start(self, card: str, turn: Callable[[], Awaitable[None]]) -> str | None:
        if not (waits := self._runner.start(card, turn)):
            self.last_at[card] = time.monotonic()
        return waits

    async def _survey(self, card: str) -> None:
        outcome = await self._runner.survey(card)
        self.surveyed_at[card] = time.monotonic()
        if (there := self._planner.cards.by_address.get(card)) and there.found.card:
            self._feedback.tell(self._planner.take_survey(card, outcome))

    async def _write(self, card: str, work: Work) -> None:
        paths, earlier = self._settings.paths, (work.torn_down, work.batches, work.confined)
        if not work.is_committed:
            await self._survey(card)  # for the way back
        try:
            places = programs.roots(paths, self._settings.driver_root)
            vfio_driver = await asyncio.to_thread(programs.vfio_module, paths, places, card)
        except OSError as error:
            self.in_use[card] = f"{error.filename} to be readable"
            return
        confined = self._due(card, work, vfio_driver, self._feedback.refresh()).confined

        def due(cards: Cards) -> Sequence[Step]:
            planned = self._due(card, work, vfio_driver, cards)
            return planned.steps if planned.confined == confined else ()

        def intend(steps: Sequence[Step]) -> None:
            if not work.rolling_back:
                remember(work, self._planner.facts(card))
            note(steps)

        def note(steps: Sequence[Step]) -> None:
            work.torn_down, work.batches, work.confined = earlier
            if steps:
                work.torn_down |= any(step.tears_down for step in steps)
                work.batches, work.confined = work.batches + 1, confined

        tried, outcome = await self._runner.change("provisioning", card, due, intend, confined)
        note(tried)
        self.in_use.pop(card, None)
        if tried:
            self.wrote_at[card] = time.monotonic()
            self._planner.forget_survey(card)
        if outcome.failure:
            self._on_failure(card, f"could not {tried[-1]}: {outcome.failure}", True)
        elif outcome.in_use_by:
            self.in_use[card] = outcome.in_use_by
