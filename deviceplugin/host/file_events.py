"""File events, through watchdog. They only prompt a look, so a lost one costs one interval.

On Linux this goes below watchdog's public API, to `inotify_c`. The public observer has a thread for each path, and
keeps an object for every event, in queues that have no bound. With it the soak ends 3 MiB higher, and memory moves
in steps of up to 4 MiB, which breaks the soak's bound in some runs.
"""

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Set
from pathlib import Path

from watchdog import events
from watchdog.observers import Observer

from deviceplugin.api.status import SourceState
from deviceplugin.text import cause

if sys.platform == "linux":
    from watchdog.observers import inotify_c

_MAX_NAMES = 64

_Tell = Callable[[str | None], None]  # of the entry that changed, from any thread. None stands for any


class _InotifyWatch:
    """Of one path. Without the mask, each write to /dev/null would be an event."""

    def __init__(self, path: str, writes: bool, tell: _Tell) -> None:
        bits = inotify_c.InotifyConstants
        self._mask = bits.IN_CREATE | bits.IN_DELETE | bits.IN_MOVE | bits.IN_DELETE_SELF
        self._mask |= bits.IN_MODIFY | bits.IN_ATTRIB if writes else 0
        self._tell, self._is_deleted, self._key = tell, False, inotify_c.CallbackId(id(self))
        self._inotify = inotify_c.InotifyFD.get_instance()
        self._watch = self._inotify.add_callback(os.fsencode(path), inotify_c.Mask(self._mask), self, self._key)

    def is_alive(self) -> bool:
        return not self._is_deleted

    def stop(self) -> None:
        self._inotify.remove_callbacks([(self._watch, self._key)])

    def on_event(self, event: "inotify_c.InotifyEvent") -> None:
        if event.mask & self._mask:
            self._tell(os.fsdecode(event.name or b""))

    def on_events_lost(self) -> None:
        self._tell(None)

    def on_queue_overflow(self) -> None:
        """`on_events_lost` follows."""

    def on_watch_deleted(self, wd: int) -> None:
        self._is_deleted = True


class _PortableWatch(events.FileSystemEventHandler):
    """Of one path, on a laptop that does not run Linux."""

    def __init__(self, path: str, writes: bool, tell: _Tell) -> None:
        self._tell, observer = tell, Observer()
        kinds: list[type[events.FileSystemEvent]] = [events.FileModifiedEvent] if writes else []
        kinds += [events.FileCreatedEvent, events.FileDeletedEvent, events.FileMovedEvent]
        kinds += [events.DirCreatedEvent, events.DirDeletedEvent, events.DirMovedEvent]
        observer.schedule(self, path, event_filter=kinds)
        observer.start()
        self.is_alive, self.stop = observer.is_alive, observer.stop

    def dispatch(self, event: events.FileSystemEvent) -> None:
        self._tell(None)


_Watch = _InotifyWatch if sys.platform == "linux" else _PortableWatch


class _Target:
    """Runs its callback on the loop, once for any number of events that arrive meanwhile."""

    def __init__(self, path: Path, callback: Callable[[Set[str] | None], None], writes: bool) -> None:
        self.path, self._callback, self._writes = str(path), callback, writes
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._names: set[str] | None = set()
        self._watched: tuple[_InotifyWatch | _PortableWatch, int] | None = None  # with the path's inode
        self._undo = contextlib.ExitStack()

    def follow(self) -> None:
        try:
            inode = os.stat(self.path).st_ino
        except (FileNotFoundError, NotADirectoryError):
            inode = None
        if self._watched and self._watched[1] == inode and self._watched[0].is_alive():
            return
        self._watched = None
        with contextlib.suppress(OSError):
            self._undo.close()
        if inode is not None:
            # An open descriptor keeps the inode number from going to the directory's successor.
            self._undo.callback(os.close, descriptor := os.open(self.path, os.O_RDONLY | os.O_NONBLOCK))
            watch = _Watch(os.path.realpath(self.path), self._writes, self._tell)
            self._undo.callback(watch.stop)
            self._watched = watch, os.fstat(descriptor).st_ino
            self._tell(None)  # for what happened while unwatched

    def _tell(self, name: str | None) -> None:
        with self._lock:
            is_first = self._names == set()
            if name and self._names is not None and len(self._names) < _MAX_NAMES:
                self._names.add(name)
            else:
                self._names = None
        if is_first:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        with self._lock:
            names, self._names = self._names, set()
        self._callback(names)


class FileEvents:
    """Watches a few directories, which need not exist yet."""

    def __init__(self) -> None:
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
                target.follow()
            except (OSError, RuntimeError) as error:
                problem = f"cannot watch {target.path} ({cause(error)}); it is seen by the periodic check"
        self.source_state = SourceState("file-events", "reduced" if problem else "working", problem or "")
