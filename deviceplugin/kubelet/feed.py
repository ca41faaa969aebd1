"""The newest list of one resource, and when to send it."""

import asyncio
import functools
import time

from deviceplugin.kubelet.api import deviceplugin_pb2 as api
from deviceplugin.kubelet.contract import Listing

# Each list makes the kubelet rewrite its checkpoint. Bad news goes at once; in a run of other
# changes, such as 256 new vGPUs, each list waits longer than the last.
_FIRST_GAP = 0.05
_GAP_GROWTH = 3
_MAX_GAP = 1.0


class Feed:
    def __init__(self, listing: Listing) -> None:
        self._wanted = self._sent = listing
        self._response = _encode(listing)
        self._changed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._gap = 0.0
        self._not_before = 0.0

    def update(self, listing: Listing) -> None:
        if listing == self._wanted:
            return
        self._wanted = listing
        now = time.monotonic()
        if any(healthy for _, (healthy, _) in self._sent.items() - listing.items()):
            self.flush()
        elif self._timer is None:
            quiet = now - self._not_before > _MAX_GAP
            self._gap = _FIRST_GAP if quiet else min(self._gap * _GAP_GROWTH, _MAX_GAP)
            wait = max(0.0, self._not_before - now)
            self._not_before = now + wait + self._gap
            self._timer = asyncio.get_running_loop().call_later(wait, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._wanted != self._sent:
            self._sent = self._wanted
            self._response = _encode(self._sent)
            self._changed.set()
            self._changed = asyncio.Event()

    async def next_after(self, sent: api.ListAndWatchResponse | None) -> api.ListAndWatchResponse:
        if sent is None:
            self.flush()  # a first list must be complete
        while self._response is sent:
            await self._changed.wait()
        return self._response


def _encode(listing: Listing) -> api.ListAndWatchResponse:
    # Protobuf messages concatenate, which saves building thousands of devices when one has changed.
    entries = (_encode_device(device_id, *listing[device_id]) for device_id in sorted(listing))
    return api.ListAndWatchResponse.FromString(b"".join(entries))


@functools.lru_cache(maxsize=4096)
def _encode_device(device_id: str, healthy: bool, numa: int | None) -> bytes:
    topology = None if numa is None else api.TopologyInfo(nodes=[api.NUMANode(ID=numa)])
    device = api.Device(ID=device_id, health="Healthy" if healthy else "Unhealthy", topology=topology)
    return api.ListAndWatchResponse(devices=[device]).SerializeToString()
