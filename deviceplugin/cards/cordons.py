"""Keeps each cordon on its card when the card's address changes. In doubt it covers every candidate."""

import time
from collections.abc import Mapping

from msgspec.structs import replace

from deviceplugin.addresses import is_address
from deviceplugin.api.saved import Cordon, KnownCard
from deviceplugin.cards.matching import Matching, as_device
from deviceplugin.config.pools import Pools

_IN_DOUBT = " (buses were renumbered, and this may be that card)"


def after_moves(
    cordons: Mapping[str, Cordon], before: Mapping[str, KnownCard], matching: Matching, pools: Pools
) -> dict[str, Cordon]:
    certain: dict[str, Cordon] = {}
    doubtful: dict[str, Cordon] = {}
    on_bus = {_bus(key): key for key in before if key.endswith(":00.0")}

    def follow(subject: str, cordon: Cordon, card: str) -> None:
        places = matching.candidates.get(card) or [matching.moves.get(card, card)]
        if len(places) > 1:
            cordon = replace(cordon, reason=cordon.reason.removesuffix(_IN_DOUBT) + _IN_DOUBT)
        for place in places:
            # A card's other functions and its VFs are on its bus, and move with it.
            moved = place if subject == card else _bus(place) + subject[-4:]
            (doubtful if len(places) > 1 else certain)[moved] = cordon

    for subject, cordon in cordons.items():
        is_lesser = subject not in before and is_address(subject)
        follow(subject, cordon, on_bus.get(_bus(subject), subject) if is_lesser else subject)
    # The configuration goes on naming the old address, so its cordon is carried on as a saved one.
    for key in (matching.moves.keys() | matching.candidates.keys()) - cordons.keys():
        if reason := pools.cordon_of(as_device(before[key])):
            follow(key, Cordon(reason, time.time()), key)
    saved = {place for card in cordons for place in matching.candidates.get(card) or [matching.moves.get(card, card)]}
    in_file = {key for key, card in matching.cards.items() if key not in saved and pools.cordon_of(as_device(card))}
    return {subject: cordon for subject, cordon in (doubtful | certain).items() if subject not in in_file}


def _bus(address: str) -> str:
    return address[:-4]
