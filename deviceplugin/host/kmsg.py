"""Follows the kernel log in /dev/kmsg, or through syslog(2) where that device cannot be opened."""

import asyncio
import contextlib
import logging
import os
import re
from collections.abc import Callable

from deviceplugin.api.status import SourceState
from deviceplugin.host.paths import HostPaths
from deviceplugin.host.syslog import Record, Syslog
from deviceplugin.text import cause

_log = logging.getLogger(__name__)

_RECORD = re.compile(rb"([0-9]{1,9}),([0-9]{1,20}),([0-9]{1,20}),[^;]*;(.*)", re.DOTALL)
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")
_READ_SIZE = 8192  # no record is longer
_KMSG = os.makedev(1, 11)
_BATCH = 512
_MAX_BACKLOG = 200_000


def parse_record(line: bytes) -> Record | None:
    """None for a continuation line, and for any facility but 0: user space can write the others."""
    match = _RECORD.fullmatch(line)
    if not match or int(match[1]) >> 3:
        return None
    text = _ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), match[4])
    return Record(int(match[2]), text.decode(errors="replace"), int(match[3]) or None)


class KernelLog:
    """`on_records` gets a batch, and whether it is the backlog that was there when the log was opened."""

    def __init__(self, paths: HostPaths, on_records: Callable[[list[Record], bool], None]) -> None:
        self._path = paths.kmsg
        self._may_call_the_kernel = paths.is_this_machine
        self._syslog: Syslog | None = None
        self._on_records = on_records
        self._descriptor: int | None = None
        self._partial = b""
        self.source_state = SourceState("kernel-log", "idle")

    @property
    def readable(self) -> bool:
        return self._descriptor is not None or self._syslog is not None

    def maintain(self) -> None:
        if self.readable:
            self.drain()
            return
        try:
            if os.stat(self._path).st_rdev not in (0, _KMSG):  # as when a runtime masks it with /dev/null
                raise OSError(0, "it is another device than the kernel log")
            self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            self._report_down(error)
            if self._may_call_the_kernel:
                self._read_syslog(Syslog())
            return
        self.source_state = SourceState("kernel-log", "working")
        self._await_records()
        backlog = self._read(_MAX_BACKLOG)
        if self.readable:
            self._on_records(backlog, True)

    def drain(self) -> None:
        if self._syslog:
            self._read_syslog(self._syslog)
        elif records := self._read(_BATCH):
            self._on_records(records, False)

    def _await_records(self) -> None:
        if self._descriptor is not None:
            asyncio.get_running_loop().remove_reader(self._descriptor)
            with contextlib.suppress(PermissionError):  # a regular file cannot be polled; file events cover it
                asyncio.get_running_loop().add_reader(self._descriptor, self.drain)

    def _read_syslog(self, syslog: Syslog) -> None:
        is_backlog = syslog is not self._syslog
        try:
            records, self._syslog = syslog.read(), syslog
        except OSError as error:
            self._syslog = None
            self._report_down(error, f"{self._path}, nor call syslog(2), which needs CAP_SYSLOG")
            return
        self.source_state = SourceState("kernel-log", "working")
        if records or is_backlog:
            self._on_records(records, is_backlog)

    def _read(self, limit: int) -> list[Record]:
        records: list[Record] = []
        while self._descriptor is not None and (limit := limit - 1) >= 0:
            try:
                chunk = os.read(self._descriptor, _READ_SIZE)
            except BlockingIOError:
                break
            except BrokenPipeError:
                _log.warning("the kernel log overran; some records were lost")
                # An overrun polls as an error, and uvloop drops such a reader once this call has returned.
                asyncio.get_running_loop().call_soon(self._await_records)
                continue
            except OSError as error:
                asyncio.get_running_loop().remove_reader(self._descriptor)
                os.close(self._descriptor)
                self._descriptor, self._partial = None, b""
                self._report_down(error)
                break
            if not chunk:
                break
            *lines, rest = (self._partial + chunk).split(b"\n")
            self._partial = rest[:_READ_SIZE]
            records.extend(filter(None, map(parse_record, lines)))
        return records

    def _report_down(self, error: OSError, what: str = "") -> None:
        detail = f"cannot read {what or self._path} ({cause(error)}); Xids, failed resets and vGPU starts go unseen"
        self.source_state = SourceState("kernel-log", "reduced", detail)
