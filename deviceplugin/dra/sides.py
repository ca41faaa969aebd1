"""Which cards are served over DRA. The two ledgers know nothing of each other, so only a free card moves."""

import time
from collections.abc import Mapping, Set

from deviceplugin.cards.devices import as_passthrough
from deviceplugin.cards.node import Node
from deviceplugin.inventory.engine import Engine

DRA, DEVICE_PLUGIN = "DRA", "the device plugin"
# A claim that was allocated just before its device left the slice can still be prepared for this long.
_GRACE = 5.0


class Sides:
    """Owns `dra_cards` in the saved state."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._node = engine.node
        self._basis: object = None
        self._pools = engine.node.pools
        self._wishes: list[tuple[tuple[str, ...], bool]] = []
        self._free_since: dict[tuple[str, ...], float] = {}
        self.due_in: float | None = None

    def move(self, in_slices: Set[str] | None) -> Mapping[str, str]:
        """Moves what is free. Returns the cards that must wait, each with where it is going.

        `in_slices` are the cards that the scheduler can still give out, or None if that is not known.
        """
        state, waiting, now = self._node.state, dict[str, str](), time.monotonic()
        free_since, self._free_since, self.due_in = self._free_since, {}, None
        for cards, to_dra in self._wished():
            movers = [card for card in cards if (card in state.dra_cards) != to_dra]
            has_left = to_dra or (in_slices is not None and in_slices.isdisjoint(cards))
            if movers and has_left and self._is_free(cards, to_dra):
                self._free_since[cards] = since = free_since.get(cards, now)
                if to_dra or now >= since + _GRACE:
                    self._put(movers, to_dra)
                    continue
                self.due_in = min(since + _GRACE - now, self.due_in or _GRACE)
            waiting |= dict.fromkeys(cards if movers else (), DRA if to_dra else DEVICE_PLUGIN)
        state.dra_cards &= {*state.cards, *self._node.sightings, *self._claimed()}
        return waiting

    def _put(self, cards: list[str], to_dra: bool) -> None:
        state = self._node.state
        state.dra_cards = state.dra_cards.union(cards) if to_dra else state.dra_cards.difference(cards)
        for card in cards:
            self._node.history.note(card, "side", f"served over {DRA if to_dra else DEVICE_PLUGIN} from now on")

    def _is_free(self, cards: tuple[str, ...], to_dra: bool) -> bool:
        """Of the side that it leaves."""
        held = self._engine.holders_on(cards).values()
        if to_dra:
            return self._engine.claims.has_source and all(holder.source == "dra" for holder in held)
        return not any(holder.source == "dra" for holder in held) and self._claimed().isdisjoint(cards)

    def _claimed(self) -> set[str]:
        return {device.card for claim in self._node.state.dra_claims.values() for device in claim.devices}

    def _wished(self) -> list[tuple[tuple[str, ...], bool]]:
        """The cards of one IOMMU group go together. Those whose side cannot be told stay put."""
        node = self._node
        if (basis := dict(node.sightings)) != self._basis or node.pools is not self._pools:
            self._basis, self._pools, wishes = basis, node.pools, {}
            for address, sighting in node.sightings.items():
                whole = [as_passthrough(sighting.card, {})] if sighting.card else []
                own = (one for one in sighting.devices.values() if not one.is_companion)
                wish = node.pools.wants_dra([*whole, *own]) if whole else None
                # A selector by vGPU type says nothing of a card whose vGPUs are yet to be made.
                by_type = not sighting.devices and any(selector.vgpu_type for selector in node.config.dra)
                wishes[address] = None if wish is False and by_type else wish
            together = {cards: {wishes.get(card) for card in cards} for cards in _grouped(node)}
            self._wishes = [
                (cards, True in said) for cards, said in together.items() if True in said or None not in said
            ]
        return self._wishes


def _grouped(node: Node) -> set[tuple[str, ...]]:
    members: dict[str, set[str]] = {}
    for function in node.snapshot.functions.values():
        if function.group:
            members.setdefault(function.group, set()).add(function.card)
    joined = {card: {card} for card in node.sightings}
    for cards in members.values():
        if len(cards) > 1:
            whole = set().union(*(joined.get(card, ()) for card in cards))
            joined |= dict.fromkeys(whole, whole)
    return {tuple(sorted(cards)) for cards in joined.values()}
