"""The saved state, format version 1. A new field needs a default; any other change needs a migration."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from deviceplugin.reasons import REASONS

VERSION = 1


class StateError(Exception):
    pass


class Fault(Struct, frozen=True):
    """Something that happened and still counts."""

    subject: str
    reason: str
    message: str
    instance: int | None = None  # the MIG instance that it is confined to
    xid: int | None = None
    until: float | None = None  # None: until evidence clears it


class Flapping(Struct):
    subject: str
    instance: int | None = None
    strikes: list[float] = []
    faulty: bool = False
    holds: Annotated[int, Meta(ge=0, le=64)] = 0
    free_at: float = 0.0


class Offered(Struct, frozen=True):
    """A passthrough function as it was when last offered, which is what repair restores."""

    pci_id: str
    driver: str
    inode: int
    bridge: str | None


class RepairTries(Struct):
    count: int = 0
    next_at: float = 0.0
    removed: bool = False  # by us, so that it is ours to rescan


class Boot(Struct):
    """What a reboot makes void. Times are on the monotonic clock, which restarts with the node too."""

    id: str = ""
    log_cursor: int = -1
    faults: list[Fault] = []
    inodes: dict[str, int] = {}
    flapping: list[Flapping] = []
    failed_starts: dict[str, list[float]] = {}
    link_widths: dict[str, int] = {}
    aer_counts: dict[str, tuple[int, int]] = {}
    offered: dict[str, Offered] = {}
    repairs: dict[str, RepairTries] = {}


class Cordon(Struct, frozen=True):
    reason: str
    at: float


class HeldAs(Struct, frozen=True):
    device: str
    model: str  # empty if the device has not been seen


class State(Struct):
    version: int = VERSION
    boot: Boot = field(default_factory=Boot)
    cordons: dict[str, Cordon] = {}
    follows_kernel_log: bool = False  # so a backlog is news, not history
    nvml_paused: bool = False
    vgpu_type_names: dict[str, dict[int, str]] = {}  # by GPU model
    released_entries: set[str] = set()
    held_as: dict[str, HeldAs] = {}  # by resource and ID
    last_good_config: str | None = None


class _Versioned(Struct):
    version: int


def encode(state: State) -> bytes:
    return msgspec.json.encode(state)


def decode(content: bytes) -> State:
    try:
        version = msgspec.json.decode(content, type=_Versioned).version
        if version != VERSION:
            raise StateError(f"its format is version {version}, and this release reads version {VERSION}")
        state = msgspec.json.decode(content, type=State)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise StateError(str(error)) from error
    for fault in state.boot.faults:
        if fault.reason not in REASONS:
            raise StateError(f"it has the unknown reason {fault.reason!r}")
    return state
