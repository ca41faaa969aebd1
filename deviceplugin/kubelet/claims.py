"""Who holds what, from the checkpoint, pod-resources and our own Allocate calls."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Literal, NamedTuple

from deviceplugin import files
from deviceplugin.kubelet import checkpoint
from deviceplugin.kubelet.checkpoint import Entry
from deviceplugin.text import cause

Slot = tuple[str, str]  # resource and ID: all that the kubelet knows a device by
Pod = tuple[str, str]  # namespace and name

# An Allocate that never reaches the checkpoint belonged to a pod that failed admission.
_ALLOCATION_LASTS = 30.0
ADMISSION_TAKES = 2.0


class Claim(NamedTuple):
    """A reason to think that a pod holds a device, from the most certain source that has one."""

    resource: str
    device_id: str
    source: Literal["pod-resources", "checkpoint", "allocate", "saved"]
    entry: Entry | None = None
    pod: Pod | None = None


class Running(NamedTuple):
    """What else a whole answer of pod-resources says."""

    asked: float
    pods: frozenset[Pod]


class Dynamic(NamedTuple):
    """A device that pod-resources shows in a pod's ResourceClaim."""

    driver: str
    device: str
    claim: tuple[str, str]  # namespace and name
    pod: Pod


class Allocation(NamedTuple):
    """An Allocate that this process answered."""

    at: float
    recorded: bool = False  # the checkpoint has it


