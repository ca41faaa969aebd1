"""How many devices of each resource are in each state. Status, the metrics and the fleet's view all count by this."""

from collections import Counter

from deviceplugin.api import reasons
from deviceplugin.api.status import CardUse, DeviceState
from deviceplugin.inventory.engine import Engine
from deviceplugin.model import Offer


def state_of(offer: Offer, holders_unknown: bool) -> DeviceState:
    if offer.failures:
        is_gone = any(found.reason == reasons.GONE for found in offer.failures)
        return DeviceState.MISSING if is_gone else DeviceState.SICK
    if offer.holder:
        return DeviceState.HELD
    if not offer.healthy:
        return DeviceState.CORDONED if offer.planned else DeviceState.HELD
    return DeviceState.UNSURE if holders_unknown else DeviceState.FREE


def tally(engine: Engine) -> dict[str, dict[str, int]]:
    """A missing card's devices still count after they have left the kubelet's list."""
    inventory, unknown = engine.inventory, engine.claims.sourceless
    counts = {
        name: Counter(state_of(offer, unknown) for offer in offers.values())
        for name, offers in inventory.resources.items()
    }
    for address, card in engine.cards.items():
        if card.use is CardUse.MISSING and not card.excluded:
            still_listed = Counter(offer.resource for offer in inventory.by_card.get(address, {}).values())
            state = DeviceState.CORDONED if address in card.cordons else DeviceState.MISSING
            for name, count in (Counter(engine.state.last_listed.get(address)) - still_listed).items():
                counts.setdefault(name, Counter())[state] += count
    return {name: {state.value: counted[state] for state in DeviceState} for name, counted in sorted(counts.items())}
