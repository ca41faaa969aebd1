"""A bounded record of what has happened to each card. It outlives `clear`, restarts and reboots."""

import time
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from deviceplugin.api.saved import HistoryEntry, State

HELD, RELEASED = "held", "released"
_MAX_ENTRIES = 1000  # of holders, and as many again of the rest, so that busy vGPUs cannot push a fault out
_MAX_DETAIL, _MAX_DEVICES = 600, 32


class History:
    """Owns `history` and `standing` in the saved state."""

    def __init__(self, state: State) -> None:
        self._state = state

    def note(self, card: str, event: str, detail: str, devices: Iterable[str] = ()) -> None:
        entries = self._state.history
        named = tuple(sorted(set(devices) - {card})[:_MAX_DEVICES])
        entries.append(HistoryEntry(time.time(), card, event, detail[:_MAX_DETAIL], named))
        if len(entries) > _MAX_ENTRIES:
            of_holders = event in (HELD, RELEASED)
            alike = [place for place, one in enumerate(entries) if (one.event in (HELD, RELEASED)) == of_holders]
            if len(alike) > _MAX_ENTRIES:
                del entries[alike[0]]

    def note_standing(self, card: str, now: Mapping[str, tuple[str, Iterable[str]]]) -> None:
        """Tells what has begun and ended since the last call, be that before a restart.

        `now` has a detail and devices for each thing that stands: `fault REASON`, or `held POD`.
        """
        before = self._state.standing.pop(card, {})
        for key in sorted(before.keys() - now.keys()):
            self.note(card, RELEASED if key.startswith(HELD) else "ended", before[key])
        standing = {}
        for key, (detail, devices) in now.items():
            standing[key] = before.get(key, detail) if key.startswith(HELD) else detail
            if key not in before:
                self.note(card, key.partition(" ")[0], detail, devices)
        if standing:
            self._state.standing[card] = standing

    def name_holder(self, card: str, key: str, name: str) -> None:
        """A pod's name is learned a moment after its UID."""
        standing = self._state.standing.get(card, {})
        if (earlier := standing.get(key, name)) != name:
            standing[key] = name
            self._state.history = [
                replace(one, detail=name) if (one.card, one.detail) == (card, earlier) else one
                for one in self._state.history
            ]

    def readdress(self, moves: Mapping[str, str]) -> None:
        state = self._state
        state.history = [replace(one, card=moves[one.card]) if one.card in moves else one for one in state.history]
        state.standing = {moves.get(card, card): standing for card, standing in state.standing.items()}


def entries_of(history: Iterable[HistoryEntry], device_id: str, card: str) -> list[HistoryEntry]:
    """For a card, everything. For one of its devices, what concerns it or the whole card."""
    return [
        one
        for one in history
        if device_id in (one.card, *one.devices) or (one.card == card and not one.devices and one.event != RELEASED)
    ]
