"""What the kubelet layer needs from whoever owns the devices."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

KUBELET_SOCKET = "kubelet.sock"
OTHER_PLUGIN = "other-plugin"  # the code of an endpoint's problem

# By ID: whether the device is healthy, and its NUMA node.
Listing = Mapping[str, tuple[bool, int | None]]


class Grant(NamedTuple):
    """What one container gets."""

    variables: Mapping[str, str]
    device_nodes: Sequence[str]


class Refused(Exception):
    """Its message reaches the pod's events."""


class UnknownDevice(Refused):
    pass


class Allocator(Protocol):
    """Answers the kubelet's two questions, without waiting for anything."""

    def allocate(self, resource: str, containers: Sequence[Sequence[str]]) -> list[Grant]: ...

    def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> list[str]: ...


@runtime_checkable
class Preparing(Protocol):
    """An allocator that has something to wait for. `allocate` follows at once, unless this raises Refused."""

    async def prepare(self, resource: str, containers: Sequence[Sequence[str]]) -> None: ...


class Meter:
    """Counts nothing; the metrics override it."""

    def registered(self, resource: str) -> None:
        pass

    def served(self, method: str, seconds: float) -> None:
        pass
