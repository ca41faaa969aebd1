"""Keeps a snapshot of the host. Each card is read on its own: an event costs one card, and a slow one delays none."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from msgspec.structs import replace

from deviceplugin.host import sysfs
from deviceplugin.host.attributes import trouble_from
from deviceplugin.host.buses import Buses, Members
from deviceplugin.host.card_scan import CardScanner, Round, unread
from deviceplugin.host.crew import Crew
from deviceplugin.host.guard import Guard
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.snapshot import Snapshot
from deviceplugin.host.surroundings import Surroundings, SurroundingsReader
from deviceplugin.logs import fields
from deviceplugin.model import Coverage
from deviceplugin.text import cause

_log = logging.getLogger(__name__)

_FIRST_READ_TAKES = 3.0  # after this a card is listed as unreadable, rather than keep the others off the list


class _Slot:
    """One card's scanner, its latest snapshot, and what is still to be read."""

    def __init__(self, paths: HostPaths, crew: Crew, clock: Callable[[], float]) -> None:
        self.guard = Guard(crew)
        self.scanner = CardScanner(paths, self.guard, clock)
        self.seen: Snapshot | None = None
        self.read_at = float("-inf")  # when the read that gave `seen` was asked for
        self.concerns: frozenset[str] = frozenset()  # the names of events that could change it
        self.in_doubt = self.busy = False
        self.named: set[str] | None = None  # None unless an event waits


