"""The history, from the daemon if one answers, or else from the saved state."""

from pathlib import Path

from deviceplugin import addresses
from deviceplugin.api import admin
from deviceplugin.api.results import Happening
from deviceplugin.api.status import timestamp
from deviceplugin.cards.history import entries_of
from deviceplugin.state.store import read_saved


class NoSuchDevice(Exception):
    """The daemon's refusal."""


def read_history(state_dir: Path, typed: str = "") -> list[Happening]:
    """Raises OSError if there is neither a daemon nor a way to read the file."""
    try:
        reply = admin.ask(state_dir, admin.Request("history", typed))
        if not reply.ok:
            raise NoSuchDevice(reply.message)
        entries = reply.history
    except admin.NoDaemon:
        entries, wanted = read_saved(state_dir).history, addresses.device_id(typed)
        entries = entries_of(entries, wanted, wanted) if wanted else entries
    return [Happening(timestamp(one.at), one.card, one.event, one.detail, one.devices) for one in entries]
