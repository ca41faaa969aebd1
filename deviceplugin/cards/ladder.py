"""The counters by which the scheduler keeps one size of vGPU on a card, and passthrough alone.

The sizes are the rungs, from the fewest slots to the most. Each rung's weight is more than all but one of the slots
below it weigh together. Slot i takes so much of counter i that only its own rung's other slots fit beside it, and every
slot of a higher rung takes its weight from that counter. So any two slots of different rungs overdraw a counter.
"""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from deviceplugin.api.saved import Menu, MenuType
from deviceplugin.cards.card import SliceLayout

Size = tuple[int, int]  # how many fit on a card, and the gigabytes of each
WHOLE_CARD: Size = 1, 0

MAX_COUNTERS = 32  # in a set, and on Kubernetes 1.34 in a whole slice
_MAX_QUANTITY = 2**63 - 1
# Of one slice: devices, and uses of counters.
SLICE_LIMITS = {SliceLayout.TOGETHER: (128, 1024), SliceLayout.APART: (64, 2048)}


class Ladder(NamedTuple):
    counters: int
    value: int  # of each
    uses: Mapping[tuple[Size, int], Mapping[int, int]]  # by a slot's size and index: how much of which counter


def size_of(vgpu_type: MenuType) -> Size:
    return len(vgpu_type.ids), vgpu_type.gigabytes


def _sizes(menu: Menu) -> tuple[Size, ...]:
    return tuple(sorted((*map(size_of, menu.types.values()), *[WHOLE_CARD] * menu.passthrough)))


def ladder_of(menu: Menu) -> Ladder:
    return _ladder(_sizes(menu))


@functools.lru_cache(maxsize=32)
def _ladder(sizes: tuple[Size, ...]) -> Ladder:
    """Types of one size share a rung, so their slots of one index exclude each other by that index's counter."""
    rungs, weights = sorted(set(sizes)), [1]
    if len(rungs) == 1 or (rungs and Counter(sizes)[rungs[-1]] > 1):
        rungs.append((2, -1))  # the top rung has no counters of its own, so an empty one goes above
    for count, _ in rungs[:-1]:
        weights.append((count - 1) * weights[-1] + 1)
    value, below, uses = max(2, rungs[-1][0] * weights[-1] if rungs else 0), 0, {}
    for size, weight in zip(rungs, weights, strict=False):
        is_top = size == rungs[-1]
        for index in range(size[0]):
            own = {} if is_top else {index: value - (size[0] - 1) * weight}
            uses[size, index] = dict.fromkeys(range(below), weight) | own
        below = below if is_top else size[0]
    return Ladder(below, value, uses)


def fits(menu: Menu, layout: SliceLayout) -> bool:
    """Where counters are apart, a card's devices can be spread over any number of slices."""
    ladder, (most_devices, most_uses) = ladder_of(menu), SLICE_LIMITS[layout]
    uses = [len(ladder.uses[size, index]) for size in _sizes(menu) for index in range(size[0])]
    has_room = layout is SliceLayout.APART or (len(uses) <= most_devices and sum(uses) <= most_uses)
    return has_room and ladder.counters <= MAX_COUNTERS and ladder.value <= _MAX_QUANTITY