class Scanner:
    """`on_news` is called when `snapshot` may have changed, or a card that an event named has been read."""

    def __init__(
        self, paths: HostPaths, clock: Callable[[], float] = time.monotonic, on_news: Callable[[], None] | None = None
    ) -> None:
        self._paths = paths
        self._clock = clock
        self._on_news = on_news or (lambda: None)
        self._crew = Crew()
        self._buses = Buses(paths)
        self._slots: dict[str, _Slot] = {}
        self._foreign: dict[str, frozenset[str]] = {}  # the slots that are wholly other vendors'
        self._guard = Guard(self._crew)
        self._reader = SurroundingsReader(paths, self._guard)
        self._surroundings = Surroundings()
        self._reading_surroundings = False
        self.problem: str | None = None  # why the buses could not be listed
        self._stale: set[str] | None = set()  # the cards to put in the snapshot anew; None if it is current
        self._snapshot = Snapshot(cards={})

    @property
    def coverage(self) -> Coverage:
        short = "no thread can be started, so a slow card may delay others" if self._crew.short_of_threads else None
        problem = self.problem or self._surroundings.problem or short
        return Coverage("sysfs", "reduced" if problem else "working", problem or "")

    @property
    def read_at(self) -> Mapping[str, float]:
        """Each card's part of the snapshot is no older than this."""
        return {card: slot.read_at for card, slot in self._slots.items()}

    def cards_concerned(self, name: str) -> set[str]:
        """By a device, a port above it, another member of its group, or the group's number."""
        own = {self._buses.card_of.get(name)} & self._slots.keys()
        return {card for card, slot in self._slots.items() if name in slot.concerns or card in own}

    async def scan(self, full: bool = True, named: Set[str] = frozenset()) -> Snapshot:
        """Reads every card, and waits. Returns the previous object if nothing changed.

        A scan that is not `full` answers an event: it leaves the hardware alone, and re-reads a vGPU
        or VF only if it is `named` or its node under /dev/vfio changed. Raises OSError if a bus cannot be listed.
        """
        self._buses.list_all()
        reads = self._dispatch(full, named, everywhere=True)
        while reads:
            done, reads = await asyncio.wait(reads, timeout=_FIRST_READ_TAKES)
            if not done and not self._reading_surroundings and not self._crew.short_of_threads:
                self._give_up_waiting()
                break
        return self.snapshot

    def start(self, full: bool, named: Set[str], anywhere: bool = False) -> Set[asyncio.Future[None]]:
        """As `scan`, but an event's reads only the cards that `named` concerns. Returns the reads that it began."""
        everywhere = full or anywhere or "vfio" in named
        try:
            self._buses.list_all() if everywhere or self.problem else self._buses.look_up(named)
            self.problem = None
        except OSError as error:
            self.problem = f"{trouble_from(error, None, 0).message}; devices that come or go may be missed"
        return self._dispatch(full, named, everywhere)

    @property
    def snapshot(self) -> Snapshot:
        if self._stale is not None:
            snapshot, self._stale = self._assemble(self._stale), None
            if snapshot != self._snapshot:
                self._snapshot = snapshot
        return self._snapshot

    def _dispatch(self, full: bool, named: Set[str], everywhere: bool) -> set[asyncio.Future[None]]:
        buses = self._buses
        changed, moved, buses.changed, buses.changed_cards = buses.changed, buses.changed_cards, set(), set()
        names = changed | named
        if self._slots:
            names.update(self._group_members(names))
        for card in moved - self._slots.keys():
            self._slots[card] = _Slot(self._paths, self._crew, self._clock)
        if changed:
            self._outdate(())
        own: dict[str | None, set[str]] = {card: set() for card in moved}
        for name in names:
            own.setdefault(buses.card_of.get(name), set()).add(name)
        bound = map(sysfs.bound_devices, map(str, (self._paths.pci_drivers, self._paths.mdev_drivers)))
        this, reads = Round(full, buses.nodes, *bound), set()
        for card, slot in self._slots.items():
            if card in own or not slot.concerns.isdisjoint(names) or slot.in_doubt or (everywhere and not full):
                slot.named = (slot.named or set()) | own.get(card, set()) | (slot.concerns & names)
            if not slot.busy and (full or slot.named is not None):
                reads.add(self._read_card(card, slot, this))
        if (reads or everywhere) and not self._reading_surroundings:
            reads.add(self._read_surroundings(full, after_event=bool(changed)))
        return reads

    def _group_members(self, names: Iterable[str]) -> set[str]:
        """A newcomer to a group, and a new node, concern cards that have not heard of them yet."""
        try:
            return {member for name in names for member in self._buses.group_members(name)}
        except OSError:
            return set(self._buses.card_of)

    def _read_card(self, card: str, slot: _Slot, this: Round) -> asyncio.Future[None]:
        members, named, asked = self._buses.members(card), slot.named, self._clock()
        slot.busy, slot.named = True, None
        work = functools.partial(slot.scanner.read, members, named or frozenset(), this)
        read, done = slot.guard.start(work, urgent=not this.full), asyncio.get_running_loop().create_future()

        def finish(read: asyncio.Future[Snapshot]) -> None:
            earlier, slot.busy, slot.read_at = slot.seen, False, asked
            self._take(card, slot, self._outcome(card, slot, members, read))
            if slot.named is not None and card in self._slots:  # an event came meanwhile
                self._read_card(card, slot, this._replace(full=False))
            if slot.seen is not earlier or named is not None:
                self._on_news()
            done.set_result(None)

        read.add_done_callback(finish)
        return done

    def _outcome(self, card: str, slot: _Slot, members: Members, read: asyncio.Future[Snapshot]) -> Snapshot:
        error = read.exception()
        if error is None:
            return read.result()
        if not isinstance(error, OSError):
            _log.error("could not read a card", exc_info=error, extra=fields(device=card))
            error = OSError(0, cause(error), card)
        return unread(slot.seen or Snapshot(), members, error, self._clock())

    def _take(self, card: str, slot: _Slot, seen: Snapshot) -> None:
        if seen is not slot.seen:
            functions = seen.functions.values()
            related = [name for one in functions for name in (one.group, *one.mates, *one.bridges)]
            related += [mdev.group for mdev in seen.mdevs.values()]
            slot.concerns = frozenset(filter(None, (*related, *seen.functions, *seen.mdevs, *seen.unidentified)))
            slot.seen, slot.in_doubt = seen, seen.in_doubt
            self._outdate([card])
            # The kernel links a new VF to its card a moment after it appears.
            if strays := [one.address for one in functions if one.card != card]:
                asyncio.get_running_loop().call_soon(self.start, False, frozenset(strays))
        self._foreign.pop(card, None)
        if not (seen.functions or seen.unidentified or slot.named is not None or slot.busy):
            del self._slots[card]
            if seen.foreign:
                self._foreign[card] = seen.foreign

    def _give_up_waiting(self) -> None:
        for card, slot in list(self._slots.items()):
            if slot.seen is None:
                trouble = replace(trouble_from(OSError(0, "it is slow to answer", card), None, 0), lasting=True)
                self._take(
                    card, slot, Snapshot(unidentified=dict.fromkeys(self._buses.members(card).functions, trouble))
                )

    def _read_surroundings(self, full: bool, after_event: bool) -> asyncio.Future[None]:
        def finish(read: asyncio.Future[Surroundings]) -> None:
            self._reading_surroundings = False
            done.set_result(None)
            if (found := read.result()) != self._surroundings:
                self._surroundings = found
                self._outdate(self._slots)
                self._on_news()

        self._reading_surroundings, done = True, asyncio.get_running_loop().create_future()
        self._guard.start(lambda: self._reader.read(full, after_event), urgent=False).add_done_callback(finish)
        return done

    def _outdate(self, cards: Iterable[str]) -> None:
        self._stale = (self._stale or set()).union(cards)

    def _assemble(self, stale: Iterable[str]) -> Snapshot:
        around, cards = self._surroundings, dict(self._snapshot.by_card())
        for card in stale:
            slot = self._slots.get(card)
            if slot is None or slot.seen is None:
                cards.pop(card, None)
                continue
            openers = {group: opener for group, opener in around.openers.items() if group in slot.concerns}
            seen = replace(slot.seen, has_mdev_bus=around.has_mdev_bus, platform=around.platform, openers=openers)
            if seen != cards.get(card):
                cards[card] = seen
        return _of_node(dict(sorted(cards.items())), self._foreign.values(), self._buses.nodes, around)


def _of_node(
    cards: Mapping[str, Snapshot], foreign: Iterable[Set[str]], nodes: Iterable[str], around: Surroundings
) -> Snapshot:
    def joined(field: str) -> dict[str, Any]:
        whole: dict[str, Any] = {}
        for card in cards.values():
            whole.update(getattr(card, field))
        return whole

    return Snapshot(
        functions=joined("functions"),
        mdevs=joined("mdevs"),
        foreign=frozenset().union(*foreign, *(card.foreign for card in cards.values())),
        unidentified=joined("unidentified"),
        vfio_nodes=frozenset(nodes),
        has_mdev_bus=around.has_mdev_bus,
        egm=around.egm,
        creatable_types=joined("creatable_types"),
        uses=joined("uses"),
        openers=around.openers,
        platform=around.platform,
        cards=cards,
        mdev_types=joined("mdev_types"),
    )
