"""Whether a card can give the vGPUs that are asked of it, and how many `max` is."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from deviceplugin.api.saved import TypeFacts
from deviceplugin.changes.facts import Facts, Refusal
from deviceplugin.config.values import Glob

# As in GRID T4-2Q, or for a MIG-backed type, GRID A100-2-10C: two slices, and 10 GB.
_SIZES = re.compile(r".*?(?:-([0-9]))?-([0-9]+)[A-Z]+[0-9]?")


class Wanted(NamedTuple):
    """One type."""

    name: str
    facts: TypeFacts
    number: int
    is_guess: bool = False  # `max`, with no limit known: as many as there is room for

    @property
    def slices(self) -> int:
        return _sizes(self.name)[0]

    @property
    def gigabytes(self) -> int:
        return _sizes(self.name)[1]


def _sizes(name: str) -> tuple[int, int]:
    match = _SIZES.fullmatch(name)
    return (int(match[1] or 0), int(match[2])) if match else (0, 0)


def is_mixed(wanted: list[Wanted]) -> bool:
    return not is_mig(wanted) and len({one.gigabytes for one in wanted}) > 1


def is_mig(wanted: list[Wanted]) -> bool:
    return any(one.slices for one in wanted)


def resolve(vgpus: Mapping[str, int], card: Facts) -> list[Wanted]:
    """The largest type comes first, so that no hole keeps it out. Raises Refusal."""
    wanted = [Wanted(*_look_up(typed, card.catalog), count) for typed, count in vgpus.items()]
    if len({one.name for one in wanted}) < len(wanted):
        raise Refusal("one type is given both by name and by ID")
    if is_mig(wanted) and not all(one.slices for one in wanted):
        raise Refusal("MIG-backed and time-sliced types cannot share a card")
    counted = [one for one in wanted if one.number]
    for index, one in enumerate(counted):
        if (room := _room_for(one, counted[:index], card)) is not None and one.number > room:
            raise Refusal(f"it has room for {room} of {one.name}, not {one.number}; {_types(card.catalog)}")
    for one in wanted:
        if not one.number:
            room = _room_for(one, counted, card)
            if room is not None and room < 1:
                raise Refusal(f"the other types leave no room for {one.name}; {_types(card.catalog)}")
            counted.append(one._replace(number=room or 1, is_guess=one.facts.most is None))
    return sorted(counted, key=lambda one: (-one.gigabytes, one.name))


def _look_up(typed: str, catalog: Mapping[str, TypeFacts]) -> tuple[str, TypeFacts]:
    for name, facts in catalog.items():
        if Glob.parse(typed) in (Glob.parse(name), facts.id.lower()):
            return name, facts
    raise Refusal(f"it has no type {typed!r}; {_types(catalog)}")


def _types(catalog: Mapping[str, TypeFacts]) -> str:
    ordered = sorted(catalog.items(), key=lambda item: (_sizes(item[0]), item[0]))
    return "its types are " + ", ".join(name + (f" (up to {one.most})" if one.most else "") for name, one in ordered)


def _room_for(one: Wanted, others: list[Wanted], card: Facts) -> int | None:
    """The least of the limits that are known. Mixed sizes can have less room than this, and then roll back."""
    limits = [len(card.vfs) - sum(other.number for other in others)] if card.vfs and card.needs_vfs else []
    if one.facts.most:
        limits.append(one.facts.most - sum(other.number for other in others if other.gigabytes == one.gigabytes))
        for index, size in enumerate(_sizes(one.name)):
            total = max(_sizes(name)[index] * (facts.most or 1) for name, facts in card.catalog.items())
            if size:
                limits.append((total - sum(_sizes(other.name)[index] * other.number for other in others)) // size)
    return min(limits, default=None)
