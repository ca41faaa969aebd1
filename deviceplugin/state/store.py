"""Keeps the state file equal to the state in memory, as far as the disk allows."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from deviceplugin import files
from deviceplugin.api.saved import State
from deviceplugin.api.status import SourceState
from deviceplugin.state.format import StateError, open_records
from deviceplugin.text import cause, some

_log = logging.getLogger(__name__)

FILE_NAME = "state.json"
_MAX_SIZE = 1 << 30
_REST = 0.25  # between writes, whatever a tenant makes the kernel log


def read_saved(state_dir: Path) -> State:
    """Without changing anything on disk. Raises OSError if there may be a state that cannot be read."""
    try:
        with files.unless_absent():
            return open_records(files.read_regular(state_dir / FILE_NAME, _MAX_SIZE)).state
    except StateError as error:
        raise OSError(0, str(error), state_dir / FILE_NAME) from error
    return State()


def peek(state_dir: Path) -> State:
    """The saved state, or else an empty one."""
    try:
        return read_saved(state_dir)
    except OSError:
        return State()


def make_directory(state_dir: Path, plugin_dir: Path) -> None:
    # The plugin directory is the kubelet's to create.
    state_dir.mkdir(mode=0o700, parents=plugin_dir not in state_dir.parents, exist_ok=True)


class Store:
    """Raises OSError if there may be a file, and it cannot be read."""

    def __init__(self, state_dir: Path, plugin_dir: Path) -> None:
        self._path = state_dir / FILE_NAME
        self._plugin_dir = plugin_dir
        self._writing = asyncio.Lock()
        self._prompted = asyncio.Event()
        self._on_disk: tuple[bytes, files.Stamp] | None = None
        self.problem: str | None = None
        self.state = self._load()

    @property
    def source_state(self) -> SourceState:
        return SourceState("state", "reduced" if self.problem else "working", self.problem or "")

    def save_soon(self) -> None:
        self._prompted.set()

    async def keep_saved(self) -> None:
        """Runs beside the daemon's loop, so that a slow disk delays no list."""
        while True:
            await self._prompted.wait()
            self._prompted.clear()
            if self.problem or self._writing.locked() or self._unsaved():
                await asyncio.shield(self.save())
                await asyncio.sleep(_REST)

    async def save(self) -> None:
        async with self._writing:
            try:
                if content := self._unsaved():
                    await asyncio.to_thread(self._write, content)
                self.problem = None
            except (OSError, RuntimeError) as error:  # the second, if no thread can be started
                self.problem = f"cannot write {self._path} ({cause(error)}); a restart would lose what is new"

    def _unsaved(self) -> bytes | None:
        """The file's content, if the state has changed, or the file was changed or deleted behind our back."""
        content = msgspec.json.encode(self.state)
        return None if (content, files.stamp(self._path)) == self._on_disk else content

    def _write(self, content: bytes) -> None:
        make_directory(self._path.parent, self._plugin_dir)
        self._on_disk = content, files.write_atomically(self._path, content)

    def _load(self) -> State:
        try:
            state, left_out, _ = open_records(files.read_regular(self._path, _MAX_SIZE))
        except (OSError, StateError) as error:
            if files.is_absence(error):
                return State()
            if isinstance(error, OSError) and not isinstance(error, files.NotRegular):
                raise  # the file may be sound, and to start without it would offer what it withdraws
            outcome = self._set_aside(Path.rename)
            _log.error("cannot use %s (%s); %s, with its cordons and faults", self._path, cause(error), outcome)
            return State()
        if left_out:
            # A copy, because the rest must outlive a crash before the next write.
            outcome = self._set_aside(shutil.copy)
            _log.warning("left out of %s: %s. The rest is in use, and %s", self._path, some(left_out), outcome)
        return state

    def _set_aside(self, keep: Callable[[Path, Path], object]) -> str:
        aside = self._path.with_name(f"{FILE_NAME}.set-aside-{time.time_ns()}")
        try:
            keep(self._path, aside)
        except OSError as failure:
            return f"the file could not be set aside ({cause(failure)})"
        return f"the file is set aside as {aside.name}"
