"""One endpoint for each resource, following the resources as they come and go."""

import asyncio
import time
from collections.abc import Mapping, Set
from pathlib import Path

import grpc

from deviceplugin.kubelet.contract import Allocator, Listing, Meter
from deviceplugin.kubelet.endpoint import Endpoint
from deviceplugin.tasks import Supervisor

# Time for the empty list to arrive. A stream that just ended would leave its capacity for five minutes.
_RETIRE_AFTER = 5.0


class Endpoints:
    """Everything that the kubelet is served."""

    def __init__(self, plugin_dir: Path, allocator: Allocator, meter: Meter, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._never_used: grpc.aio.Channel | None = None
        self._plugin_dir = plugin_dir
        self._allocator = allocator
        self._meter = meter
        self._endpoints: dict[str, Endpoint] = {}
        self._empty_since: dict[str, float] = {}

    def publish(self, listings: Mapping[str, Listing], other_names: Mapping[str, Set[str]]) -> None:
        # gRPC stops with its last channel or server, and aborts the process if it cannot get threads or
        # descriptors to start again. This channel keeps it started, and never connects.
        self._never_used = self._never_used or grpc.aio.insecure_channel("unix:/dev/null")
        for resource, listing in listings.items():
            self._empty_since.pop(resource, None)
            if resource not in self._endpoints:
                shared = self._plugin_dir, self._allocator, self._meter, self._supervisor
                self._endpoints[resource] = Endpoint(resource, listing, *shared)
            self._endpoints[resource].other_names = other_names[resource]
            self._endpoints[resource].feed.update(listing)
        for resource in self._endpoints.keys() - listings.keys():
            self._empty_since.setdefault(resource, time.monotonic())
            self._endpoints[resource].feed.update({})

    def prompt(self) -> None:
        for endpoint in self._endpoints.values():
            endpoint.prompt()

    async def retire_empty(self) -> None:
        due = [name for name, since in self._empty_since.items() if time.monotonic() - since > _RETIRE_AFTER]
        for resource in due:
            del self._empty_since[resource]
        for endpoint in [self._endpoints.pop(resource) for resource in due]:
            await endpoint.close()

    def problems(self) -> dict[str, str | None]:
        """For each resource, why it is not registered, or None."""
        return {name: point.problem for name, point in self._endpoints.items() if name not in self._empty_since}

    async def close(self) -> None:
        await asyncio.gather(*(endpoint.close() for endpoint in self._endpoints.values()))