class Claims:
    """`released` holds the keys of checkpoint entries known to be stale. The caller saves it."""

    def __init__(self, plugin_dir: Path, released: set[str], clock: Callable[[], float] = time.monotonic) -> None:
        self._path = plugin_dir / checkpoint.FILE_NAME
        self._released = released
        self._clock = clock
        self._file: files.Stamp | None = None
        self._entries: list[Entry] = []
        self._by_slot: dict[Slot, list[Entry]] = {}
        self._listed: dict[Slot, Pod] = {}
        self._current: dict[Slot, Claim] | None = None
        self._shown_free: set[Slot] = set()
        self._listed_is_whole = self._looked = False
        self._saved: frozenset[Slot] = frozenset()
        self.allocations: dict[Slot, Allocation] = {}  # oldest first
        self.checkpoint_problem: str | None = None
        self.running: Running | None = None
        self.dynamic: Sequence[Dynamic] = ()

    def current(self) -> Mapping[Slot, Claim]:
        if self._current is None:
            slots = {*self._by_slot, *self._listed, *self.allocations, *self._saved}
            self._current = {slot: claim for slot in sorted(slots) if (claim := self.of(slot))}
        return self._current

    def of(self, slot: Slot) -> Claim | None:
        entry = self._live_entry(slot)
        if slot in self._listed:
            return Claim(*slot, "pod-resources", entry, self._listed[slot])
        if entry:
            return Claim(*slot, "checkpoint", entry)
        allocation = self.allocations.get(slot)
        if allocation and not allocation.recorded:
            return Claim(*slot, "allocate")
        return Claim(*slot, "saved") if slot in self._saved and self.unknowable(slot) else None

    @property
    def sourceless(self) -> bool:
        """Neither the checkpoint nor a whole list of pods can be had."""
        return self.checkpoint_problem is not None and not self._listed_is_whole

    @property
    def has_source(self) -> bool:
        """As `not sourceless`, but false too until the checkpoint has been looked at."""
        return self._looked and not self.sourceless

    @property
    def shown_free(self) -> Set[Slot]:
        """Since the sources failed, by an Allocate or by the operator."""
        return self._shown_free

    def unknowable(self, slot: Slot) -> bool:
        """With no source to go by, any device may be held."""
        return self.sourceless and slot not in self._shown_free

    def remember(self, slots: Iterable[Slot]) -> None:
        """What was last known to be held. It stands in for the sources while none can be read."""
        if (saved := frozenset(slots)) != self._saved:
            self._saved, self._current = saved, None

    def refresh(self) -> bool:
        """Reads the checkpoint if it changed. Returns whether the claims may have."""
        now, changed, self._looked = self._clock(), self._read_checkpoint(), True
        oldest = next(iter(self.allocations.values()), None)
        if not changed and (oldest is None or now - oldest.at <= _ALLOCATION_LASTS):
            return False
        for slot, allocation in list(self.allocations.items()):
            if now - allocation.at > _ALLOCATION_LASTS:
                del self.allocations[slot]
                changed |= not allocation.recorded
            elif changed and not allocation.recorded and self._live_entry(slot):
                self.allocations[slot] = Allocation(allocation.at, recorded=True)
        if changed:
            self._current = None
        return changed

    def allocated(self, slots: Iterable[Slot]) -> None:
        now = self._clock()
        for slot in slots:
            self.allocations.pop(slot, None)
            self.allocations[slot] = Allocation(now)
            self._shown_free.discard(slot)
        self._current = None

    def release(self, slots: Iterable[Slot]) -> None:
        """These are free, so the containers that had them have ended and freed their other devices."""
        slots = set(slots)
        ended = {(entry.pod_uid, entry.container) for slot in slots if (entry := self._live_entry(slot))}
        if ended:
            stale = [entry for entry in self._entries if (entry.pod_uid, entry.container) in ended]
            self._released.update(entry.key for entry in stale)
            slots.update((entry.resource, entry.device_id) for entry in stale)
        for slot in slots:
            self._listed.pop(slot, None)
            self.allocations.pop(slot, None)
        if self.checkpoint_problem:
            self._shown_free |= slots
        self._current = None

    def entries(self) -> Sequence[Entry]:
        return self._entries

    def take_answer(self, listed: Mapping[Slot, Pod] | None, whole: bool, asked: float, known: Sequence[Entry]) -> bool:
        """Takes what pod-resources said, or None if it did not answer. Returns whether the claims changed.

        Only a `whole` answer frees a device, and only from entries that were `known` when it was `asked`.
        """
        before = self.current()
        self._listed_is_whole = whole
        answer = dict(listed or {})
        self._listed = answer if whole or listed is None else {**self._listed, **answer}
        if whole:
            keys = {entry.key for entry in self._entries}
            stale = {entry.key for entry in known if (entry.resource, entry.device_id) not in answer}
            self._released.update(stale & keys)
            for slot, allocation in list(self.allocations.items()):
                if asked - allocation.at > ADMISSION_TAKES:
                    del self.allocations[slot]
        for slot in answer:
            # A mistaken release, by the operator or by a partial answer, must not outlast the pod's listing.
            if slot in self._by_slot and not self._live_entry(slot) and slot not in self.allocations:
                self._released.difference_update(entry.key for entry in self._by_slot[slot])
        self._current = None
        return self.current() != before

    def _live_entry(self, slot: Slot) -> Entry | None:
        for entry in self._by_slot.get(slot, ()):
            if entry.key not in self._released:
                return entry
        return None

    def _read_checkpoint(self) -> bool:
        file = files.stamp(self._path)
        if file and file == self._file and not self.checkpoint_problem:
            return False
        self._file, earlier_problem = file, self.checkpoint_problem
        try:
            entries = checkpoint.parse(checkpoint.read(self._path.parent))
        except FileNotFoundError:
            entries = []
        except (OSError, checkpoint.CheckpointError) as error:
            self.checkpoint_problem = f"cannot read {self._path}: {cause(error)}"
            return earlier_problem is None
        self.checkpoint_problem = None
        self._shown_free.clear()
        self._released.intersection_update(entry.key for entry in entries)
        if entries == self._entries:
            return earlier_problem is not None
        self._entries, self._by_slot = entries, {}
        for entry in entries:
            self._by_slot.setdefault((entry.resource, entry.device_id), []).append(entry)
        return True
