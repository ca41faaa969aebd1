"""Collects the reasons to look again. However many arrive, they make one pass."""

import asyncio
import contextlib
import time
from typing import NamedTuple

_MAX_NAMED = 4096


class Due(NamedTuple):
    """What the reasons add up to."""

    scan: bool
    full: bool
    named: frozenset[str]
    anywhere: bool = False  # something changed, and it may not be among those named


class Wakeup:
    """Also keeps the time for the periodic check."""

    def __init__(self) -> None:
        self._prompted = asyncio.Event()
        self._scan = self._anywhere = False
        self._named: set[str] = set()
        self._last_full = float("-inf")

    def reconsider(self) -> None:
        """Something other than the host changed."""
        self._prompted.set()

    def scan(self, device: str | None = None) -> None:
        self._scan = True
        if device and len(self._named) < _MAX_NAMED:
            self._named.add(device)
        else:
            self._anywhere = True
        self._prompted.set()

    def scan_everything(self) -> None:
        self._last_full = float("-inf")
        self._prompted.set()

    async def next(self, interval: float) -> Due:
        timeout = self._last_full + interval - time.monotonic()
        if timeout > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._prompted.wait()
        now = time.monotonic()
        full = now >= self._last_full + interval - 0.001  # a timer can fire a shade early
        due = Due(self._scan or full, full, frozenset(self._named), self._anywhere)
        self._last_full = now if full else self._last_full
        self._prompted.clear()
        self._scan = self._anywhere = False
        self._named.clear()
        return due
