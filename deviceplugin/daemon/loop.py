"""The pass: observations go in, and the cards come out to everyone who subscribes.

DRA and changes to the host have a say before anything is published. They are shown the new cards, and what they want
changed goes in as one more observation. A pass never waits, so Allocate can run one.
"""

import asyncio
from collections.abc import Callable, Sequence

from deviceplugin.cards.card import Cards
from deviceplugin.cards.observations import Observation
from deviceplugin.cards.tracker import Tracker
from deviceplugin.config.pools import Pools
from deviceplugin.daemon.watch_service import WatchService
from deviceplugin.holders.pod_resources import PodResources
from deviceplugin.state.store import Store
from deviceplugin.tasks import Alarm, Prompt, within

_LOOK_AGAIN = 0.21  # while something is settling
_SAVE_TAKES = 10.0
_MAX_ROUNDS = 8  # of wishes; two or three settle anything

Adviser = Callable[[Cards], Sequence[Observation]]


class Loop:
    """It is the `Feedback` that subscribers are given."""

    def __init__(self, tracker: Tracker, store: Store, watch: WatchService, pods: PodResources, news: Prompt) -> None:
        self.cards = Cards(tracker.config, Pools(tracker.config, None))
        self.has_listed = False
        self.advisers: list[Adviser] = []
        self.subscribers: list[Callable[[Cards | None, Cards], None]] = []  # of each change, with the cards before it
        self._tracker = tracker
        self._store = store
        self._watch = watch
        self._pods = pods
        self._news = news
        self._observed: list[Observation] = []
        self._alarm = Alarm(self._look_now)

    def tell(self, *observations: Observation) -> None:
        self._observed += observations
        self._news.set()

    def refresh(self, *first: Observation) -> Cards:
        observations, self._observed = [*first, *self._observed], []
        for _ in range(_MAX_ROUNDS):
            self._tracker.advance(*observations)
            cards = self._tracker.assess()
            # One at a time, so that each is shown what the one before it has wished.
            if not (observations := list(next(filter(None, (adviser(cards) for adviser in self.advisers)), ()))):
                break
        else:
            self.tell(*observations)
        if cards is not self.cards:
            earlier, self.cards, self.has_listed = self.cards if self.has_listed else None, cards, True
            for subscriber in self.subscribers:
                subscriber(earlier, cards)
            self._tracker.published(cards)
            self._store.save_soon()
            if self._tracker.is_settling or self._tracker.to_read_again:
                self.look_again_in(_LOOK_AGAIN)
        return cards

    def look_again_in(self, seconds: float) -> None:
        self._alarm.ring_in(seconds)

    def _look_now(self) -> None:
        for name in (doubtful := self._tracker.to_read_again):
            self.reread(name)
        if doubtful:
            self.look_again_in(_LOOK_AGAIN)
        self._news.set()

    def reread(self, device: str | None = None) -> None:
        self._watch.wakeup.scan(device)

    def was_read_since(self, card: str, moment: float) -> bool:
        return self._tracker.read_at.get(card, moment) >= moment

    async def ask_kubelet(self) -> None:
        await self._pods.ask(self._tracker.config.timings.kubelet_warm_up)

    async def save(self) -> str | None:
        try:
            await within(asyncio.shield(self._store.save()), _SAVE_TAKES)
        except TimeoutError:
            return "the disk is slow to save it"
        return self._store.problem
