"""Keeps the saved record of each change: the history's faults and holders, and the times that outlive a restart."""

import time
from collections import Counter
from collections.abc import Iterable

from deviceplugin.addresses import first_function, is_address
from deviceplugin.api import reasons
from deviceplugin.api.reasons import REASONS, Action, Nature
from deviceplugin.api.saved import State
from deviceplugin.cards.history import HELD, History
from deviceplugin.health.finding import Finding
from deviceplugin.model import Inventory, Offer
from deviceplugin.report import announcements
from deviceplugin.report.changes import changed_offers

_ABOUT_THE_CARD = (reasons.CARD_MISSING, reasons.CARD_IDLE, reasons.CARD_REPLACED)
_OF_OUR_OWN_MAKING = (
    reasons.GONE,
    reasons.UNBOUND,
    reasons.GROUP_NOT_VIABLE,
    reasons.NO_DEVICE_NODE,
    reasons.CARD_IDLE,
)


class Chronicle:
    """A subscriber. It owns `condition`, `boot.since`, `name_owners` and `last_listed` in the saved state."""

    def __init__(self, state: State, history: History) -> None:
        self._state = state
        self._history = history
        self._earlier: Inventory | None = None

    def changed(self, inventory: Inventory) -> None:
        state, earlier = self._state, self._earlier or Inventory()
        come, gone = changed_offers(inventory, earlier), changed_offers(earlier, inventory)
        cards = {offer.device.card for offer in (*come, *gone)}
        cards.update(_card(one) for one in set(inventory.notices).symmetric_difference(earlier.notices))
        if self._earlier is None:
            cards.update(state.standing)
            state.boot.since = {}
        for offer in gone:
            state.boot.since.pop(offer.device.id, None)
        state.boot.since |= {offer.device.id: (offer.healthy, offer.since) for offer in come}
        self._tell(inventory, cards)
        self._note_names(inventory, come, {offer.device.card for offer in (*come, *gone)})
        healthy = announcements.condition(inventory).healthy
        if state.condition is None or state.condition[0] != healthy:
            state.condition = healthy, time.time()
        self._earlier = inventory

    def _note_names(self, inventory: Inventory, come: list[Offer], cards: set[str]) -> None:
        state = self._state
        state.name_owners |= {one.resource: one.device for one in come if one.device.pci_id and not one.kept_name}
        for name in state.name_owners.keys() - inventory.resources.keys():
            if all(card.pci_id != state.name_owners[name].pci_id for card in state.cards.values()):
                del state.name_owners[name]
        for address in cards & state.cards.keys():
            listed = inventory.by_card.get(address, {}).values()
            if listed and state.cards[address].missing_since is None:
                state.last_listed[address] = dict(Counter(offer.resource for offer in listed))
        for address in state.last_listed.keys() - state.cards.keys():
            del state.last_listed[address]

    def _tell(self, inventory: Inventory, cards: set[str]) -> None:
        for card in sorted(cards):
            offers = inventory.by_card.get(card, {}).values()
            notices = [one for one in inventory.notices if _card(one) == card]
            found = [(one, one.subject) for one in notices if _is_fault(one)]
            found += [(one, o.device.id) for o in offers for one in o.findings if _is_fault(one)]
            if (work := self._state.boot.work.get(card)) and work.active:  # its devices come and go at our own hands
                found = [(one, key) for one, key in found if one.reason not in _OF_OUR_OWN_MAKING]
            now: dict[str, tuple[str, list[str]]] = {}
            for one, device_id in found:
                now.setdefault(f"fault {one.reason}", (f"{one.reason}: {one.message}", []))[1].append(device_id)
            for key, name, device_id in self._holders(card, offers):
                now.setdefault(key, (name, []))[1].append(device_id)
            self._history.note_standing(card, now)

    def _holders(self, card: str, offers: Iterable[Offer]) -> Iterable[tuple[str, str, str]]:
        for offer in offers:
            if (holder := offer.holder) and (holder.pod_uid or holder.pod):
                key = f"{HELD} {holder.pod_uid or holder.pod}"
                if holder.pod:
                    self._history.name_holder(card, key, holder.name)
                yield key, holder.name, offer.device.id


def _card(notice: Finding) -> str:
    return first_function(notice.subject) if is_address(notice.subject) else notice.subject


def _is_fault(found: Finding) -> bool:
    """A busy group is none, and neither is a card that has not been set up."""
    is_notice = REASONS[found.reason].nature is Nature.NOTICE
    return found.reason in _ABOUT_THE_CARD or not (is_notice or REASONS[found.reason].action is Action.NONE)
