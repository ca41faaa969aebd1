"""Reads the kernel log through syslog(2), which needs only CAP_SYSLOG where /dev/kmsg needs a privileged pod.

The call used here consumes nothing, so the node's own logger loses no line. It cannot be waited on, so it is polled.
"""

import os
import re
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

_READ_ALL, _SIZE_BUFFER = 3, 10
_USUAL_READ = 8192
_MARK = 512  # bytes, by which the place is found again
_LINE = re.compile(rb"^<([0-9]{1,4})>(?:\[ *([0-9]+)\.([0-9]{6})\])?(?:\[ *[TC][0-9]+\])? ?(.*)$", re.MULTILINE)
_BY_A_DRIVER = re.compile(r"NVRM: |\[nvidia-vgpu-vfio\] |[\w-]+ [0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]: ")


class Record(NamedTuple):
    """One message, with its place in this boot's log as far as the source gives that."""

    sequence: int | None
    text: str
    time: int | None = None  # microseconds since the boot


def read_newest(size: int | None) -> bytes:
    """The newest whole records that fit, or with no size all of them. Raises OSError."""
    import ctypes

    klogctl = ctypes.CDLL(None, use_errno=True).klogctl
    # The ring does not hold the lines' prefixes, which can double the text.
    buffer = ctypes.create_string_buffer(size or 2 * max(klogctl(_SIZE_BUFFER, None, 0), _USUAL_READ))
    if (length := klogctl(_READ_ALL, buffer, len(buffer))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return ctypes.string_at(buffer, length)


def parse(content: bytes) -> Iterator[Record]:
    """Only facility 0: user space can write the others."""
    for (priority, seconds, micros), group in groupby(_LINE.findall(content), key=lambda line: line[:3]):
        if int(priority) >> 3:
            continue
        lines, time = [line[3].decode(errors="replace") for line in group], int(seconds + micros or 0) or None
        # The lines of one message share a prefix, and so do two messages of one microsecond. Other messages
        # can quote a tenant's text with its newlines, so only a driver's later lines count on their own.
        if time:
            yield Record(None, "\n".join(lines), time)
        if not time or _BY_A_DRIVER.match(lines[0]):
            yield from (Record(None, line, time) for line in lines[bool(time) :])


class Syslog:
    """Each `read` gives the records that are new since the last one. Raises OSError."""

    def __init__(self, read: Callable[[int | None], bytes] = read_newest) -> None:
        self._read = read
        self._mark: bytes | None = None

    def read(self) -> list[Record]:
        content = self._read(_USUAL_READ) if self._mark else b""
        if not self._mark or self._mark not in content:
            content = self._read(None)
        # With no mark in it, the log has been cleared or has overrun, so all of it is new.
        new = content.rpartition(self._mark)[2] if self._mark else content
        self._mark = content[-_MARK:]
        return list(parse(new))
