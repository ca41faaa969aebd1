"""Which cards are served over DRA.

The kubelet's two ledgers know nothing of each other. So a card leaves one side only when it is free there, and joins
the other only once that has been saved.
"""

import asyncio
from collections.abc import Callable

from deviceplugin.api.saved import State
from deviceplugin.cards.card import Card, Cards
from deviceplugin.cards.devices import as_passthrough
from deviceplugin.cards.observations import Feedback, Noted, Sides

DRA, DEVICE_PLUGIN = "DRA", "the device plugin"


class SideKeeper:
    """Owns `dra_cards` in the saved state."""

    def __init__(self, state: State, feedback: Feedback) -> None:
        self.saved = frozenset(state.dra_cards)
        self._state = state
        self._feedback = feedback
        self._saving: asyncio.Task[None] | None = None
        self._basis: object = None
        self._wishes: list[tuple[tuple[str, ...], bool]] = []

    def move(self, cards: Cards, promise_on: Callable[[Card], str | None]) -> Sides:
        """Moves what is free, and says what must wait."""
        state, waiting = self._state, dict[str, str]()
        claimed = {device.card for claim in state.dra_claims.values() for device in claim.devices}
        held = (cards.verdicts.get(key) for key, holder in cards.holders.by_device.items() if holder.listed_as is None)
        claimed |= {verdict.device.card for verdict in held if verdict}
        # A claim shows a card's side even when the record of it has been lost.
        wanted = (state.dra_cards & cards.by_address.keys()) | claimed
        for group, to_dra in self._wished(cards):
            if movers := [card for card in group if (card in wanted) != to_dra]:
                own = [cards.by_address[card] for card in group]
                if to_dra:
                    holders = (holder for card in own for holder in card.holders.by_device.values())
                    is_free = not cards.holders.unknown and all(holder.listed_as is None for holder in holders)
                else:
                    is_free = claimed.isdisjoint(group) and not any(card.over_dra and promise_on(card) for card in own)
                if not is_free:
                    waiting |= dict.fromkeys(group, DRA if to_dra else DEVICE_PLUGIN)
                    continue
                wanted = wanted.union(movers) if to_dra else wanted.difference(movers)
                side = f"served over {DRA if to_dra else DEVICE_PLUGIN} from now on"
                self._feedback.tell(*(Noted(card, "side", side) for card in movers))
        state.dra_cards = wanted
        if wanted != self.saved and (self._saving is None or self._saving.done()):
            self._saving = asyncio.create_task(self._save(frozenset(wanted)))
        return Sides(self.saved | wanted, dict.fromkeys(self.saved - wanted, DEVICE_PLUGIN) | waiting)

    async def _save(self, cards: frozenset[str]) -> None:
        if await self._feedback.save() is None:
            self.saved = cards
            self._feedback.tell()

    def _wished(self, cards: Cards) -> list[tuple[tuple[str, ...], bool]]:
        """The cards of one IOMMU group go together. Those whose side cannot be told stay put."""
        if (basis := (cards.pools, [card.found for card in cards.by_address.values()])) != self._basis:
            self._basis, wishes = basis, {}
            by_type = any(selector.vgpu_type for selector in cards.config.dra)
            for address, card in cards.by_address.items():
                own = (device for device in card.devices.values() if not device.is_companion)
                wish = card.found.card and cards.pools.wants_dra([as_passthrough(card.found.card, {}), *own])
                # A selector by vGPU type says nothing of a card whose vGPUs are yet to be made.
                wishes[address] = None if wish is False and by_type and not card.devices else wish
            together = {group: {wishes.get(card) for card in group} for group in map(cards.sharing, wishes)}
            self._wishes = [
                (group, True in said) for group, said in together.items() if True in said or None not in said
            ]
        return self._wishes
