"""File events, through watchdog. They only prompt a look, so a lost one costs one interval.

On Linux this goes below watchdog's public API, to `inotify_c`. The public observer keeps an object for every
event, in queues that have no bound. With it the soak ends 3 MiB higher, and memory moves in steps of up to
4 MiB, which breaks the soak's bound in some runs.
"""

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Set
from pathlib import Path
from typing import Any, NamedTuple

from watchdog import events
from watchdog.observers import Observer
from watchdog.observers.api import BaseObserver, EventEmitter

from deviceplugin.api.status import SourceState
from deviceplugin.text import cause

if sys.platform == "linux":
    from watchdog.observers import inotify_c

# Without a filter, each write to /dev/null would be an event.
_ENTRIES: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileDeletedEvent,
    events.FileMovedEvent,
    events.DirCreatedEvent,
    events.DirDeletedEvent,
    events.DirMovedEvent,
]
_MAX_NAMES = 64


class _Names:
    """The entries that changed, for one thread to add to and another to take. None stands for any."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._names: set[str] | None = set()

    def add(self, name: str | None) -> bool:
        """Returns whether it is the first since they were taken."""
        with self._lock:
            first = self._names == set()
            if name and self._names is not None and len(self._names) < _MAX_NAMES:
                self._names.add(name)
            else:
                self._names = None
            return first

    def take(self) -> set[str] | None:
        with self._lock:
            names, self._names = self._names, set()
            return names


class _FlagEmitter(EventEmitter):
    """Makes a few events of any number that arrive meanwhile."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._flag = threading.Event()
        self._names = _Names()
        self._inotify = inotify_c.InotifyFD.get_instance()
        self._callbacks: list[tuple[inotify_c.WatchDescriptor, inotify_c.CallbackId]] = []
        bits = inotify_c.InotifyConstants
        self._mask = bits.IN_CREATE | bits.IN_DELETE | bits.IN_MOVE | bits.IN_DELETE_SELF
        if events.FileModifiedEvent in (self.watch.event_filter or ()):
            self._mask |= bits.IN_MODIFY | bits.IN_ATTRIB

    def on_thread_start(self) -> None:
        path, key = os.fsencode(self.watch.resolved_path), inotify_c.CallbackId(id(self))
        self._callbacks = [(self._inotify.add_callback(path, inotify_c.Mask(self._mask), self, key), key)]

    def on_thread_stop(self) -> None:
        callbacks, self._callbacks = self._callbacks, []
        self._flag.set()
        self._inotify.remove_callbacks(callbacks)

    def queue_events(self, timeout: float) -> None:
        self._flag.wait()
        self._flag.clear()
        names = self._names.take()
        for name in [""] if names is None else names:
            self.queue_event(events.DirCreatedEvent(f"{self.watch.resolved_path}/{name}"))

    def on_event(self, event: "inotify_c.InotifyEvent") -> None:
        if event.mask & self._mask and self._names.add(os.fsdecode(event.name or b"")):
            self._flag.set()

    def on_events_lost(self) -> None:
        self._names.add(None)
        self._flag.set()

    def on_queue_overflow(self) -> None:
        """`on_events_lost` follows."""

    def on_watch_deleted(self, wd: int) -> None:
        self.stop()


class _Active(NamedTuple):
    emitter: EventEmitter
    inode: int
    # An open descriptor keeps the inode number from going to the directory's successor.
    descriptor: int


class _Target(events.FileSystemEventHandler):
    """Runs its callback on the loop, once for any number of events that arrive meanwhile."""

    def __init__(self, path: Path, callback: Callable[[Set[str] | None], None], writes: bool) -> None:
        self.path = str(path)
        self.filter = [*_ENTRIES, events.FileModifiedEvent] if writes else _ENTRIES
        self.active: _Active | None = None
        self._callback = callback
        self._loop = asyncio.get_running_loop()
        self._names = _Names()

    def dispatch(self, event: events.FileSystemEvent) -> None:
        if self._names.add(os.path.basename(os.fsdecode(event.src_path)) if sys.platform == "linux" else None):
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(lambda: self._callback(self._names.take()))


class FileEvents:
    """Watches a few directories, which need not exist yet."""

    def __init__(self) -> None:
        self._observer: BaseObserver | None = None
        self._targets: list[_Target] = []
        self.source_state = SourceState("file-events", "idle")

    def watch(self, path: Path, callback: Callable[[], None], writes: bool = False) -> None:
        """Takes effect at the first `maintain` that finds the path."""
        self._targets.append(_Target(path, lambda _: callback(), writes))

    def watch_entries(self, path: Path, callback: Callable[[Set[str] | None], None]) -> None:
        """As `watch`, with the names that came or went, or None if any may have."""
        self._targets.append(_Target(path, callback, writes=False))

    def maintain(self) -> None:
        """Follows paths that appeared or were replaced, and revives watches that died."""
        problem = None
        for target in self._targets:
            try:
                self._attach(target)
            except (OSError, RuntimeError) as error:
                problem = f"cannot watch {target.path} ({cause(error)}); it is seen by the periodic check"
        self.source_state = SourceState("file-events", "reduced" if problem else "working", problem or "")

    def _running_observer(self) -> BaseObserver:
        if self._observer is None or not self._observer.is_alive():
            for target in self._targets:
                self._release(target)
            self._observer = BaseObserver(_FlagEmitter) if sys.platform == "linux" else Observer()
            self._observer.start()
        return self._observer

    def _attach(self, target: _Target) -> None:
        observer = self._running_observer()
        try:
            inode = os.stat(target.path).st_ino
        except (FileNotFoundError, NotADirectoryError):
            self._release(target)
            return
        if (active := target.active) and active.inode == inode and active.emitter.is_alive():
            return
        self._release(target)
        descriptor = os.open(target.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            watch = observer.schedule(target, os.path.realpath(target.path), event_filter=target.filter)
            (emitter,) = (emitter for emitter in observer.emitters if emitter.watch == watch)
        except BaseException:
            os.close(descriptor)
            raise
        target.active = _Active(emitter, os.fstat(descriptor).st_ino, descriptor)
        target.dispatch(events.DirCreatedEvent(f"{target.path}/"))  # for what happened while unwatched

    def _release(self, target: _Target) -> None:
        if target.active and self._observer:
            with contextlib.suppress(KeyError, OSError):
                self._observer.unschedule(target.active.emitter.watch)
            os.close(target.active.descriptor)
        target.active = None
